import shutil
import subprocess

import pytest

from headrace.ops.cpu.build import build


@pytest.mark.parametrize(
    ("machine", "target", "multiply_add", "register"),
    [("x86_64", "skylake-avx512", "vfmadd", "%zmm"), ("aarch64", "armv8-a", "fmla", ".4s")],
    ids=["AVX-512", "NEON"],
)
def test_the_c_kernels_cross_compile_to_vector_code(monkeypatch, tmp_path, machine, target, multiply_add, register):
    tools = f"{machine}-linux-gnu-"
    if not shutil.which(tools + "gcc"):
        pytest.skip(f"needs {tools}gcc")
    monkeypatch.setenv("CC", tools + "gcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = build([f"-march={target}", "-Wall", "-Werror"])
    product = subprocess.check_output([tools + "objdump", "--disassemble=multiply", library], text=True)
    assert any(multiply_add in line and register in line for line in product.splitlines())
