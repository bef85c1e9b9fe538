"""Finds chat templates: a checkpoint's, in each form in which transformers saves them, or that of --chat-template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config.hf_config import read_json
from headrace.config.model_info import named_chat_template
from headrace.errors import StartupError
from headrace.frontend.chat.json_templates import convert_json_template


class TemplateSources(NamedTuple):
    default: str | None
    tool_use: str | None = None  # for requests with tools
    stops: tuple[str, ...] = ()  # that end a reply
    omits_bos: bool = False  # it leaves that token to the tokenizer


def saved_templates(folder: Path) -> dict[str, str]:
    """By name. Files of their own hide all that the configs hold."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        paths["default"] = default
    if paths:
        return {name: _read(path) for name, path in paths.items()}
    for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
        if stored := read_json(folder / name).get("chat_template"):
            return _by_name(stored, folder / name)
    return {}


def choose_templates(given: str | None, saved: Mapping[str, str]) -> TemplateSources:
    """`given` is a name or a path, and is used in place of what the checkpoint has `saved`."""
    if not given:
        return TemplateSources(saved.get("default"), saved.get("tool_use"))
    if source := named_chat_template(given) or saved.get(given):
        return TemplateSources(source)
    path = Path(given).expanduser()
    if path.suffix.lower() != ".json" or not path.is_file():
        return TemplateSources(_read(path))
    settings = read_json(path)
    if "chat_template" in settings:
        return choose_templates(None, _by_name(settings["chat_template"], path))
    source, stops = convert_json_template(settings, path)
    return TemplateSources(source, stops=stops, omits_bos=True)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"The chat template {path} cannot be read as a UTF-8 file: {error}") from None


def _by_name(stored: Any, path: Path) -> dict[str, str]:
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(source, str) for source in stored.values()):
        raise StartupError(f"The chat_template of {path} must be a string, or a list of names with their templates.")
    return stored
