"""Unquantised GEMMs with their epilogues, and the norm, embedding and pooling kernels."""

import pytest
import torch
from transformers.activations import ACT2FN

from headrace.models import config
from headrace.ops import Activation, Batch, Norm
from tests.ops.conftest import interpret_only, make_matrix
from tests.support.rotation import slow_when

NAMES = ("gelu", "gelu_new", "quick_gelu", "relu", "relu2")
ACTIVATIONS = {name: config.ACTIVATIONS[name] for name in NAMES} | {"tanh": Activation.TANH}
GATED = {"activation": Activation.SILU, "gated": True}


@pytest.mark.parametrize("tokens", [1, 2, 7, 13, 130])
@pytest.mark.parametrize(("outputs", "inputs", "with_bias"), [(3, 5, True), (77, 100, True), (96, 1500, False)])
def test_linear_equals_torchs(kernels, tokens, outputs, inputs, with_bias):
    x, weights = kernels.random(tokens, inputs), kernels.random(outputs, inputs)
    bias = kernels.random(outputs) if with_bias else None
    actual = kernels.ops.linear(kernels.put(x), make_matrix(kernels.ops, weights), kernels.put(bias))
    kernels.assert_close(actual, torch.nn.functional.linear(x, weights, bias))


def test_the_embedding_reads_back_exactly_what_was_written(kernels):
    weights = kernels.random(77, 50) * torch.logspace(-24, 8, 50, base=2)  # down to float16's subnormals
    weights = weights.to(kernels.ops.weight_dtype).float()
    token_ids = torch.randperm(77, dtype=torch.int32)
    actual = kernels.ops.embed(kernels.put(token_ids), make_matrix(kernels.ops, weights))
    assert torch.equal(actual.float().cpu(), weights[token_ids])


@pytest.mark.parametrize(("tokens", "width"), [(1, 6), (5, 100), (19, 1030)])
def test_the_norm_equals_torchs(kernels, tokens, width):
    x, weight = kernels.random(tokens, width), kernels.random(width)
    actual = kernels.ops.norm(kernels.put(x), Norm(kernels.put(weight), 0.01))
    kernels.assert_close(actual, torch.nn.functional.rms_norm(x, [width], weight, 0.01))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_centred_norm_of_some_columns_equals_torchs_layer_norm(kernels, in_place):
    x, weight = kernels.random(5, 100) + 3, kernels.random(70)
    x = x.to(kernels.ops.weight_dtype).float()
    own, expected = kernels.put(x), torch.nn.functional.layer_norm(x[:, 9:79], [70], weight, eps=0.01)
    kernels.assert_close(
        kernels.ops.norm(own[:, 9:79], Norm(kernels.put(weight), 0.01, centers=True), in_place), expected
    )
    kernels.assert_close(own, torch.cat([x[:, :9], expected, x[:, 79:]], dim=1) if in_place else x)


@pytest.mark.parametrize("tokens", [1, 70])
def test_each_head_meets_its_own_matrix(kernels, tokens):
    x, weights = kernels.random(tokens, 3, 90), kernels.random(3, 67, 77)
    actual = kernels.ops.linear_by_head(kernels.put(x)[:, :, :77], make_matrix(kernels.ops, *weights))
    kernels.assert_close(actual, torch.einsum("thi,hoi->tho", x[:, :, :77], weights).flatten(1))


@interpret_only("outputs", 200)
@pytest.mark.parametrize("tokens", [1, 5, 300])
@pytest.mark.parametrize(("outputs", "inputs", "scale"), [(6, 5, 1), (200, 100, 6), (2060, 256, 0.1)])
@pytest.mark.parametrize("after", ["gated", "residual"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_gemm_with_a_fused_norm_and_epilogue_equals_the_reference(kernels, tokens, outputs, inputs, scale, after):
    x, norm_weight, residual = kernels.random(tokens, inputs), kernels.random(inputs), kernels.random(tokens, outputs)
    weights, bias = kernels.random(outputs, inputs, scale=scale), kernels.random(outputs)

    def run(ops, put):
        own = put(residual)
        epilogue = GATED if after == "gated" else {"residual": own}
        output = ops.linear(put(x), make_matrix(ops, weights), put(bias), norm=Norm(put(norm_weight), 0.01), **epilogue)
        return output if after == "gated" else own

    kernels.assert_close(run(kernels.ops, kernels.put), run(kernels.reference, torch.clone))


@interpret_only("tokens", 3)
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "gated"), [(1, False), (3, True), (300, False)])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_each_activation_equals_that_of_transformers(kernels, name, tokens, gated):
    x, weights = kernels.random(tokens, 20), kernels.random(38, 20) * 2.0 ** torch.randint(-5, 2, (38, 1))
    first, second = (x @ weights.T).chunk(2, dim=1)
    expected = ACT2FN[name](first) * second if gated else ACT2FN[name](x @ weights.T)
    actual = kernels.ops.linear(
        kernels.put(x), make_matrix(kernels.ops, weights), activation=ACTIVATIONS[name], gated=gated
    )
    kernels.assert_close(actual, expected)


def test_gates_can_be_applied_apart_from_their_gemm(kernels):
    x = kernels.random(5, 74)
    actual = kernels.ops.activate_gated(kernels.put(x), Activation.SILU)
    kernels.assert_close(actual, ACT2FN["silu"](x[:, :37]) * x[:, 37:])


def test_a_norm_with_a_bias_adds_to_the_residual_stream(kernels):
    x, residual, norm_weight, bias = (
        kernels.random(3, 70),
        kernels.random(3, 70),
        kernels.random(70),
        kernels.random(70),
    )
    actual = kernels.put(residual)
    kernels.ops.norm(kernels.put(x), Norm(kernels.put(norm_weight), 0.01, True, kernels.put(bias)), residual=actual)
    kernels.assert_close(actual, residual + torch.nn.functional.layer_norm(x, [70], norm_weight, bias, 0.01))


def test_each_row_is_averaged_alone(kernels):
    x, lengths = kernels.random(75, 130), [1, 70, 4]
    positions = kernels.put(torch.cat([torch.arange(length) for length in lengths]))
    batch = Batch(*[positions] * 5, None, 70)
    actual = kernels.ops.average(kernels.put(x), kernels.put(torch.tensor([0, 70, 74])), batch)
    kernels.assert_close(actual, torch.stack([each.mean(0) for each in x.split(lengths)]))


@slow_when(lambda tokens, with_bias: tokens == 200 or not with_bias)
@pytest.mark.parametrize(("tokens", "outputs"), [(200, 24_592), (1100, 3344)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_gated_gemm_with_tiles_for_all_sms_equals_the_reference(triton_float16, tokens, outputs, with_bias):
    kernels = triton_float16
    x, weights = kernels.random(tokens, 200), kernels.random(outputs, 200, scale=0.1)
    bias = kernels.random(outputs) if with_bias else None
    actual = kernels.ops.linear(kernels.put(x), make_matrix(kernels.ops, weights), kernels.put(bias), **GATED)
    kernels.assert_close(actual, kernels.reference.linear(x, make_matrix(kernels.reference, weights), bias, **GATED))


@slow_when(lambda kernels, outputs, gated: outputs == 2048 and (kernels, gated) != ("cpu-bfloat16", True))
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 700), (2048, 512)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.usefixtures("batch_invariant")
def test_a_gemm_does_not_depend_on_the_other_rows(kernels, outputs, inputs, gated):
    sizes = [1, 2, 17, 110] if kernels.emulated else [*range(1, 15), 31, 64, 100, 200, 500, 1000, 2000]
    x = kernels.put(kernels.random(sum(sizes), inputs))
    matrix = make_matrix(kernels.ops, kernels.random(outputs, inputs))
    norm = Norm(kernels.put(kernels.random(inputs)), 0.01)
    pieces = x.split(sizes)
    together, *apart = (
        kernels.ops.linear(each.clone(), matrix, norm=norm, **GATED if gated else {}) for each in (x, *pieces)
    )
    assert torch.equal(torch.cat(apart), together)


def float32_gemm(kernels, tokens):
    """The weights' first 16 bits cancel, so all that is left of the result comes from the others."""
    x, coarse = kernels.random(tokens, 150).repeat(1, 2), kernels.random(37, 150)
    weights = torch.cat([coarse * (1 + torch.rand(37, 150) * 2**-12), -coarse], dim=1)
    matrix = kernels.ops.new_matrix(37, 300, dtype=torch.float32)
    kernels.ops.write_matrix(matrix, 0, weights)
    return x, matrix, (x.double() @ weights.double().T).float()


@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_float32_weights_are_not_rounded_to_the_models_dtype(kernels, tokens):
    x, matrix, expected = float32_gemm(kernels, tokens)
    kernels.assert_close(kernels.ops.linear(kernels.put(x), matrix), expected, torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 5])
def test_triton_multiplies_16_bit_activations_by_float32_weights(triton_float16, tokens):
    kernels = triton_float16
    x, matrix, expected = float32_gemm(kernels, tokens)
    kernels.assert_close(kernels.ops.linear(kernels.put(x), matrix), expected, torch.bfloat16)


@pytest.mark.usefixtures("batch_invariant")
def test_a_gemm_by_float32_weights_does_not_depend_on_the_batch(kernels):
    x, matrix, _ = float32_gemm(kernels, 300)
    pieces = [kernels.ops.linear(kernels.put(piece), matrix) for piece in x.split([1, 7, 70, 222])]
    assert torch.equal(torch.cat(pieces), kernels.ops.linear(kernels.put(x), matrix))
