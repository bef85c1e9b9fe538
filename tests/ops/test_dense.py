import pytest
import torch


def make_matrix(ops, weights):
    matrix = ops.new_matrix(*weights.shape)
    cut = len(weights) // 3  # as when projections are fused, a part begins in the middle of a panel
    ops.write_matrix(matrix, cut, weights[cut:])
    ops.write_matrix(matrix, 0, weights[:cut])
    return matrix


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
@pytest.mark.parametrize("with_update", [False, True])
def test_add_norm_equals_its_twin(twins, tokens, width, with_update):
    residual, weight = twins.random(tokens, width), twins.random(width)
    update = twins.random(tokens, width) if with_update else None
    own_residual = twins.put(residual)
    actual = twins.ops.add_norm(own_residual, twins.put(update), twins.put(weight), 0.01)
    twins.assert_close(actual, twins.reference.add_norm(residual, update, weight, 0.01))
    twins.assert_close(own_residual, residual)


@pytest.mark.parametrize(("tokens", "width", "scale"), [(1, 3, 1), (5, 100, 60), (19, 1030, 3)])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_swiglu_equals_its_twin(twins, tokens, width, scale):
    x = twins.random(tokens, 2 * width, scale=scale)
    twins.assert_close(twins.ops.swiglu(twins.put(x)), twins.reference.swiglu(x))


def test_a_cpu_product_does_not_depend_on_the_other_rows(twins):
    if twins.ops.name != "cpu":
        pytest.skip("only the CPU kernels are batch-invariant")
    x, matrix = twins.random(200, 700), make_matrix(twins.ops, twins.random(70, 700))
    pieces = [twins.ops.linear(piece, matrix) for piece in x.split([*range(1, 15), 95])]
    assert torch.equal(torch.cat(pieces), twins.ops.linear(x, matrix))
