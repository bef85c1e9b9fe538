"""MoE top-k routing, and the sort of token-expert pairs by expert."""

import triton
import triton.language as tl

from headrace.ops import moe_types
from headrace.ops.cuda.pdl import pdl_wait

NO_EXPERT = tl.constexpr(moe_types.NO_EXPERT)
SOFTMAX, SIGMOID = (tl.constexpr(int(each)) for each in (moe_types.Scoring.SOFTMAX, moe_types.Scoring.SIGMOID))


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
