import pytest
import torch
from transformers.activations import ACT2FN

from headrace.models import config
from headrace.ops import Activation, Batch, Norm
from tests.ops.conftest import make_matrix

NAMES = ("gelu", "gelu_new", "quick_gelu", "relu", "relu2")
ACTIVATIONS = {name: config.ACTIVATIONS[name] for name in NAMES} | {"tanh": Activation.TANH}
GATED = {"activation": Activation.SILU, "gated": True}


@pytest.mark.parametrize("tokens", [1, 2, 7, 13, 130])
@pytest.mark.parametrize(("outputs", "inputs", "with_bias"), [(3, 5, True), (77, 100, True), (96, 1500, False)])
def test_linear_equals_a_matrix_product(twins, tokens, outputs, inputs, with_bias):
    x, weights = twins.random(tokens, inputs), twins.random(outputs, inputs)
    bias = twins.random(outputs) if with_bias else None
    actual = twins.ops.linear(twins.put(x), make_matrix(twins.ops, weights), twins.put(bias))
    twins.assert_close(actual, torch.nn.functional.linear(x, weights, bias))


def test_the_embedding_reads_back_exactly_what_was_written(twins):
    weights = twins.random(77, 50) * torch.logspace(-24, 8, 50, base=2)  # down to float16's subnormals
    weights = weights.to(twins.ops.weight_dtype).float()
    token_ids = torch.randperm(77, dtype=torch.int32)
    actual = twins.ops.embed(twins.put(token_ids), make_matrix(twins.ops, weights))
    assert torch.equal(actual.float().cpu(), weights[token_ids])


@pytest.mark.parametrize(("tokens", "width"), [(1, 6), (5, 100), (19, 1030)])
def test_the_norm_equals_torchs(twins, tokens, width):
    x, weight = twins.random(tokens, width), twins.random(width)
    actual = twins.ops.norm(twins.put(x), Norm(twins.put(weight), 0.01))
    twins.assert_close(actual, torch.nn.functional.rms_norm(x, [width], weight, 0.01))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_centred_norm_of_some_columns_equals_torchs_layer_norm(twins, in_place):
    x, weight = twins.random(5, 100) + 3, twins.random(70)
    x = x.to(twins.ops.weight_dtype).float()
    own, expected = twins.put(x), torch.nn.functional.layer_norm(x[:, 9:79], [70], weight, eps=0.01)
    twins.assert_close(twins.ops.norm(own[:, 9:79], Norm(twins.put(weight), 0.01, centers=True), in_place), expected)
    twins.assert_close(own, torch.cat([x[:, :9], expected, x[:, 79:]], dim=1) if in_place else x)


@pytest.mark.parametrize("tokens", [1, 70])
def test_each_head_meets_its_own_matrix(twins, tokens):
    x, weights = twins.random(tokens, 3, 90), twins.random(3, 67, 77)
    actual = twins.ops.linear_by_head(twins.put(x)[:, :, :77], make_matrix(twins.ops, *weights))
    twins.assert_close(actual, torch.einsum("thi,hoi->tho", x[:, :, :77], weights).flatten(1))


@pytest.mark.parametrize("tokens", [1, 5, 300])
@pytest.mark.parametrize(("outputs", "inputs", "scale"), [(6, 5, 1), (200, 100, 6), (2060, 256, 0.1)])
@pytest.mark.parametrize("after", ["gated", "residual"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_product_with_the_passes_around_it_equals_its_twin(twins, tokens, outputs, inputs, scale, after):
    x, gains, residual = twins.random(tokens, inputs), twins.random(inputs), twins.random(tokens, outputs)
    weights, bias = twins.random(outputs, inputs, scale=scale), twins.random(outputs)

    def run(ops, put):
        own = put(residual)
        passes = GATED if after == "gated" else {"residual": own}
        output = ops.linear(put(x), make_matrix(ops, weights), put(bias), norm=Norm(put(gains), 0.01), **passes)
        return output if after == "gated" else own

    twins.assert_close(run(twins.ops, twins.put), run(twins.reference, torch.clone))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "gated"), [(1, False), (3, True), (300, False)])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_each_activation_equals_that_of_transformers(twins, name, tokens, gated):
    x, weights = twins.random(tokens, 20), twins.random(38, 20) * 2.0 ** torch.randint(-5, 2, (38, 1))
    first, second = (x @ weights.T).chunk(2, dim=1)
    expected = ACT2FN[name](first) * second if gated else ACT2FN[name](x @ weights.T)
    actual = twins.ops.linear(twins.put(x), make_matrix(twins.ops, weights), activation=ACTIVATIONS[name], gated=gated)
    twins.assert_close(actual, expected)


def test_gates_can_be_applied_apart_from_their_product(twins):
    x = twins.random(5, 74)
    actual = twins.ops.activate_gated(twins.put(x), Activation.SILU)
    twins.assert_close(actual, ACT2FN["silu"](x[:, :37]) * x[:, 37:])


def test_a_norm_with_a_bias_adds_to_the_residual_stream(twins):
    x, residual, gains, bias = twins.random(3, 70), twins.random(3, 70), twins.random(70), twins.random(70)
    actual = twins.put(residual)
    twins.ops.norm(twins.put(x), Norm(twins.put(gains), 0.01, True, twins.put(bias)), residual=actual)
    twins.assert_close(actual, residual + torch.nn.functional.layer_norm(x, [70], gains, bias, 0.01))


def test_each_row_is_averaged_alone(twins):
    x, lengths = twins.random(75, 130), [1, 70, 4]
    positions = twins.put(torch.cat([torch.arange(length) for length in lengths]))
    batch = Batch(*[positions] * 5, None, 70)
    actual = twins.ops.average(twins.put(x), twins.put(torch.tensor([0, 70, 74])), batch)
    twins.assert_close(actual, torch.stack([each.mean(0) for each in x.split(lengths)]))


@pytest.mark.parametrize(("tokens", "outputs"), [(200, 24_592), (1100, 3344)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_gated_product_with_tiles_for_all_processors_equals_its_twin(triton_float16, tokens, outputs, with_bias):
    twins = triton_float16
    x, weights = twins.random(tokens, 200), twins.random(outputs, 200, scale=0.1)
    bias = twins.random(outputs) if with_bias else None
    actual = twins.ops.linear(twins.put(x), make_matrix(twins.ops, weights), twins.put(bias), **GATED)
    twins.assert_close(actual, twins.reference.linear(x, make_matrix(twins.reference, weights), bias, **GATED))


@pytest.mark.parametrize(("outputs", "inputs"), [(70, 700), (2048, 512)])
@pytest.mark.parametrize("gated", [False, True])
def test_a_product_does_not_depend_on_the_other_rows(twins, outputs, inputs, gated):
    twins.need_invariance()
    x, matrix = twins.put(twins.random(4000, inputs)), make_matrix(twins.ops, twins.random(outputs, inputs))
    norm = Norm(twins.put(twins.random(inputs)), 0.01)
    pieces = x.split([*range(1, 15), 31, 64, 100, 200, 500, 1000, 2000])
    together, *apart = (
        twins.ops.linear(each.clone(), matrix, norm=norm, **GATED if gated else {}) for each in (x, *pieces)
    )
    assert torch.equal(torch.cat(apart), together)


def float32_product(twins, tokens):
    """The weights' first 16 bits cancel, so all that is left of the product comes from the others."""
    x, coarse = twins.random(tokens, 150).repeat(1, 2), twins.random(37, 150)
    weights = torch.cat([coarse * (1 + torch.rand(37, 150) * 2**-12), -coarse], dim=1)
    matrix = twins.ops.new_matrix(37, 300, dtype=torch.float32)
    twins.ops.write_matrix(matrix, 0, weights)
    return x, matrix, (x.double() @ weights.double().T).float()


@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_float32_weights_are_not_rounded_to_the_models_dtype(twins, tokens):
    x, matrix, expected = float32_product(twins, tokens)
    twins.assert_close(twins.ops.linear(twins.put(x), matrix), expected, torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 5])
def test_triton_multiplies_16_bit_activations_by_float32_weights(triton_float16, tokens):
    twins = triton_float16
    x, matrix, expected = float32_product(twins, tokens)
    twins.assert_close(twins.ops.linear(twins.put(x), matrix), expected, torch.bfloat16)


def test_a_product_by_float32_weights_does_not_depend_on_the_batch(twins):
    twins.need_invariance()
    x, matrix, _ = float32_product(twins, 300)
    pieces = [twins.ops.linear(twins.put(piece), matrix) for piece in x.split([1, 7, 70, 222])]
    assert torch.equal(torch.cat(pieces), twins.ops.linear(twins.put(x), matrix))
