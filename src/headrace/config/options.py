"""How options are declared. The flags and each command's own options are the fields of a struct:

    context_length: Annotated[Count | None, About("the limit on prompt plus output")] = None

The annotation alone gives the option's type, bounds, parser and help. So a command line, a config file and a keyword of
`Engine` are converted alike, and `cli/parser.py` has nothing to know about any one option.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from headrace.errors import StartupError
from headrace.quoting import suggestion

SUFFIXES = {"k": 1000, "K": 1000, "M": 1000**2, "Ki": 1024, "Mi": 1024**2}

Options = TypeVar("Options", bound=Struct)


class OptionError(StartupError):
    """The value of the option `name` does not fit its declaration."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class About:
    """An option's entry in --help. `details` are keywords of `add_argument`, beyond what the type implies."""

    def __init__(self, text: str, *, short: str | None = None, positional: bool = False, **details: Any) -> None:
        self.text = text
        self.short = short
        self.positional = positional
        self.details = details


class Section(NamedTuple):
    """Marks the first option of a group in --help."""

    title: str


class Parse(NamedTuple):
    """Converts a value of the type `given`, before it is checked. The function's ValueError says what is wrong."""

    function: Callable[[Any], Any]
    given: Any = str


class Option(NamedTuple):
    name: str
    annotation: Any
    kind: Any  # the type, without its annotations and without `| None`
    default: Any
    about: About
    section: Section | None  # the last that was opened


def _expand_suffix(text: str) -> int | str:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKM]|Ki|Mi)", text)
    return round(float(match[1]) * SUFFIXES[match[2]]) if match else text


WITH_SUFFIX = Parse(_expand_suffix)  # 32k is 32,000 and 32Ki is 32,768

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[Positive, WITH_SUFFIX]


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


@cache
def options_of(struct: type[Struct]) -> dict[str, Option]:
    options, section = {}, None
    for field in msgspec.structs.fields(struct):
        kind, markers = _unwrap(field.type)
        by_type = {type(marker): marker for marker in markers}
        section = by_type.get(Section, section)
        options[field.name] = Option(field.name, field.type, kind, field.default, by_type[About], section)
    return options


def convert_options(struct: type[Options], values: Mapping[str, Any], secrets: Collection[str] = ()) -> Options:
    """No error shows the value of an option that is among the `secrets`."""
    options, converted = options_of(struct), {}
    for name, value in values.items():
        if name not in options:
            raise StartupError(f"There is no flag {name}.{suggestion(name, options)}")
        converted[name] = _convert(name, value, options[name].annotation, name in secrets)
    return struct(**converted)


def pop_options(struct: type[Options], values: dict[str, Any]) -> Options:
    """Takes a command's own options out of those that were given, which leaves the engine's flags."""
    return convert_options(struct, {name: values.pop(name) for name in options_of(struct) if name in values})


def _convert(name: str, given: Any, annotation: Any, is_secret: bool) -> Any:
    kind, markers = _unwrap(annotation)
    value = given
    try:
        for marker in markers:
            if isinstance(marker, Parse) and isinstance(value, marker.given):
                value = marker.function(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if get_origin(kind) is list and isinstance(value, str | list | tuple | set | frozenset):
            items = [value] if isinstance(value, str) else value
            return [_convert(name, item, get_args(kind)[0], is_secret) for item in items]
        if kind in (int, float) and isinstance(value, str):
            with suppress(ValueError):
                value = kind(value)  # msgspec reads numbers only as JSON spells them, so not `.5`
        return msgspec.convert(value, annotation, strict=False, dec_hook=lambda custom, text: custom(text))
    except StartupError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        reason = f"{error}."
        if get_origin(kind) is Literal:
            reason = f"it is one of {', '.join(get_args(kind))}.{suggestion(str(value), get_args(kind))}"
        shown = "that" if is_secret else repr(given)
        raise OptionError(f"{option(name)} cannot be {shown}: {reason}", name) from None


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    """The type within `Annotated[...]` and `... | None`, and its annotations from the innermost on."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        kind, markers = _unwrap(arguments[0])
        return kind, [*markers, *arguments[1:]]
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return _unwrap(arguments[0])
    return annotation, []
