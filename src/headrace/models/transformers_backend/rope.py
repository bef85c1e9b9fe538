"""Per-request dynamic RoPE and LongRoPE for the Transformers backend. transformers scales for a batch's longest row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.config.model_info import info_for
from headrace.contract.step import LengthScaling
from headrace.models.transformers_backend.builder import HFModelBuilder


def length_scaling(builder: HFModelBuilder, config: Any) -> LengthScaling | None:
    found = set()
    for rope in rope_settings(config):
        if rope["rope_type"] == "dynamic":
            found.add(LengthScaling(config.max_position_embeddings, grows=True))
        elif rope["rope_type"] == "longrope":
            original = rope["original_max_position_embeddings"]
            recomputes = info_for(config.model_type).longrope_recomputes
            found.add(LengthScaling(original, grows=False, recomputes=recomputes))
    if len(found) > 1:
        raise builder.refusal("its layers scale RoPE for the length of a sequence in different ways")
    return next(iter(found), None)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters: one entry for all layers, or one for each layer type."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]


def divert_rope(builder: HFModelBuilder, model: Any, scaling: LengthScaling, lengths: Callable[[], Tensor]) -> None:
    """Patches the model's RoPE modules. `lengths` gives each token's sequence length in the current pass."""
    modules = [each for each in model.get_decoder().modules() if hasattr(each, "rope_type")]
    if not modules:
        raise builder.refusal("its RoPE depends on the length of a sequence, but is not transformers' usual module")
    for module in modules:
        module.forward = partial(_by_length, module.forward, scaling, lengths)


def _by_length(
    forward: Callable[..., Any], scaling: LengthScaling, lengths: Callable[[], Tensor], x: Tensor, position_ids: Tensor,
    *others: Any, **options: Any,
) -> Any:  # fmt: skip
    """Calls the module once for each scaling. It gives cosines and sines, or complex numbers, as [1, T, size]."""
    scaled_for = lengths().clamp(min=scaling.original, max=None if scaling.grows else scaling.original + 1)
    distinct, counts = scaled_for.unique(return_counts=True)
    order = scaled_for.argsort()
    parts = []
    for length, positions in zip(distinct.tolist(), position_ids[:, order].split(counts.tolist(), 1), strict=True):
        # The module keeps its longest scaling until it sees a short sequence, and scales for its last position.
        first = positions.new_zeros(1, 1)
        forward(x, first, *others, **options)
        parts.append(forward(x, torch.cat([positions, first + length - 1], dim=1), *others, **options))

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat([each[:, :-1] for each in tensors], dim=1)[:, order.argsort()]

    if isinstance(parts[0], Tensor):
        return joined(parts)
    return tuple(joined(list(each)) for each in zip(*parts, strict=True))
