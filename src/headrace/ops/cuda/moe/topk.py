"""MoE top-k routing, and the sort of token-expert pairs by expert."""

from functools import cached_property

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops import moe_types
from headrace.ops.cuda.gemm.call import tuning_tokens
from headrace.ops.cuda.gpu import Gpu, next_power_of_two
from headrace.ops.cuda.pdl import pdl_wait
from headrace.ops.moe_types import Routes, Routing
from headrace.ops.types import Batch

NO_EXPERT = tl.constexpr(moe_types.NO_EXPERT)
SOFTMAX, SIGMOID = (tl.constexpr(int(each)) for each in (moe_types.Scoring.SOFTMAX, moe_types.Scoring.SIGMOID))


def route(gpu: Gpu, logits: Tensor, routing: Routing, batch: Batch, ids: Tensor) -> Routes:
    (tokens, experts), rule = logits.shape, routing.rule
    width = rule.top_k + rule.shared
    routes = Routes(ids, logits.new_empty(tokens, width))
    route_kernel[(tokens,)](
        *routes, logits, routing.correction_bias, routing.table, None if routing.table is None else batch.token_ids,
        batch.starts, len(batch.starts) - 1, experts, rule._replace(scoring=int(rule.scoring)),  # type: ignore[arg-type]
        *map(next_power_of_two, (rule.groups, experts // rule.groups, width)), num_warps=1, **gpu.pdl,
    )  # fmt: skip
    return routes


class SortedPairs:
    """Token-expert pairs, sorted by expert when a kernel first asks for them."""

    def __init__(self, gpu: Gpu, ids: Tensor, experts: int) -> None:
        self._gpu, self._ids, self._experts = gpu, ids, experts

    @cached_property
    def order_and_starts(self) -> tuple[Tensor, Tensor]:
        ids, count, programs = self._ids, self._ids.numel(), self._experts + 1
        order, starts = ids.new_empty(count), ids.new_empty(programs)
        block, warps = (1024, 4) if tuning_tokens(ids) <= 256 else (8192, self._gpu.most_warps)
        sort_pairs_kernel[(programs,)](order, starts, ids, count, block, num_warps=warps, **self._gpu.pdl)
        return order, starts


@triton.jit
def _score(logits: tl.tensor, real: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == SOFTMAX:
        scores = tl.where(real, tl.exp(logits - tl.max(tl.where(real, logits, float("-inf")))), 0.0)
        scores /= tl.sum(scores)
    elif SCORING == SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        series = small * (1 - small * (1 / 2 - small / 3))  # where 1 + small would lose its digits
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small)))
    return scores


@triton.jit
def _keep_best_groups(biased: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    group_scores, best = tl.max(biased, 1, return_indices=True)
    if RULE.group_top == 2:
        members = tl.arange(0, biased.shape[1])[None, :]
        group_scores += tl.max(tl.where(members == best[:, None], float("-inf"), biased), 1)
    groups = tl.arange(0, biased.shape[0])
    tied = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
    ranks = tl.sum(((group_scores[None, :] > group_scores[:, None]) | tied).to(tl.int32), 1)
    return tl.where(ranks[:, None] < RULE.kept_groups, biased, float("-inf"))


@triton.jit(do_not_specialize=["rows"])
def route_kernel(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    correction_bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each token. Experts are held as [groups, members]."""
    MEMBERS: tl.constexpr = EXPERTS // RULE.groups
    WIDTH: tl.constexpr = RULE.top_k + RULE.shared
    token = tl.program_id(0).to(tl.int64)
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts = tl.arange(0, BLOCK_GROUPS)[:, None] * MEMBERS + members
    real = (experts < EXPERTS) & (members < MEMBERS)
    ks = tl.arange(0, BLOCK_ROUTES)
    live = token < tl.load(starts + rows)
    pdl_wait(USE_PDL)

    scores = _score(tl.load(logits + token * EXPERTS + experts, real, 0.0), real, RULE.scoring)
    biased = scores
    if correction_bias is not None:
        biased += tl.load(correction_bias + experts, real, 0.0)
    biased = tl.where(real, biased, float("-inf"))
    if RULE.kept_groups < RULE.groups:
        biased = _keep_best_groups(biased, RULE)
    chosen = EXPERTS + ks - RULE.top_k  # the shared experts come last
    topk_weights = tl.zeros([BLOCK_ROUTES], tl.float32)
    for k in range(RULE.top_k):
        if table is not None:
            expert = tl.load(table + tl.load(token_ids + token).to(tl.int64) * RULE.top_k + k)
        else:  # with NaN nothing equals the maximum, and the id must still be an expert's
            expert = tl.min(tl.where(real & (biased == tl.max(biased)), experts, EXPERTS - 1))
        picked = real & (experts == expert)
        biased = tl.where(picked, float("-inf"), biased)
        chosen = tl.where(ks == k, expert, chosen)
        topk_weights = tl.where(ks == k, tl.sum(tl.where(picked, scores, 0.0)), topk_weights)
    if RULE.normalizes:
        topk_weights /= tl.sum(topk_weights) + 1e-20
    tl.store(ids + token * WIDTH + ks, tl.where(live, chosen, NO_EXPERT), ks < WIDTH)
    tl.store(weights + token * WIDTH + ks, tl.where(ks < RULE.top_k, topk_weights * RULE.scale, 1.0), ks < WIDTH)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs_kernel(
    order: tl.tensor, starts: tl.tensor, ids: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """A pair is one route of one token. Program e lists those of expert e, and a last one finds their total."""
    expert = tl.program_id(0)
    pdl_wait(USE_PDL)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        chosen = tl.load(ids + numbers, numbers < pairs, NO_EXPERT)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    offset = tl.sum(earlier)
    tl.store(starts + expert, offset)
    for first in range(0, pairs, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        own = tl.load(ids + numbers, numbers < pairs, NO_EXPERT) == expert
        tl.store(order + offset + tl.cumsum(own.to(tl.int32), 0) - 1, numbers, own)
        offset += tl.sum(own.to(tl.int32))
