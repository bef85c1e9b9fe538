"""The C kernels cross-compile for AVX-512 and NEON."""

import shutil
import subprocess

import pytest

from tests.support.c_kernels import build_once


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "target", "multiply_add", "register"),
    [("x86_64", "skylake-avx512", "vfmadd", "%zmm"), ("aarch64", "armv8-a", "fmla", ".4s")],
    ids=["AVX-512", "NEON"],
)
def test_the_c_kernels_cross_compile_to_vector_code(monkeypatch, arch, target, multiply_add, register):
    tools = f"{arch}-linux-gnu-"
    if not shutil.which(tools + "gcc"):
        pytest.skip(f"needs {tools}gcc")
    monkeypatch.setenv("CC", tools + "gcc")
    library = build_once([f"-march={target}", "-Wall", "-Werror"])
    assembly = subprocess.check_output([tools + "objdump", "--disassemble=gemm", library], text=True)
    assert any(multiply_add in line and register in line for line in assembly.splitlines())
