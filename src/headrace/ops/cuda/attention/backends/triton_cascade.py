"""Cascade attention in Triton, which takes every call."""

from headrace.ops.cuda.attention.call import AttentionCall
from headrace.ops.cuda.attention.cascade import cascade_attention_kernel
from headrace.ops.cuda.attention.tilings import padded


def supports(call: AttentionCall) -> bool:
    return True


def run(call: AttentionCall) -> None:
    heads, tiling = call.heads, call.tilings.cascade
    cascade_attention_kernel[(tiling.budget * heads.kv,)](
        call.queries, *call.keys_and_prefixes, heads, tiling, padded(heads.value_size), **tiling.options(call.gpu)
    )
