"""The README, CONTRIBUTING.md and docs/ name only what exists: pages, headings, commands, flags and files."""

import argparse
import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from headrace.cli import main
from headrace.models import registry

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/headrace"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*\*?")
OTHER_PROGRAMS = {"ray": ["--generate"], "benchmarks/routing.py": ["--workers", "--conversations"]}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page, *kinds):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def anchors(page):
    """As GitHub makes them."""
    flow = tokens(page, "heading_open", "inline")
    headings = (flow[index + 1].content for index, token in enumerate(flow) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(page):
    """The words of each, in blocks for a shell and in the prose, without the variables that are set for it."""
    lines = [token.content for token in tokens(page, "code_inline") if re.match("(headrace|python) ", token.content)]
    for block in tokens(page, "fence"):
        script = block.content.replace("\\\n", " ")
        if block.info == "console":
            lines += re.findall(r"^\$ (.*)", script, re.MULTILINE)
        elif block.info in ("sh", "bash"):
            lines.append(script)
    for script in lines:
        pending = ""
        for line in script.splitlines():
            try:
                words, pending = shlex.split(pending + line, comments=True), ""
            except ValueError:  # a quotation goes on
                pending += line
                continue
            words = takewhile(lambda word: not re.match(r"\d?[&|<>;]", word), words)
            yield [*filter(lambda word: not re.fullmatch(r"[A-Z_]+=.*|…", word), words)]
        assert not pending, f"a quotation never ends: {pending}"


def flags_of(parser):
    flags = set(parser._option_string_actions)
    return flags.union(*map(flags_of, subcommands(parser).values()))


def subcommands(parser):
    return next((each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction)), {})


def script_flags(path):
    return set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', path.read_text()))


@pytest.fixture(scope="module")
def parser():
    return main._parser()


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for token in tokens(page, "link_open", "image"):
        link = token.attrs.get("href") or token.attrs["src"]
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    links = {token.attrs["href"].partition("#")[0] for token in tokens(PAGES[0], "link_open")}
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} - links == set()


@every_page
def test_every_headrace_command_parses(page, parser):
    refused = []
    for words in commands(page):
        if words[:1] != ["headrace"] or (len(words) == 2 and words[1] in subcommands(parser)):
            continue
        try:
            parser.parse_args(words[1:])
        except SystemExit as exit:
            if exit.code:  # and not after --help
                refused.append(shlex.join(words))
    assert refused == []


@every_page
def test_every_flag_is_ours_or_is_known_as_another_programs(page, parser):
    """A page shows that a flag is another program's by a command of that program."""
    known = flags_of(parser).union(*map(script_flags, ROOT.glob("benchmarks/*.py")), *OTHER_PROGRAMS.values())
    prose = " ".join(token.content for token in tokens(page, "text", "code_inline", "code_block"))
    named = set(FLAG.findall(prose))
    for words in commands(page):
        is_ours = re.search("headrace|benchmarks/", " ".join(words[:3]))
        (named if is_ours else known).update(FLAG.findall(" ".join(words)))
    families = {flag for flag in named if flag.endswith("*") and any(each.startswith(flag[:-1]) for each in known)}
    assert named - known - families == set()


@every_page
def test_every_path_in_the_repository_exists(page):
    """One may start at the root or in the package."""
    bases = (ROOT, PACKAGE)
    tops = {path.name for base in bases for path in base.iterdir() if path.is_dir() and path.name[0].isalpha()}
    text = " ".join(token.content for token in tokens(page, "code_inline", "fence"))
    named = {path.rstrip(".") for path in re.findall(rf"(?<![\w/.-])(?:{'|'.join(tops)})/[\w./-]*", text)}
    assert {path for path in named if not any((base / path).exists() for base in bases)} == set()


def test_the_worked_example_adds_a_family_that_passes_its_test_and_the_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    family, test = (each.content for each in tokens(ROOT / "docs/adding-a-model.md", "fence") if each.info == "python")
    assert registry.find_family({"architectures": ["SmolLM3ForCausalLM"]}) is None, "the example needs another model"
    exec(family, {"__name__": "smollm3"})
    exec(test, names := {})
    names["test_smollm3_equals_transformers"](tmp_path)
    main.main(["check", str(tmp_path), "--model-impl", "native", "--device", "cpu", "--max-total-tokens", "2048"])
    assert "Within bounds" in capsys.readouterr().out
