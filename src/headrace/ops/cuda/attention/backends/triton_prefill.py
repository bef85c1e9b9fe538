"""Prefill attention in Triton, which takes every call."""

from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.paged import prefill_attention_kernel
from headrace.ops.cuda.attention.tilings import padded


def supports(call: AttentionCall) -> bool:
    return True


def run(call: AttentionCall) -> None:
    batch, heads, (cascade, _, tiling) = call.batch, call.heads, call.tilings
    rows, queries = len(batch.order), len(call.output) * heads.group
    tiles = queries // tiling.queries + min(rows, queries // (call.short_queries + 1))  # a row's last may be partial
    prefill_attention_kernel[(tiles * heads.kv,)](
        call.output, call.sinks, call.queries, *call.keys_and_prefixes, batch.positions, batch.ahead, batch.starts,
        rows, call.expanded, heads, tiling, cascade, call.short_queries, padded(heads.value_size),
        **tiling.options(call.gpu),
    )  # fmt: skip
