"""Paged attention for the Transformers backend, registered with transformers' `AttentionInterface`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.contract.kv_cache_spec import AttentionSpec, FullAttentionSpec, SlidingWindowSpec
from headrace.layers import KVCacheLayer
from headrace.ops import Batch, Ops, Qkv, ScoreMod


class HFAttentionCall(NamedTuple):
    """Queries, keys and values are [1, heads, T, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    options: dict[str, Any]


class PagedAttention(KVCacheLayer):
    """The model applies RoPE itself."""

    spec: AttentionSpec

    def __init__(self, ops: Ops, call: HFAttentionCall, window: int | None) -> None:
        # The KV cache has one even head size for keys and values. Zero padding changes no score.
        size = max(call.keys.shape[3], call.values.shape[3])
        heads, size = call.keys.shape[1], size + size % 2
        super().__init__(ops, SlidingWindowSpec(heads, size, window) if window else FullAttentionSpec(heads, size))
        self._query_heads = call.queries.shape[1]

    @property
    def pair_macs(self) -> int:
        return 2 * self._query_heads * self.spec.head_size

    def __call__(self, call: HFAttentionCall, batch: Batch) -> Tensor:
        """[1, T, query heads, value size]"""
        ops, size, options = self.ops, self.spec.head_size, call.options
        parts = [part[0].transpose(0, 1) for part in (call.queries, call.keys, call.values)]
        # A copy: the kernels may overwrite it, and are compiled for its strides.
        fused = torch.cat([pad(part, (0, size - part.shape[2])) for part in parts], dim=1)
        qkv = Qkv.split(fused.to(ops.activation_dtype).flatten(1).contiguous(), self.cache.layout)
        queries = ops.rotate_and_store(qkv, self.rope_cache, None, self.cache, batch)
        scale = options.get("scaling") or call.queries.shape[3] ** -0.5
        sinks = None if options.get("s_aux") is None else options["s_aux"].float()
        score_mod = ScoreMod(cap=float(options.get("softcap") or 0))
        attn_output = ops.attend(queries, scale, self.cache, batch, sinks=sinks, score_mod=score_mod)
        heads: Tensor = attn_output.unflatten(1, (-1, size))
        return heads[None, ..., : call.values.shape[3]].to(call.queries.dtype).contiguous()


def divert_attention(transformers: Any, model: Any, name: str, handler: Callable[[HFAttentionCall], Tensor]) -> None:
    """transformers' registry is global, so the handler is stored on the modules, and several engines can coexist."""
    transformers.AttentionInterface.register(name, _attend)
    model.set_attn_implementation(name)
    for module in model.modules():
        module.headrace_attention = handler


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    return module.headrace_attention(HFAttentionCall(query, key, value, attention_mask, options)), None
