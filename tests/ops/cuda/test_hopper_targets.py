"""What can be shown of the CUDA C++ kernels with no GPU: they compile as planned, and every config can be launched."""

import ctypes
import re
from importlib.metadata import files
from itertools import product

import pytest
import torch

from headrace.ops import Gating, QuantDtype, QuantScheme

pytest.importorskip("triton")
from headrace.ops.cuda.attention.backends import fp8_decode, wgmma_prefill
from headrace.ops.cuda.attention.layout import Heads
from headrace.ops.cuda.attention.tilings import Tiling
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.cuda.hopper import gemm, nvrtc
from headrace.ops.cuda.hopper.gemm_config import (
    GemmProblem,
    ranked_configs,
    shared_bytes,
    stages,
    store_m,
    token_buckets,
)
from tests.support.rotation import slow_when

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FORMATS = {
    "plain": (BF16, None),
    "w8a8 fp8 in blocks": (FP8, QuantScheme(QuantDtype.FP8, 128)),
    "w8a8 int8": (torch.int8, QuantScheme(QuantDtype.INT8, 1 << 20)),
    "int8": (BF16, QuantScheme(QuantDtype.INT8, 1 << 20)),
    "int4": (BF16, QuantScheme(QuantDtype.INT4, 64, zeros=True)),
    "fp4": (BF16, QuantScheme(QuantDtype.FP4, 32)),
}
BLOCK_SHARED_BYTES = 227 << 10  # by NVIDIA's table


@pytest.fixture(scope="module", autouse=True)
def load_nvrtc():
    """A build of torch for CUDA has done so."""
    if not torch.version.cuda:
        for name in ("libnvrtc-builtins.so.13.", "libnvrtc.so.13"):
            ctypes.CDLL(str(next(each for each in files("nvidia-cuda-nvrtc") if each.name.startswith(name)).locate()))


def assert_compiles_as_planned(source):
    """Short of registers, ptxas would spill them, or wait after each wgmma."""
    _, log = nvrtc.compile_cubin(source.text, b"--ptxas-options=-v")
    assert "Performance Loss" not in log and "ignored" not in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) == 0
    assert source.shared_bytes <= BLOCK_SHARED_BYTES


@slow_when(lambda key: key != 64)
@pytest.mark.parametrize(("key", "value"), wgmma_prefill.CONFIGS)
def test_prefill_attention_compiles(key, value):
    heads = Heads(2, 7, 2, key, key, value, False, 16, 100 * (key == 64), False, 1, False, cap=30.0 * (key == 256))
    assert_compiles_as_planned(wgmma_prefill.source(heads, torch.float16 if key == 64 else BF16, 16, 14))


@slow_when(lambda name: name != "w8a8 fp8 in blocks")
@pytest.mark.parametrize("name", FORMATS)
def test_the_smallest_and_the_largest_gemms_compile(name):
    dense = GemmProblem(4096, 4096, BF16, *FORMATS[name], adds=True)
    grouped = GemmProblem(5760, 2880, BF16, *FORMATS[name], True, Gating(1.702, 7.0, 1.0), experts=32, top_k=4)
    for problem in (dense, grouped) if dense.scheme else (dense,):
        first, *_, last = token_buckets(problem)
        for tokens in (first, last):
            assert_compiles_as_planned(gemm.source(problem, ranked_configs(problem, tokens, 132)[0]))


@pytest.mark.parametrize("name", FORMATS)
def test_every_config_fits_an_sm(name):
    for n, k, gated, sms in product((16, 1024, 28672), (32, 2880, 14336), (False, True), (78, 132)):
        problem = GemmProblem(n, k, BF16, *FORMATS[name], gated)
        ranked = (ranked_configs(problem, tokens, sms)[: gemm.MOST_CANDIDATES] for tokens in token_buckets(problem))
        for config in set().union(*ranked):
            assert stages(problem, config) >= 2
            assert config.blocks_per_sm * (shared_bytes(problem, config) + 1024) <= BLOCK_SHARED_BYTES + 1024
            assert config.block_m % (config.splits * store_m(problem, config)) == store_m(problem, config) % 8 == 0
            assert config.splits <= -(-k // config.block_k)


@pytest.mark.parametrize(
    ("size", "queries"),
    [(128, 8), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((64, 16), (128, 16), (256, 8)))],
)
def test_fp8_decode_attention_compiles(size, queries):
    heads = Heads(8, 4, 8, size, size, size, False, 16, 100 * (size == 64), False, 1, False, cap=30.0 * (size == 256))
    gpu = Gpu(torch.device("cpu"), 132, BLOCK_SHARED_BYTES, hopper=True, tma=True)
    assert_compiles_as_planned(fp8_decode.source(gpu, heads, BF16, Tiling(64, 64, most_splits=16, budget=33), queries))


def test_a_damaged_cubin_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = 'extern "C" __global__ void fill(int *target) { *target = 7; }'
    cubin = nvrtc.cached_cubin(source)
    [path] = tmp_path.glob("headrace/cubins/*")
    path.write_bytes(path.read_bytes()[:-100])
    assert cubin.startswith(b"\x7fELF") and nvrtc.cached_cubin(source) == cubin
    monkeypatch.delattr(nvrtc, "compile_cubin")
    assert nvrtc.cached_cubin(source) == cubin
