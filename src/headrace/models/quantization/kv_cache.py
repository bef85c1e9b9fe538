"""The scales that quantisers store for an FP8 KV cache, under any of the names that vLLM and SGLang read."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.errors import StartupError
from headrace.layers.attention.kv_cache_scales import KVCacheScales
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.quantization.reading import Settings

SCALE = re.compile(r"(.+)\.(?:(k|v|kv)_scale|([kv])_cache\.scale|([kv])_proj\.output_scale|fa_([kv])\.scale)")
# Queries and probabilities are not quantised, and an FP8 cache has no zero point.
UNREAD = re.compile(
    r".+\.(q_scale|q\.scale|q_proj\.output_scale|fa_q\.scale|prob_(output_)?scale|[qkv]_zero_point|fa_[qkv]\.offset)"
)


class StoredScales(NamedTuple):
    """Each is [1] or [KV heads]."""

    target: KVCacheScales
    keys: Tensor | None
    values: Tensor | None


def is_for_cache(name: str) -> bool:
    return bool(SCALE.fullmatch(name) or UNREAD.fullmatch(name))


def has_8_bit_scales(settings: Settings) -> bool:
    """Whether the KV scales are for 8 bits. Those for an NVFP4 cache, say, would make an FP8 cache saturate."""
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return bool(scheme.get("num_bits", 8) == 8)
    return "FP4" not in str(scheme)


def read_cache_scales(checkpoint: Checkpoint, targets: Iterable[KVCacheScales], whole: bool) -> list[StoredScales]:
    """In a `whole` checkpoint a missing scale is 1, except that values take the keys', as in vLLM."""
    by_module = {target.module: target for target in targets}
    owners: dict[str, tuple[KVCacheScales, str]] = {}
    for match in filter(None, map(SCALE.fullmatch, checkpoint.tensors)):
        module, kind = filter(None, match.groups())
        # It belongs to the attention itself, or to one of its parts, such as `k_proj` or `attn`.
        if target := by_module.get(module) or by_module.get(module.rpartition(".")[0]):
            owners[match.string] = (target, kind)

    found: dict[KVCacheScales, dict[str, Tensor]] = {target: {} for target in by_module.values()}
    for name, tensor in checkpoint.read_whole(owners, torch.device("cpu")):
        target, kind = owners[name]
        scales = _checked(checkpoint.tensors[name].name, tensor, target.heads)
        for part in ("k", "v") if kind == "kv" else (kind,):
            if not torch.equal(found[target].setdefault(part, scales), scales):
                raise StartupError(f"{checkpoint.tensors[name].name} contradicts another {part}_scale of its layer.")
    if whole:
        for parts in found.values():
            parts.setdefault("v", parts.setdefault("k", torch.ones(1)))
    return [StoredScales(target, parts.get("k"), parts.get("v")) for target, parts in found.items() if parts]


def _checked(name: str, tensor: Tensor, heads: int) -> Tensor:
    if tensor.numel() not in (1, heads):
        raise StartupError(
            f"{name} has the shape {list(tensor.shape)}, but an FP8 cache takes one scale, or one for each of "
            f"{heads} KV heads. Leave out --kv-cache-dtype."
        )
    scales = tensor.float().flatten()
    if not scales.isfinite().all():
        raise StartupError(f"{name} is not finite, so it cannot scale an FP8 cache. Leave out --kv-cache-dtype.")
    return torch.where(scales > 0, scales, 1.0)  # as SGLang treats an uncalibrated scale
