"""Reads each kernel's argument struct from its C source, so that Python passes arguments by name and repeats no layout.

Every field has 8 bytes, so a struct is its fields in order, with no padding. The tests have the compiler confirm that.
"""

import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from headrace.ops.cpu.build import SOURCES

KERNEL = re.compile(r"\nKERNEL\((\w+), (\w+),")
TYPEDEF = re.compile(r"typedef struct \{([^}]*)\} (\w+);")
COMMENT = re.compile(r"//.*")
FIELD = re.compile(r"\s*(?:const )?(?P<type>\w+) \(?(?P<pointer>\*?)(?P<name>\w+)(?:\)\[\d+\])?")

POINTER = "Q"  # these are formats of the module `struct`
NUMBERS = {"int64_t": "q", "double": "d"}

Fields = dict[str, Any]
"""A struct's values by name: a tensor for a pointer, and `Fields` for a struct. Either may be None, for zeros."""


class CStruct:
    def __init__(self, name: str, bodies: dict[str, str]) -> None:
        """`bodies` has the text between the braces of each struct in scope."""
        self.name = name
        self.fields: dict[str, str | CStruct] = {}
        for declaration in COMMENT.sub("", bodies[name]).split(";")[:-1]:
            field = FIELD.fullmatch(declaration)
            if field and field["pointer"]:
                self.fields[field["name"]] = POINTER
            elif field and field["type"] in NUMBERS:
                self.fields[field["name"]] = NUMBERS[field["type"]]
            elif field and field["type"] in bodies:
                self.fields[field["name"]] = CStruct(field["type"], bodies)
            else:
                raise TypeError(f"{name} has `{declaration.strip()}`, not one pointer, int64_t, double or struct.")
        self.format: str = "".join(kind if isinstance(kind, str) else kind.format for kind in self.fields.values())

    def pack(self, values: Fields, tensors: list[Tensor]) -> bytes:
        """Adds to `tensors` those whose addresses it has taken. A missing or unknown name is a KeyError."""
        words: list[float] = []
        self._flatten(values, words, tensors)
        return struct.pack(self.format, *words)

    def _flatten(self, values: Fields, words: list[float], tensors: list[Tensor]) -> None:
        if len(values) != len(self.fields):
            raise KeyError(f"The struct {self.name} and its values differ in {sorted(values.keys() ^ self.fields)}.")
        for name, kind in self.fields.items():
            value = values[name]
            if kind is POINTER:
                if value is None:
                    words.append(0)
                else:
                    words.append(value.data_ptr())
                    tensors.append(value)
            elif isinstance(kind, str):
                words.append(value)
            elif value is None:
                words += [0] * len(kind.format)
            else:
                kind._flatten(value, words, tensors)


@cache
def kernel_structs() -> dict[Path, dict[str, CStruct]]:
    """For each source file, the struct of each kernel in it."""
    headers = "".join(path.read_text("utf-8") for path in SOURCES.glob("*.h"))
    shared = {name: body for body, name in TYPEDEF.findall(headers)}
    structs = {}
    for path in SOURCES.glob("*.c"):
        source = path.read_text("utf-8")
        bodies = shared | {name: body for body, name in TYPEDEF.findall(source)}
        structs[path] = {kernel: CStruct(name, bodies) for kernel, name in KERNEL.findall(source)}
    return structs
