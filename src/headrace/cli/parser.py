"""The argument parser, built from declared options. A usage error gets one line, with a suggestion and no value."""

import argparse
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NoReturn, get_args, get_origin

from msgspec import NODEFAULT

from headrace.config.options import Option, option
from headrace.quoting import suggestion

USAGE_STATUS = 2
FLAG = re.compile(r"(--[\w-]+|-[a-z-]{1,20})(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """It only collects words. What is not given stays out of the result, so that the structs alone have defaults."""

    commands: Collection[str] = ()

    def add_options(self, options: Iterable[Option], aliases: Mapping[str, str] = {}) -> None:
        """`aliases` maps other spellings to options' names."""
        for section, members in groupby(options, lambda each: each.section):
            group = self.add_argument_group(section.title) if section else self
            for each in members:
                details = {"default": argparse.SUPPRESS, **_details(each), **each.about.details}
                if each.about.positional:
                    group.add_argument(each.name, **details)
                else:
                    group.add_argument(*_spellings(each, aliases), dest=each.name, **details)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Here, and not in `parse_args`, since only a subcommand's parser knows its options."""
        words = sys.argv[1:] if args is None else args
        flags = [each for action in self._actions for each in action.option_strings]
        if self.commands:
            self._check_command(words)
        self._check_prefixes(words, flags)
        parsed, extras = super().parse_known_args(words, namespace)
        if unknown := next((name[1] for word in extras if (name := FLAG.fullmatch(word))), None):
            hint = suggestion(unknown.replace("_", "-"), flags) or f" `{self.prog} --help` lists them."
            self.error(f"There is no flag {unknown}.{hint}")
        if extras:
            self.error(f"{len(extras)} of the words belong to no flag. `{self.prog} --help` shows the usage.")
        return parsed, extras

    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_STATUS, f"headrace: {message}\n")

    def _check_command(self, words: Sequence[str]) -> None:
        if not words:
            self.exit(USAGE_STATUS, self.format_help())
        if not words[0].startswith("-") and words[0] not in self.commands:
            hint = suggestion(words[0], self.commands)
            self.error(f"There is no command {words[0]}, only {', '.join(self.commands)}.{hint}")

    def _check_prefixes(self, words: Sequence[str], flags: Sequence[str]) -> None:
        """argparse would quote all of an ambiguous `--a=value`, and the value may be a key."""
        for word in words:
            prefix, equals, _ = word.partition("=")
            if equals and prefix.startswith("--") and prefix not in flags:
                matches = [flag for flag in flags if flag.startswith(prefix)]
                if len(matches) > 1:
                    self.error(f"ambiguous option: {prefix} could match {', '.join(matches)}")


def _spellings(each: Option, aliases: Mapping[str, str]) -> list[str]:
    short = [each.about.short] if each.about.short else []
    return [*short, option(each.name), *(option(alias) for alias, name in aliases.items() if name == each.name)]


def _details(each: Option) -> dict[str, Any]:
    """The keywords of `add_argument` that follow from an option's type."""
    text = each.about.text
    if each.kind is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction if each.default is None else "store_true"}
    if get_origin(each.kind) is list:
        return {"help": text, "nargs": "+", "action": "extend", "metavar": "VALUE"}
    if each.default not in (None, NODEFAULT):
        text += f" (default: {each.default})"
    return {"help": text, "metavar": "|".join(get_args(each.kind)) if get_origin(each.kind) is Literal else "VALUE"}
