"""Shards a declared model for tensor, expert and pipeline parallelism, or says which parallel sizes would work."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from headrace.distributed import Mesh
from headrace.distributed.collectives import share
from headrace.errors import StartupError
from headrace.layers import KVSharingAttention
from headrace.layers.sharding import Shardable, ShardConstraint, Split
from headrace.models.model import Model

MAX_SUGGESTED_TP = 512  # the largest --tp that an error suggests
LAYER_NUMBER = re.compile(r"model\..*?\.(\d+)\.")

Sharded = TypeVar("Sharded", bound=Model)


def shard_model(model: Sharded, mesh: Mesh) -> Sharded:
    if mesh.ep_size > 1 and not model.layer_moes:
        raise StartupError(f"--ep {mesh.ep_size} has no effect, since this model has no experts.")
    _check({constraint for block in model.blocks for constraint in block.shard_constraints}, mesh)
    shard_blocks(model.blocks, mesh)
    return _keep_stage(model, mesh) if mesh.parallel.pp_size > 1 else model


def shard_blocks(blocks: Iterable[Shardable], mesh: Mesh) -> None:
    """Blocks that do not divide evenly stay replicated."""
    split = _split(mesh)
    for block in blocks if mesh.attn_tp_group or mesh.attn_dp_group else ():
        if all(constraint.fits(split) for constraint in block.shard_constraints):
            block.shard(mesh)


def _keep_stage(model: Sharded, mesh: Mesh) -> Sharded:
    """Keeps this stage's layers. Stage 0 also has all other weights, since the pipeline ends where it began."""
    count, pp_rank, pp_size = len(model.decoder.layers), mesh.coords.pp_rank, mesh.parallel.pp_size
    if pp_size > count:
        raise StartupError(f"The model has {count} layers, so --pp-size may be from 1 to {count}, not {pp_size}.")
    if model.media and model.media.vector_width:
        raise StartupError("This model's images pass through no layer of a pipeline, so --pp-size must be 1.")
    _check_kv_sharing(model, pp_size)
    own = share(count, pp_rank, pp_size)
    for weight in model.weights:
        match = LAYER_NUMBER.match(next(iter(weight.shapes)))
        if (int(match[1]) not in own) if match else pp_rank > 0:
            weight.keep_rows([])
    return replace(model, decoder=replace(model.decoder, pp_layers=own))


def _check_kv_sharing(model: Model, pp_size: int) -> None:
    """Layers that share a KV cache must be in one stage. Every rank checks all of them, and so fails alike."""
    layers = model.decoder.layers
    indices = {attention: index for index, layer in enumerate(layers) for attention in layer.attentions}
    pairs = [(indices[each.target], index) for each, index in indices.items() if isinstance(each, KVSharingAttention)]

    def separated(pp_size: int) -> list[tuple[int, int]]:
        firsts = [share(len(layers), pp_rank, pp_size).start for pp_rank in range(pp_size)]
        return [(target, reader) for target, reader in pairs if any(target < first <= reader for first in firsts)]

    if apart := separated(pp_size):
        target, reader = apart[0]
        sizes = [size for size in range(1, len(layers) + 1) if not separated(size)]
        raise StartupError(
            f"Layer {reader} reads the KV cache of layer {target}, but --pp-size {pp_size} puts them in different "
            f"stages. Try --pp-size {_either(sizes)}."
        )


def _split(mesh: Mesh) -> Split:
    _, attn_dp_size, attn_tp_size = mesh.parallel
    return Split.of(attn_dp_size * attn_tp_size, attn_dp_size, mesh.ep_size, mesh.whole_mlps)


def _check(shard_constraints: set[ShardConstraint], mesh: Mesh) -> None:
    split, (_, attn_dp_size, attn_tp_size), ep_size = _split(mesh), mesh.parallel, mesh.ep_size
    if not (
        uneven := min((each for each in shard_constraints if not each.fits(split)), key=_report_order, default=None)
    ):
        return

    def works(tp: int, ep_size: int) -> bool:
        split = Split.of(tp, attn_dp_size, ep_size, mesh.whole_mlps)
        return tp % attn_dp_size == tp % ep_size == 0 and all(each.fits(split) for each in shard_constraints)

    suggestions = {"--tp": [tp for tp in range(1, MAX_SUGGESTED_TP + 1) if works(tp, ep_size)]}
    if any(each.among == "ep_size" for each in shard_constraints):
        suggestions["--ep"] = [
            each for each in range(1, attn_dp_size * attn_tp_size + 1) if works(attn_dp_size * attn_tp_size, each)
        ]
    advice = (
        ", or ".join(f"{flag} {_either(sizes)}" for flag, sizes in suggestions.items() if sizes) or "a smaller --ep"
    )
    raise StartupError(
        f"The model's {uneven.number} {uneven.what} cannot be divided among {uneven.ranks(split)} ranks. Try {advice}."
    )


def _report_order(constraint: ShardConstraint) -> tuple[bool, int]:
    """Reports attention heads first, since users know that constraint best."""
    return constraint.what != "attention heads", constraint.number


def _either(sizes: Sequence[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last
