"""Reference MoE: top-k routing and the experts."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.moe_types import NO_EXPERT, Routes, Routing, Scoring
from headrace.ops.reference import matrices
from headrace.ops.types import Batch, Experts, LoRAWeights, Matrix


def choose_experts(logits: Tensor, routing: Routing, batch: Batch) -> Routes:
    rule, (tokens, experts) = routing.rule, logits.shape
    match rule.scoring:
        case Scoring.SOFTMAX:
            scores = logits.softmax(1)
        case Scoring.SIGMOID:
            scores = logits.sigmoid()
        case Scoring.ROOT_SOFTPLUS:
            scores = functional.softplus(logits).sqrt()

    if routing.table is not None:
        ids = routing.table[batch.token_ids].long()
    else:
        biased_scores = scores if routing.correction_bias is None else scores + routing.correction_bias
        biased_scores = biased_scores.unflatten(1, (rule.groups, -1))
        dropped = _ranked(biased_scores.topk(rule.group_top).values.sum(2))[:, rule.kept_groups :]
        biased_scores = biased_scores.scatter(1, dropped[:, :, None].expand(-1, -1, biased_scores.shape[2]), -math.inf)
        ids = _ranked(biased_scores.flatten(1))[:, : rule.top_k]
    weights = scores.gather(1, ids)
    if rule.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)

    shared = torch.arange(experts, experts + rule.shared, device=ids.device).expand(tokens, -1)
    padding = torch.arange(tokens, device=ids.device)[:, None] >= batch.starts[-1]
    ids = torch.cat([ids, shared], dim=1).masked_fill(padding, NO_EXPERT)
    return Routes(ids.int(), functional.pad(weights * rule.scale, (0, rule.shared), value=1.0))


def run_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    slope, limit, shift, activation, weighs_inputs = experts.gating
    outputs = x.new_zeros(*routes.ids.shape, x.shape[1], dtype=torch.float32)
    for expert in set(routes.ids.unique().tolist()) - {NO_EXPERT}:
        tokens, choices = torch.where(routes.ids == expert)
        weights = routes.weights[tokens, choices, None]
        if expert >= experts.down.stacked:
            outputs[tokens, choices] = x[tokens] * weights
            continue
        inner = _project(x[tokens], experts.gate_up, experts.gate_up_bias, expert)
        inner += _lora_delta(x[tokens], experts.gate_up_lora, tokens, choices)
        gate, up = (inner * weights if weighs_inputs else inner).chunk(2, dim=1)
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        gated = activation.apply(slope * gate) / slope * (up + shift)
        output = _project(gated.to(x.dtype), experts.down, experts.down_bias, expert)
        output += _lora_delta(gated, experts.down_lora, tokens, choices)
        outputs[tokens, choices] = output if weighs_inputs else output * weights
    return outputs.sum(1)


def _ranked(biased_scores: Tensor) -> Tensor:
    return biased_scores.argsort(dim=1, descending=True, stable=True)


def _lora_delta(x: Tensor, lora: LoRAWeights | None, tokens: Tensor, choices: Tensor) -> Tensor | float:
    return matrices.lora_delta(x, lora, lora.mapping.ids[tokens, choices]) if lora else 0.0


def _project(x: Tensor, stack: Matrix, bias: Tensor | None, expert: int) -> Tensor:
    own_bias = None if bias is None else bias.view(stack.stacked, -1)[expert]
    return functional.linear(matrices.round_inputs(x, stack), matrices.read(stack, x.dtype, expert), own_bias).float()
