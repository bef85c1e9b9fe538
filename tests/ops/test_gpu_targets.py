import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [90, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 89))])
def test_the_triton_kernels_compile_and_fit_in_shared_memory(capability):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    needed = json.loads(output.splitlines()[-1])
    assert {
        "narrow_attention_kernel",
        "wide_attention_kernel",
        "prefix_attention_kernel",
        "matmul_kernel",
    } < needed.keys()
    assert max(needed.values()) <= 1
