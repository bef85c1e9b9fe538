"""SGLang's JSON form of a chat template, which names its roles, its separator and a style, turned into Jinja."""

import json
from collections.abc import Mapping
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

from headrace.errors import RequestError, StartupError
from headrace.frontend.protocol.fields import Fields, Stops, parse


class Style(NamedTuple):
    opening: str
    turn: str
    cue: str  # after which the model writes
    opens_always: bool = True  # also without a system message


STYLES = {
    "ADD_COLON_SINGLE": Style("{system}{sep}", "{role}: {text}{sep}", "{role}:"),
    "ADD_COLON_TWO": Style("{system}{sep}", "{role}: {text}{own_sep}", "{role}:"),
    "ADD_COLON_SPACE_SINGLE": Style("{system}{sep}", "{role}: {text}{sep}", "{role}: "),
    "NO_COLON_SINGLE": Style("{system}", "{role}{text}{sep}", "{role}"),
    "NO_COLON_TWO": Style("{system}", "{role}{text}{own_sep}", "{role}"),
    "ADD_NEW_LINE_SINGLE": Style("{system}{sep}", "{role}\n{text}{sep}", "{role}\n", opens_always=False),
    "CHATML": Style("{system}{sep}\n", "{role}\n{text}{sep}\n", "{role}\n"),
    "CHATGLM3": Style("{system}", "{role}\n{text}", "{role}", opens_always=False),
    "DEEPSEEK_CHAT": Style("{system}", "{role}: {text}{own_sep}", "{role}:"),
    "DeepSeekVL2": Style("{system}{sep}", "{role}: {text}{own_sep}", "{role}:"),
    "FALCON_CHAT": Style("{system}{sep}", "{role}: {text}{sep}", "{role}:", opens_always=False),
    "LLAMA3": Style(
        "{system}",
        "<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>",
        "<|start_header_id|>{role}<|end_header_id|>\n\n",
        opens_always=False,
    ),
    "LLAMA4": Style(
        "{system}",
        "<|header_start|>{role}<|header_end|>\n\n{trimmed}<|eot|>",
        "<|header_start|>{role}<|header_end|>\n\n",
        opens_always=False,
    ),
    "MPT": Style("{system}{sep}", "{role}{text}{sep}", "{role}"),
    "PHOENIX": Style("{system}", "{role}: <s>{text}</s>", "{role}: <s>"),
    "QWEN2_AUDIO": Style("{system}{sep}", "{role}\n{text}{sep}", "{role}\n"),
    "ROBIN": Style("{system}{sep}", "{role}:\n{text}{sep}", "{role}:\n"),
}


class JsonTemplate(Fields):
    system: str  # what comes before the system message
    system_message: str = ""  # unless the request has one
    user: str
    assistant: str
    sep_style: str
    sep: str = "\n"
    sep2: str | None = None  # after the assistant's messages, in the styles that have two
    stop_str: Stops = []  # noqa: RUF012


def convert_json_template(settings: Mapping[str, Any], path: Path) -> tuple[str, tuple[str, ...]]:
    """The Jinja source, and the stop strings."""
    try:
        given = parse(JsonTemplate, settings)
    except RequestError as error:
        raise StartupError(f"{path} is not a chat template in SGLang's JSON form. {error}.") from None
    if (style := STYLES.get(given.sep_style)) is None:
        raise StartupError(
            f"The sep_style {given.sep_style} of {path} is not supported. Use a Jinja file, or {', '.join(STYLES)}."
        )

    def written(pattern: str, role: str = "", own_sep: str | None = None) -> str:
        expressions = {
            "system": _literal(given.system + "\n") + " ~ system_message",
            "role": _literal(role),
            "sep": _literal(given.sep),
            "own_sep": _literal(given.sep if own_sep is None else own_sep),
            "text": "message.content",
            "trimmed": "message.content | trim",
        }
        pieces = []
        for literal, name, _, _ in Formatter().parse(pattern):
            pieces += [_literal(literal), expressions[name]] if name else [_literal(literal)]
        return "".join("{{ " + piece + " }}" for piece in pieces)

    source = (
        "{% set system_message = messages[0].content if messages[0].role == 'system' else "
        + _literal(given.system_message)
        + " %}"
        + ("{% if true %}" if style.opens_always else "{% if system_message %}")
        + written(style.opening)
        + "{% endif %}{% for message in messages %}{% if message.role == 'user' %}"
        + written(style.turn, given.user)
        + "{% elif message.role == 'assistant' %}"
        + written(style.turn, given.assistant, given.sep2)
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + written(style.cue, given.assistant)
        + "{% endif %}"
    )
    return source, tuple(filter(None, given.stop_str))


def _literal(text: str) -> str:
    """Jinja reads JSON's strings."""
    return json.dumps(text, ensure_ascii=False)
