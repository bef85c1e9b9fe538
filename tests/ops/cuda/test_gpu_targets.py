"""The Triton kernels compile for GPUs that are absent, and start-up warms up every variant."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
KERNELS = {"decode_attention_kernel", "prefill_attention_kernel", "cascade_attention_kernel", "matmul_kernel"}
ARCHS = [80, 89, 90, 100, 120, "gfx942"]
EAGLE3 = {"speculative_algorithm": "EAGLE3", "speculative_num_steps": 4}


def run_without_interpreter(script, argument):
    command = [sys.executable, "-m", f"tests.ops.cuda.{script}", json.dumps(argument)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]).splitlines()[-1])


def test_the_triton_kernels_pass_the_compilers_front_end():
    assert set(run_without_interpreter("lower_for_gpu", 90)) > KERNELS | {"gated_kernel", "expert_matmul_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_the_triton_kernels_compile_and_fit_in_shared_memory(arch):
    needed = run_without_interpreter("compile_for_gpu", [arch, False])
    assert needed.keys() > KERNELS and ("gated_kernel" in needed) == (arch in (90, 100))
    assert max(needed.values()) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_the_kernels_for_moe_mla_and_quantization_compile_and_fit_too(arch):
    needed = run_without_interpreter("compile_for_gpu", [arch, True])
    assert needed.keys() > KERNELS | {"route_kernel", "expert_gemv_kernel", "expert_matmul_kernel", "by_head_kernel"}
    assert needed.keys() > {"lora_shrink_kernel", "lora_expand_kernel"}
    assert max(needed.values()) <= 1


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"shape": "deepseek-v2-lite"},
        {"shape": "deepseek-v2-lite", "enable_lora": True, "lora_target_modules": ["all"]},
        {"shape": "qwen3-next-80b-a3b"},
        {"disable_cuda_graph": True},
        *(EAGLE3 | {"disable_cuda_graph": eager} for eager in (False, True)),
        {"enable_deterministic_inference": True, "speculative_algorithm": "NGRAM"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_start_up_asks_for_every_kernel_that_a_batch_of_any_size_needs(flags):
    at_start, later = run_without_interpreter("list_kernel_variants", flags)
    assert set(at_start) > KERNELS
    assert not later
