"""The C kernels' argument structs, as Python reads them from the source, against the compiler's layout."""

import os
import shlex
import subprocess

import pytest

from headrace.ops.cpu.structs import CStruct, kernel_structs

TYPE_CLASSES = {"q": 1, "Q": 5, "d": 8}  # of __builtin_classify_type: an integer, a pointer, a real number


def leaves(struct, prefix=""):
    for name, kind in struct.fields.items():
        if isinstance(kind, str):
            yield prefix + name, kind
        else:
            yield from leaves(kind, f"{prefix}{name}.")


def claims(struct):
    yield f"sizeof({struct.name}) == {8 * len(struct.format)}"
    for index, (path, kind) in enumerate(leaves(struct)):
        field = f"(({struct.name} *)0)->{path}"
        yield f"__builtin_offsetof({struct.name}, {path}) == {8 * index} && sizeof({field}) == 8"
        yield f"__builtin_classify_type({field}) == {TYPE_CLASSES[kind]}"


def test_the_compiler_puts_each_field_where_python_writes_it(tmp_path):
    for source, structs in kernel_structs().items():
        asserts = [f'_Static_assert({claim}, "{claim}");' for struct in structs.values() for claim in claims(struct)]
        (tmp_path / source.name).write_text("\n".join([f'#include "{source}"', *asserts]))
    assert "offsetof(Linear, matrix.scale_format)" in (tmp_path / "gemm.c").read_text()
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-std=gnu11", "-fsyntax-only", "-w", *tmp_path.glob("*.c")], check=True)


@pytest.mark.parametrize(("values", "name"), [({}, "size"), ({"size": 1, "scale": 1}, "scale"), ({"count": 1}, "size")])
def test_a_missing_or_unknown_argument_is_refused(values, name):
    with pytest.raises(KeyError, match=name):
        CStruct("Fill", {"Fill": "int64_t size;"}).pack(values, [])


@pytest.mark.parametrize("field", ["float scale", "int64_t rows, columns", "int64_t sizes[2]"])
def test_a_field_that_is_not_one_word_is_refused(field):
    with pytest.raises(TypeError, match="not one pointer, int64_t, double or struct"):
        CStruct("Fill", {"Fill": f"{field};"})
