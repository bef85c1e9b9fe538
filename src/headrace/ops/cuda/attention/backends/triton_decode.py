"""Decode attention in Triton, which takes every call."""

from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.paged import decode_attention_kernel
from headrace.ops.cuda.attention.tilings import padded


def supports(call: AttentionCall) -> bool:
    return True


def run(call: AttentionCall) -> None:
    batch, heads, (cascade, tiling, _) = call.batch, call.heads, call.tilings
    rows = len(batch.order)
    decode_attention_kernel[(max(rows, min(tiling.budget, rows * tiling.most_splits)) * heads.kv,)](
        call.output, call.sinks, call.queries, *call.keys_and_prefixes, batch.positions, batch.ahead, batch.starts,
        batch.order, batch.live_rows, call.new_partials(tiling.budget * tiling.queries), call.counters.arrivals,
        heads, tiling, cascade, padded(heads.value_size), **tiling.options(call.gpu),
    )  # fmt: skip
