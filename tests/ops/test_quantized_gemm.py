"""Quantised GEMMs, and the quantisation of weights."""

from contextlib import closing

import pytest
import torch
from torch.nn.functional import rms_norm

from headrace.ops import Norm, QuantDtype, Quantized, QuantScheme, Routes, quantize
from tests.ops.conftest import interpret_only, make_matrix, make_ops

SCHEMES = [
    QuantScheme(QuantDtype.INT8, 32, zeros=True),
    QuantScheme(QuantDtype.FP8, 200),
    QuantScheme(QuantDtype.INT8, 200),
    QuantScheme(QuantDtype.FP8, 128),
    QuantScheme(QuantDtype.INT4, 64),
    QuantScheme(QuantDtype.INT4, 24, zeros=True),
    QuantScheme(QuantDtype.FP4, 16),
]
INTEGER_SCHEMES = [
    QuantScheme(QuantDtype.INT8, 160),
    QuantScheme(QuantDtype.INT8, 64, zeros=True),
    QuantScheme(QuantDtype.INT4, 128),
    QuantScheme(QuantDtype.INT4, 32, zeros=True),
    QuantScheme(QuantDtype.FP4, 32),
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # by the OCP's MX specification


def random_rows(scheme, outputs, inputs):
    """With every code, and scales that all formats hold. Returns the weights that they stand for too."""
    codes = torch.randint(0, 1 << scheme.code.bits, (outputs, inputs), dtype=torch.uint8)
    if scheme.code == QuantDtype.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    values = {
        QuantDtype.INT8: lambda: codes.view(torch.int8).float(),
        QuantDtype.FP8: lambda: codes.view(torch.float8_e4m3fn).float(),
        QuantDtype.INT4: lambda: codes.float() - (0 if scheme.zeros else 8),
        QuantDtype.FP4: lambda: E2M1[codes.long()],
    }[scheme.code]()
    shape, groups = (outputs, scheme.groups(inputs)), torch.arange(inputs) // scheme.group
    scales = torch.randint(1, 16, shape) / (256 if scheme.code.bits == 4 else 8192)
    zeros = torch.randint(0, 16, shape).float() if scheme.zeros else None
    weights = (values - (zeros[:, groups] if scheme.zeros else 0)) * scales[:, groups]
    return Quantized(scheme, codes, scales, zeros), weights


def as_rounded_for(matrix, x):
    """A CPU's integer GEMM rounds each block of inputs to 127ths of its largest."""
    if not matrix.scheme.input_block:
        return x
    blocks = x.unflatten(1, (-1, 32))
    steps = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks / steps).round() * steps).flatten(1)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 78, 199), (1, 38, 1224), (2, 14, 128), (15, 78, 200), (520, 18, 200)]
)
def test_a_quantized_gemm_equals_that_of_the_weights_that_it_stands_for(kernels, scheme, tokens, outputs, inputs):
    rows, weights = random_rows(scheme, outputs, inputs)
    x, bias = kernels.random(tokens, inputs), kernels.random(outputs)
    for ops, put in ((kernels.ops, kernels.put), (kernels.reference, torch.clone)):
        matrix = make_matrix(ops, rows)
        kernels.assert_close(ops.linear(put(x), matrix, put(bias)), as_rounded_for(matrix, x) @ weights.T + bias)


@pytest.fixture
def integer_kernels(kernels):
    if not kernels.ops.new_matrix(1, 32, scheme=INTEGER_SCHEMES[0]).scheme.input_block:
        pytest.skip("these kernels use no integer dot products")
    return kernels


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES, ids=str)
def test_an_integer_gemm_takes_inputs_in_blocks_of_int8_whatever_the_other_rows(integer_kernels, scheme):
    """Up to 13 rows reach every height of tile, and 78 outputs a pair of panels and a lone one."""
    kernels, (rows, weights) = integer_kernels, random_rows(scheme, 78, 160)
    if scheme.code == QuantDtype.INT4:
        rows.codes[0] = 15
        weights[0] = rows.dequantize()[0]
    x, bias = kernels.random(91, 160) * torch.logspace(-2, 1, 160), kernels.random(78)
    x[1, 32:64], x[2] = 0, 5  # a block with no scale, and the largest sums
    matrix, rounding = make_matrix(kernels.ops, rows), rows._replace(scheme=scheme._replace(input_block=32))
    together = kernels.ops.linear(kernels.put(x), matrix, kernels.put(bias))
    expected = as_rounded_for(matrix, x) @ weights.T + bias
    kernels.assert_close(together, expected)
    kernels.assert_close(kernels.reference.linear(x, make_matrix(kernels.reference, rounding), bias), expected)
    apart = [kernels.ops.linear(kernels.put(each), matrix, kernels.put(bias)) for each in x.split([*range(1, 14)])]
    assert torch.equal(torch.cat(apart), together)


def test_an_integer_gemm_keeps_a_nan_to_its_token(integer_kernels):
    kernels = integer_kernels
    x = kernels.put(kernels.random(5, 64))
    x[3, 40] = torch.nan
    output = kernels.ops.linear(x, make_matrix(kernels.ops, random_rows(INTEGER_SCHEMES[0], 40, 64)[0]))
    assert output.isnan().all(1).tolist() == output.isnan().any(1).tolist() == [token == 3 for token in range(5)]


def test_only_a_model_in_16_bits_has_its_inputs_rounded():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 CPU with AVX2")
    for dtype, block in ((torch.float32, 0), (torch.bfloat16, 32)):
        with closing(make_ops("cpu", dtype)) as ops:
            assert ops.new_matrix(8, 64, scheme=INTEGER_SCHEMES[0]).scheme.input_block == block


@pytest.mark.parametrize(
    "scheme", [QuantScheme(QuantDtype.INT4, 64, zeros=True), QuantScheme(QuantDtype.INT4, 32)], ids=str
)
@pytest.mark.parametrize("inputs", [96, 4192])
def test_one_token_in_16_bits_meets_4_bit_integers_as_exactly_as_their_weights(triton_float16, scheme, inputs):
    kernels, (rows, weights) = triton_float16, random_rows(scheme, 38, inputs)
    x, norm_weight = kernels.random(1, inputs), kernels.random(inputs)
    x[0, 5], x[0, 32:64] = 300, 0
    actual = kernels.ops.linear(
        kernels.put(x), make_matrix(kernels.ops, rows), norm=Norm(kernels.put(norm_weight), 0.01)
    )
    kernels.assert_close(actual, rms_norm(x, [inputs], norm_weight, 0.01) @ weights.T)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scheme", [None, QuantScheme(QuantDtype.FP8, 128), QuantScheme(QuantDtype.INT4, 64, zeros=True)], ids=str
)
def test_every_tile_of_experts_and_quantized_gemms_gives_the_same_bits(scheme):
    from headrace.ops.cuda.tune import MoELayer

    ops = make_ops("cuda_invariant", torch.bfloat16)
    experts = MoELayer(2, 8, 256, 2048, scheme, scheme).random_experts(ops)
    x = torch.randn(1024, 256, dtype=torch.bfloat16, device="cuda")
    weights, ids = torch.rand(len(x), 8, device="cuda").topk(2)

    def first_row(tokens):
        mixed = torch.zeros_like(x[:tokens])
        ops.experts(x[:tokens], Routes(ids[:tokens].int(), weights[:tokens]), experts, mixed)
        return torch.cat([mixed[0], ops.linear(x[:tokens], experts.gate_up._replace(stacked=1))[0]])

    assert all(torch.equal(first_row(1 << power), first_row(1)) for power in range(4, 11))


@interpret_only("scheme", SCHEMES[5])
@pytest.mark.parametrize("scheme", SCHEMES[2:], ids=str)
@pytest.mark.usefixtures("batch_invariant")
def test_a_quantized_gemm_does_not_depend_on_the_other_rows(kernels, scheme):
    x, matrix = kernels.put(kernels.random(300, 200)), make_matrix(kernels.ops, random_rows(scheme, 70, 200)[0])
    norm = Norm(kernels.put(kernels.random(200)), 0.01)
    together, *apart = (
        kernels.ops.linear(each.clone(), matrix, norm=norm, gated=True) for each in (x, *x.split([1, 2, 3, 14, 280]))
    )
    assert torch.equal(torch.cat(apart), together)


@pytest.mark.parametrize(
    ("scheme", "most"),
    # Uniform steps leave an error of step / sqrt(12). A normal row spans about 7 deviations, and 64 values under 5.
    [
        (QuantScheme(QuantDtype.INT8, 1000), 7.5 / 254 / 12**0.5),
        (QuantScheme(QuantDtype.FP8, 1000), 0.028),
        (QuantScheme(QuantDtype.INT4, 64, True), 4.8 / 15 / 12**0.5),
    ],
    ids=str,
)
def test_quantising_leaves_no_more_error_than_its_steps_explain(scheme, most):
    weights = torch.randn(50, 1000)
    weights[7] = 0
    restored = quantize(weights, scheme).dequantize()
    assert (restored - weights).norm() / weights.norm() < most
    assert not restored[7].any()
