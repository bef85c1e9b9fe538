"""MoE top-k routing and fused experts."""

import pytest
import torch

from headrace.ops import (
    Activation,
    Batch,
    Experts,
    Gating,
    QuantDtype,
    QuantScheme,
    Routes,
    Routing,
    RoutingRule,
    Scoring,
)
from tests.ops.conftest import interpret_only, make_matrix
from tests.ops.test_quantized_gemm import random_rows

RULES = {
    "softmax": (7, RoutingRule(3)),
    "one of one": (1, RoutingRule(1, Scoring.SIGMOID)),
    "best of groups": (15, RoutingRule(4, scale=1.5, groups=5, kept_groups=2)),
    "best two of groups": (72, RoutingRule(8, Scoring.SIGMOID, True, 2.5, 6, 3, group_top=2, shared=1)),
    "root softplus": (130, RoutingRule(5, Scoring.ROOT_SOFTPLUS, True, shared=2)),
}


def route(ops, put, x, weights, routing, live, token_ids=None):
    def moved(tensor):
        return None if tensor is None else tensor.to(ops.device)

    batch = Batch(None, None, moved(torch.tensor([0, 1, live])), None, None, None, 0, moved(token_ids))
    routing = Routing(routing.rule, moved(routing.correction_bias), moved(routing.table))
    ids = moved(torch.empty(len(x), routing.rule.top_k + routing.rule.shared, dtype=torch.int32))
    return Routes(*(each.cpu() for each in ops.route(put(x), make_matrix(ops, weights), None, routing, batch, ids)))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("tokens", "live"), [(1, 1), (9, 7)])
def test_routing_equals_the_reference_and_marks_padding(kernels, rule, tokens, live):
    experts, rule = RULES[rule]
    x, weights = kernels.random(tokens, 40), kernels.random(experts, 40, scale=0.3)
    routing = Routing(rule, torch.randn(experts) / 10)
    actual, expected = (
        route(kernels.ops, kernels.put, x, weights, routing, live),
        route(kernels.reference, torch.clone, x, weights, routing, live),
    )
    assert torch.equal(actual.ids, expected.ids)
    assert (actual.ids[live:] == -1).all() and (actual.ids[:live] >= 0).all()
    kernels.assert_close(actual.weights, expected.weights, torch.float32)


def test_hash_routing_takes_ids_from_the_table_and_gives_no_nan_when_all_scores_are_zero(kernels):
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HashRouter

    router = DeepseekV4HashRouter(
        DeepseekV4Config(vocab_size=50, hidden_size=40, n_routed_experts=9, num_experts_per_tok=3)
    )
    weights = router.weight.data = kernels.random(9, 40).abs()
    router.tid2eid = torch.rand(50, 9).argsort()[:, :3]
    x, token_ids = kernels.random(6, 40, scale=0.25), torch.randint(0, 50, (6,))
    x[2] = -64
    _, topk_weights, ids = router(x, token_ids)

    rule = RoutingRule(3, Scoring.ROOT_SOFTPLUS, True, router.routed_scaling_factor, shared=1)
    actual = route(kernels.ops, kernels.put, x, weights, Routing(rule, table=router.tid2eid.int()), 5, token_ids.int())
    assert actual.ids.tolist() == [[*row, 9] for row in ids[:5].tolist()] + [[-1] * 4]
    assert not actual.weights[2, :3].any()
    kernels.assert_close(actual.weights, torch.cat([topk_weights.detach(), torch.ones(6, 1)], dim=1), torch.float32)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_a_token_of_nan_still_goes_to_experts_that_exist(kernels):
    experts, rule = RULES["best two of groups"]
    x = torch.full((2, 8), torch.nan)
    ids = route(kernels.ops, kernels.put, x, kernels.random(experts, 8), Routing(rule), 2).ids
    assert ((ids[:, :-1] >= 0) & (ids[:, :-1] < experts)).all()


class Layer:
    """Five experts. The ids 5 and 6 are identity."""

    def __init__(self, kernels, tokens, hidden, inner, gating, scheme=None):
        def stack(outputs, inputs):
            if scheme:
                return [random_rows(scheme, outputs, inputs)[0] for _ in range(5)]
            return [kernels.random(outputs, inputs, scale=inputs**-0.5) for _ in range(5)]

        self.stacks, self.gating = (stack(2 * inner, hidden), stack(hidden, inner)), gating
        self.biases = (kernels.random(10 * inner), kernels.random(5 * hidden)) if gating.shift else (None, None)
        self.x, self.residual = kernels.random(tokens, hidden), kernels.random(tokens, hidden)
        self.routes = Routes(torch.rand(tokens, 7).argsort()[:, :3].int(), torch.rand(tokens, 3))
        self.routes.ids[3::5] = -1

    def run(self, ops, put, tokens=slice(None)):
        matrices = [make_matrix(ops, *stack) for stack in self.stacks]
        routes = Routes(*(each[tokens].to(ops.device, copy=True) for each in self.routes))
        residual = put(self.residual[tokens])
        ops.experts(put(self.x[tokens]), routes, Experts(*matrices, *map(put, self.biases), self.gating), residual)
        return residual


def as_it_is(tensor):
    return None if tensor is None else tensor.clone()


@interpret_only("tokens", 1, 9)
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "gating", "scheme"),
    [
        (1, 70, 22, Gating(), None),
        (1, 37, 5, Gating(1.702, 0.8, 1.0), QuantScheme(QuantDtype.FP4, 16)),
        (1, 16, 16, Gating(weighs_inputs=True), None),
        (9, 37, 5, Gating(1.702, 0.8, 1.0), None),
        (9, 70, 40, Gating(weighs_inputs=True), QuantScheme(QuantDtype.FP8, 32)),
        (9, 16, 16, Gating(activation=Activation.GELU), None),
        (400, 70, 40, Gating(), None),
    ],
)
def test_experts_equal_the_reference(kernels, tokens, hidden, inner, gating, scheme):
    layer = Layer(kernels, tokens, hidden, inner, gating, scheme)
    kernels.assert_close(layer.run(kernels.ops, kernels.put), layer.run(kernels.reference, as_it_is))


@pytest.mark.parametrize("scheme", [QuantScheme(QuantDtype.FP4, 32), QuantScheme(QuantDtype.INT8, 64)], ids=str)
def test_experts_on_integer_dot_products_equal_the_reference(kernels, scheme):
    block = kernels.ops.new_matrix(1, 32, scheme=scheme).scheme.input_block
    if not block:
        pytest.skip("these kernels use no integer dot products")
    layer = Layer(kernels, 9, 64, 32, Gating(1.702, 0.8, 1.0), scheme._replace(input_block=block))
    kernels.assert_close(layer.run(kernels.ops, kernels.put), layer.run(kernels.reference, as_it_is))


@pytest.mark.usefixtures("batch_invariant")
def test_a_tokens_experts_do_not_depend_on_the_other_tokens(kernels):
    tokens = 60 if kernels.emulated else 600
    layer = Layer(kernels, tokens, 130, 70, Gating())
    apart = [layer.run(kernels.ops, kernels.put, slice(*each)) for each in ((0, 1), (1, 3), (3, 40), (40, tokens))]
    assert torch.equal(torch.cat(apart), layer.run(kernels.ops, kernels.put))
