"""Fixtures that pair each kernel backend with the reference ops, in float32 on the CPU."""

import platform
import shutil
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from headrace.ops import Ops, Quantized, ReferenceOps
from headrace.ops.cpu import CpuOps
from tests.ops.cpu import neon
from tests.support.c_kernels import build_once
from tests.support.rotation import slow_when

CPU = torch.device("cpu")
# Relative to the largest value: a few roundings in the least precise format that the kernels compute or store in.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
DTYPES = ("float32", "float16", "bfloat16")
OTHER_TARGETS = {"avx2": ["-march=haswell"], "portable": ["-march=x86-64"]}


class KernelPair(NamedTuple):
    ops: Ops
    reference: Ops

    def random(self, *shape, scale=1.0):
        """Values that the kernels' weight format holds exactly."""
        return (torch.randn(shape) * scale).to(self.ops.weight_dtype).float()

    def put(self, tensor):
        if tensor is None:
            return None
        return tensor.to(self.ops.device, self.ops.activation_dtype if tensor.is_floating_point() else None, copy=True)

    @property
    def interpreted(self):
        return (self.ops.name, self.ops.device) == ("cuda", CPU)

    @property
    def emulated(self):
        """Then the kernels are hundreds of times slower."""
        return self.interpreted or isinstance(self.ops, neon.NeonOps)

    def assert_close(self, actual, expected, dtype=None):
        tolerance = TOLERANCES[dtype or self.ops.activation_dtype] * expected.abs().max().item()
        torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=tolerance)


def interpret_only(axis, *quick):
    """Of the values of this axis, the quick suite gives Triton's interpreter only these. The C kernels get all."""
    return slow_when(lambda kernels, **params: "interpreted" in kernels and params[axis] not in quick)


not_interpreted = slow_when(lambda kernels: "interpreted" in kernels)  # in the quick suite


def make_matrix(ops, *stack):
    quantized = isinstance(stack[0], Quantized)
    outputs, inputs = (stack[0].codes if quantized else stack[0]).shape
    matrix = ops.new_matrix(outputs, inputs, len(stack), stack[0].scheme if quantized else None)
    cut = outputs // 3  # as when projections are fused, a part begins in the middle of a panel
    for index, rows in enumerate(stack):
        for first, end in ((cut, outputs), (0, cut)):
            ops.write_matrix(matrix, index * outputs + first, rows.rows(first, end) if quantized else rows[first:end])
    return matrix


def make_ops(kind, dtype):
    if kind == "cpu":
        with patch("torch.get_num_threads", return_value=2):  # for the kernels' own pool, whatever torch is given
            return CpuOps(dtype)
    if kind in OTHER_TARGETS:
        if platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
            pytest.skip("needs an x86 CPU with AVX2")
        return CpuOps(dtype, build_once(OTHER_TARGETS[kind]))
    if kind == "neon":
        if not (shutil.which(neon.COMPILER) and shutil.which(neon.EMULATOR)):
            pytest.skip(f"needs {neon.COMPILER} and {neon.EMULATOR}")
        return neon.NeonOps(dtype)
    interpreted = kind.startswith("interpreted")
    if interpreted and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    pytest.importorskip("triton")
    from headrace.ops.cuda import CudaOps
    from tests.ops.cuda.interpreter import skip_needless_work

    skip_needless_work()
    return CudaOps(CPU if interpreted else torch.device("cuda"), dtype, batch_invariant=kind.endswith("invariant"))


def pytest_itemcollected(item):
    """The quick suite interprets the batch-invariant kernels only to test that they are."""
    if "interpreted_invariant" in item.name and "batch_invariant" not in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(
    scope="module",
    params=[
        *(f"cpu-{dtype}" for dtype in DTYPES),
        *(
            pytest.param(f"{kind}-{dtype}", marks=pytest.mark.slow)
            for kind in (*OTHER_TARGETS, "neon")
            for dtype in DTYPES
        ),
        "interpreted-float32",
        "interpreted_invariant-float32",
        *(pytest.param(f"cuda-{dtype}", marks=pytest.mark.gpu) for dtype in DTYPES),
        *(pytest.param(f"cuda_invariant-{dtype}", marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16")),
    ],
)
def kernels(request):
    kind, dtype = request.param.split("-")
    ops = make_ops(kind, getattr(torch, dtype))
    yield KernelPair(ops, ReferenceOps(CPU, torch.float32))
    ops.close()


@pytest.fixture
def batch_invariant(kernels, monkeypatch):
    if not kernels.ops.batch_invariant:
        pytest.skip("these kernels are not batch-invariant")
    if kernels.interpreted:
        from tests.ops.cuda.interpreter import add_products_in_order

        add_products_in_order(monkeypatch)


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_float16(request):
    return KernelPair(make_ops(request.param, torch.float16), ReferenceOps(CPU, torch.float32))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
