"""The families' TOML files, and that no other code knows a model by name."""

import re
import tomllib
from collections import Counter
from pathlib import Path

import headrace
from headrace.config.model_info import FAMILIES, info_for, model_info, model_tables, named_chat_template

PACKAGE = Path(headrace.__file__).parent
FAMILY_CALL = re.compile(r'@family\(\s*((?:"\w+",?\s*)+)')
NAMES_OF_FLAGS = PACKAGE / "frontend/parsers/formats.py"  # such as --tool-call-parser mistral


def registered_architectures():
    calls = (call for path in FAMILIES.glob("*.py") for call in FAMILY_CALL.findall(path.read_text()))
    return {name for call in calls for name in re.findall(r"\w+", call)}


def test_no_two_files_have_a_table_or_a_template_of_one_name():
    names = Counter()
    for path in FAMILIES.glob("*.toml"):
        tables = tomllib.loads(path.read_text())
        names.update(list(tables.pop("chat_templates", ())) + list(tables))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_table_is_valid_and_what_it_names_exists():
    families = registered_architectures()
    for name in model_tables():
        info = info_for(name)
        assert {info.language_model, info.as_language_model} <= {None, *families}, name
        assert not info.is_multimodal or info.language_model or name in families, name
        assert info.architecture in (None, *model_tables()), name
        for template in filter(None, [info.chat_template, info.embedder and info.embedder.chat_template]):
            assert named_chat_template(template), name
        if info.encoder:
            module, encoder_class = info.encoder.split(".")
            assert module.endswith("_mm") and f"\nclass {encoder_class}(" in (FAMILIES / f"{module}.py").read_text()


def test_a_config_gets_the_tables_of_its_model_type_and_of_its_architecture():
    info = model_info({"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]})
    assert info.overflows_float16 and info.modalities == ("image",)
    unknown = model_info({"model_type": "paligemma", "architectures": ["PaliGemmaForConditionalGeneration"]})
    assert not unknown.overflows_float16 and not unknown.is_multimodal


def test_no_string_outside_the_families_is_the_name_of_a_model():
    """A name counts whole, and without its head: "Qwen2ForCausalLM" and "Qwen2"."""
    names = {name.removesuffix("*") for name in model_tables()} | registered_architectures()
    names |= {re.sub(r"(For[A-Z]\w+|Model)$", "", name) for name in names}
    assert {"LlamaForCausalLM", "Llama", "gemma", "Bert"} <= names
    found = {
        (str(path.relative_to(PACKAGE)), literal)
        for path in PACKAGE.rglob("*.py")
        if path.parent != FAMILIES and path != NAMES_OF_FLAGS
        for _, literal in re.findall(r"""(["'])([\w.]+)\1""", path.read_text())
        if literal in names
    }
    assert found == set()
