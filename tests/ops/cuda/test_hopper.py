"""The CUDA C++ kernels, at shapes that they take. No interpreter runs them, so without a GPU they are only compiled."""

from copy import copy

import pytest
import torch

from headrace.ops import Activation, Gating, Norm, QuantDtype, QuantScheme, ReferenceOps, quantize
from tests.ops import test_moe
from tests.ops.conftest import CPU, KernelPair, make_matrix, make_ops
from tests.ops.test_attention import (
    STEPS,
    Case,
    Layer,
    compare,
    compare_cross_attention,
    scaled_layer,
    step_with_shared_prefixes,
)
from tests.ops.test_quantized_gemm import random_rows

pytestmark = pytest.mark.gpu

SCHEMES = [
    QuantScheme(QuantDtype.FP8, 4096, quantizes_inputs=True),
    QuantScheme(QuantDtype.FP8, 128, quantizes_inputs=True),
    QuantScheme(QuantDtype.INT8, 4096, quantizes_inputs=True),
    QuantScheme(QuantDtype.FP8, 4096),
    QuantScheme(QuantDtype.FP8, 128),
    QuantScheme(QuantDtype.INT8, 32),
    QuantScheme(QuantDtype.INT4, 128),
    QuantScheme(QuantDtype.INT4, 64, zeros=True),
    QuantScheme(QuantDtype.INT4, 4096),
    QuantScheme(QuantDtype.FP4, 16),
    QuantScheme(QuantDtype.FP4, 32),
]


@pytest.fixture(scope="module", params=["bfloat16", "float16"])
def kernels(request):
    ops = make_ops("cuda", getattr(torch, request.param))
    if not ops.gpu.wgmma:
        pytest.skip("needs an sm_90")
    return KernelPair(ops, ReferenceOps(CPU, torch.float32))


@pytest.fixture(autouse=True)
def launches(monkeypatch, request):
    """Each test must have reached one of these kernels, and not only their fallbacks."""
    from headrace.ops.cuda.hopper.driver import Kernel

    given = request.node.callspec.params
    scheme, launched, launch = given.get("scheme"), [], Kernel.__call__
    falls_back = given["kernels"] == "float16" and scheme in (
        QuantScheme(QuantDtype.FP8, 128),
        QuantScheme(QuantDtype.INT8, 32),
    )
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: launched.append(launch(*arguments)))
    yield launched
    assert launched or falls_back


def rounding_reference(kernels):
    """The reference rounds a GEMM's inputs only in 16 bits."""
    return KernelPair(ReferenceOps(CPU, kernels.ops.activation_dtype), kernels.reference)


@pytest.mark.parametrize("scheme", [None, *SCHEMES], ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "passes"),
    [
        (16, 32, {}),
        (208, 2880, {"adds": True}),
        (17168, 352, {"activation": Activation.SILU, "gated": True, "normed": True}),
        (528, 1024, {"activation": Activation.GELU_TANH}),
    ],
    ids=["smallest", "split", "gated", "activated"],
)
def test_a_gemm_equals_the_reference(kernels, scheme, outputs, inputs, passes):
    rows = random_rows(scheme, outputs, inputs)[0] if scheme else kernels.random(outputs, inputs, scale=0.1)
    bias, gains = kernels.random(outputs), 1 + kernels.random(inputs) / 4
    sides = [(each, make_matrix(each.ops, rows)) for each in (kernels, rounding_reference(kernels))]
    for tokens in (3, 100, 700):
        x, residual = kernels.random(tokens, inputs, scale=0.25), kernels.random(tokens, outputs)
        x[1] = 0
        actual, expected = (
            each.ops.linear(
                each.put(x), matrix, each.put(bias), norm=Norm(each.put(gains), 0.01) if "normed" in passes else None,
                activation=passes.get("activation", Activation.NONE), gated="gated" in passes,
                residual=each.put(residual) if "adds" in passes else None,
            )
            for each, matrix in sides
        )  # fmt: skip
        kernels.assert_close(actual, expected.float(), torch.bfloat16 if scheme and scheme.quantizes_inputs else None)


@pytest.mark.parametrize("scheme", [*SCHEMES[:3], SCHEMES[6]], ids=str)
def test_a_token_of_nan_stays_nan_and_harms_no_other(kernels, scheme):
    x = kernels.put(kernels.random(9, 256))
    x[4, 77] = torch.nan
    output = kernels.ops.linear(x, make_matrix(kernels.ops, random_rows(scheme, 64, 256)[0]))
    assert output.isnan().all(1).tolist() == output.isnan().any(1).tolist() == [token == 4 for token in range(9)]


@pytest.mark.parametrize("scheme", [QuantScheme(QuantDtype.FP8, 18432, quantizes_inputs=True), SCHEMES[1]], ids=str)
@pytest.mark.parametrize("mean", [0, 0.25])
def test_a_long_sum_of_fp8_loses_less_than_the_error_of_one_code(kernels, scheme, mean):
    """Tensor cores truncate such sums to about 14 bits."""
    x, weights = kernels.random(1100, 18432) + mean, (torch.randn(64, 18432) + mean) / 100
    rows = quantize(weights, scheme)
    exact, rounded = (
        each @ rows.dequantize().T for each in (x, quantize(x, scheme._replace(group=18432)).dequantize())
    )
    actual = kernels.ops.linear(kernels.put(x), make_matrix(kernels.ops, rows)).float().cpu()
    assert (actual - rounded).norm() < 0.026 * exact.norm()  # e4m3's error for each input


def test_a_block_whose_scale_is_zero_adds_nothing(kernels):
    rows, x = random_rows(SCHEMES[1], 32, 512)[0], kernels.random(9, 512)
    rows.scales[::2, 1] = rows.scales[::3, 3] = rows.scales[5] = 0
    actual, expected = (
        each.ops.linear(each.put(x), make_matrix(each.ops, rows)) for each in (kernels, rounding_reference(kernels))
    )
    kernels.assert_close(actual, expected.float())


@pytest.mark.parametrize("scheme", [*SCHEMES[:3], SCHEMES[4], SCHEMES[7], SCHEMES[10]], ids=str)
@pytest.mark.parametrize("tokens", [5, 60, 110, 400, 900])
def test_experts_equal_the_reference(kernels, scheme, tokens):
    gating = Gating(1.702, 0.8, 1.0) if scheme.code == QuantDtype.FP4 else Gating()
    layer, rounding = test_moe.Layer(kernels, tokens, 352, 160, gating, scheme), rounding_reference(kernels)
    layer.x /= 4
    expected = layer.run(rounding.ops, rounding.put).float()
    kernels.assert_close(
        layer.run(kernels.ops, kernels.put), expected, torch.bfloat16 if scheme.quantizes_inputs else None
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(8, 2, 128, head_norm=True),
        Case(21, 3, 128, page_size=48, window=37),
        Case(8, 1, 64, window=128, sinks=True),
        Case(4, 2, 64, window=70, chunked=True, page_size=64),
        Case(2, 1, 256, cap=0.9, window=200),
        Case(2, 2, 256),
    ],
    ids=str,
)
def test_prefill_attention_equals_the_reference_over_a_cache_of_nan(kernels, case):
    compare(kernels, case, [*STEPS, [(2, 600), (0, 301)]], slots=3)


def test_prefill_attention_without_a_causal_mask_and_within_an_image(kernels):
    compare(kernels, Case(2, 2, 64, rotary_dim=0, bidirectional=True), [[(0, 450), (2, 1), (1, 19), (3, 64)]], slots=4)
    compare(kernels, Case(4, 1, 128, window=37, image=190), [[(0, 262), (1, 192)], [(1, 193), (0, 1)]], slots=2)


def test_prefill_attention_with_more_tiles_than_sms_twice(kernels):
    rows = [(slot, 1 + slot * 7 % 24) for slot in range(140)]
    compare(kernels, Case(32, 4, 128), [rows, rows[::-1]], slots=140)


@pytest.fixture
def fp8_cache(kernels, monkeypatch):
    for ops in kernels:
        monkeypatch.setattr(ops, "cache_dtype", torch.float8_e4m3fn)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("fp8", [False, True], ids=["auto", "fp8_e4m3"])
def test_cross_attention_equals_sdpa_whatever_the_dtype_of_the_other_caches(kernels, launches, request, size, fp8):
    """Rows that outgrow their keys start at negative positions. The cache has 16 bits, so no FP8 kernel may take it."""
    if fp8:
        request.getfixturevalue("fp8_cache")
    long_rows = [(0, 70, 1601), (0, 300, 17), (101, 200, 1), (101, 5, 130), (110, 33, 21)]
    short_rows = [(0, 1, 1601), (101, 4, 1), (110, 2, 21)]
    compare_cross_attention(kernels, 8, size, {0: 1601, 101: 130, 110: 21}, long_rows + short_rows)
    assert len(launches) == 1  # the prefill kernel


# Without RoPE, so that both sides round the same keys.
FP8_CASES = [
    Case(8, 2, 128, rotary_dim=0),
    Case(14, 2, 64, rotary_dim=0, window=37, sinks=True),
    Case(32, 2, 128, rotary_dim=0, window=70, chunked=True, page_size=48),
    Case(4, 2, 256, rotary_dim=0, cap=0.9, page_size=64),
]


@pytest.mark.parametrize("case", FP8_CASES, ids=str)
def test_fp8_decode_attention_equals_the_reference_over_a_cache_of_nan(kernels, fp8_cache, case):
    """Mixed steps, split keys twice over, and more rows than get split."""
    steps = [*STEPS, [(2, 600)], [(2, 1)], [(2, 2), (0, 1)], [(slot, 1) for slot in range(300)]]
    own, reference = (
        scaled_layer(ops, case, put, 300) for ops, put in zip(kernels, (kernels.put, torch.clone), strict=True)
    )
    for rows in steps:
        qkv = kernels.random(sum(count for _, count in rows), case.width)
        kernels.assert_close(own.step(rows, qkv), reference.step(rows, qkv))


@pytest.mark.parametrize("case", [FP8_CASES[0], Case(6, 2, 64, rotary_dim=0, sinks=True)], ids=str)
def test_fp8_decode_attention_resumes_from_shared_prefixes(kernels, fp8_cache, case):
    values = kernels.random(1000, case.width)
    expected = step_with_shared_prefixes(kernels.reference, torch.clone, case, values, hinted=False)
    kernels.assert_close(step_with_shared_prefixes(kernels.ops, kernels.put, case, values, hinted=True), expected)


def test_fp8_decode_attention_takes_queries_beyond_the_range_of_float16(kernels, fp8_cache):
    case, gain = Case(2, 1, 64, rotary_dim=0), 2**17 if kernels.ops.activation_dtype == torch.bfloat16 else 2**-12
    own, reference = Layer(kernels.ops, case, kernels.put, 1), Layer(kernels.reference, case, torch.clone, 1)
    for tokens in (40, 1):
        qkv = kernels.random(tokens, case.width)
        qkv[:, :64] *= gain
        kernels.assert_close(own.step([(0, tokens)], qkv), reference.step([(0, tokens)], qkv))


class MlaLayer(Layer):
    """Its rows of `qkv` have each head's unrotated query where the absorbed one would be."""

    def __init__(self, ops, put, w_k, w_v):
        super().__init__(ops, Case(4, 1, 64, latent=128), put, slots=4)
        stacks = make_matrix(ops, *w_k), make_matrix(ops, *w_v)

        def attend(queries, scale, cache, batch, latent_queries, **_):
            return ops.attend_mla(latent_queries.unflatten(1, (4, -1)), queries, *stacks, scale, cache, batch)

        self.ops = copy(ops)
        self.ops.attend = attend


@pytest.mark.parametrize(("scratch", "passes"), [(1 << 29, 1), (1 << 20, 4), (1 << 19, 4)])
def test_expanded_mla_equals_the_absorbed_reference(kernels, launches, monkeypatch, scratch, passes):
    """The smallest scratch has no space for the last long row."""
    monkeypatch.setattr("headrace.ops.cuda.attention.mla.MLA_SCRATCH_BYTES", scratch)
    weights = kernels.random(2, 4, 128, 128, scale=128**-0.5)
    own, reference = MlaLayer(kernels.ops, kernels.put, *weights), MlaLayer(kernels.reference, torch.clone, *weights)
    for rows in ([(0, 100), (1, 30)], [(1, 1), (0, 530), (2, 40), (3, 300)]):
        qkv = kernels.random(sum(count for _, count in rows), own.case.width)
        kernels.assert_close(own.step(rows, qkv), reference.step(rows, qkv))
    assert len(launches) == passes
