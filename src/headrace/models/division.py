"""Leaves a declared model only what one rank holds, or says which layouts would divide it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from headrace.contract.errors import StartupError
from headrace.layers.division import Divisible, Division, Split
from headrace.models.model import Model
from headrace.parallel import Mesh
from headrace.parallel.group import share

MOST_RANKS = 512  # that are suggested
LAYER_NUMBER = re.compile(r"model\..*?\.(\d+)\.")

Divided = TypeVar("Divided", bound=Model)


def divide_model(model: Divided, mesh: Mesh) -> Divided:
    if mesh.expert_parts > 1 and not model.layer_mixtures:
        raise StartupError(f"--ep {mesh.expert_parts} has no effect, since this model has no experts.")
    _check({division for block in model.blocks for division in block.divisions}, mesh)
    divide_blocks(model.blocks, mesh)
    return _keep_stage(model, mesh) if mesh.layout.stages > 1 else model


def divide_blocks(blocks: Iterable[Divisible], mesh: Mesh) -> None:
    """Those that do not come out even stay whole."""
    split = _split(mesh)
    for block in blocks if mesh.shards or mesh.lanes else ():
        if all(division.fits(split) for division in block.divisions):
            block.divide(mesh)


def _keep_stage(model: Divided, mesh: Mesh) -> Divided:
    """The first stage also has all that is no layer, since the pipeline ends where it began."""
    count, stage, stages = len(model.decoder.layers), mesh.place.stage, mesh.layout.stages
    if stages > count:
        raise StartupError(f"The model has {count} layers, so --pp-size may be from 1 to {count}, not {stages}.")
    if model.media and model.media.vector_width:
        raise StartupError("This model's images pass through no layer of a pipeline, so --pp-size must be 1.")
    own = share(count, stage, stages)
    for weight in model.weights:
        match = LAYER_NUMBER.match(next(iter(weight.shapes)))
        if (int(match[1]) not in own) if match else stage > 0:
            weight.keep_rows([])
    return replace(model, decoder=replace(model.decoder, stage=own))


def _split(mesh: Mesh) -> Split:
    return Split.of(mesh.layout.lanes * mesh.layout.shards, mesh.layout.lanes, mesh.expert_parts, mesh.whole_mlps)


def _check(divisions: set[Division], mesh: Mesh) -> None:
    split, (_, lanes, shards), parts = _split(mesh), mesh.layout, mesh.expert_parts
    if not (uneven := min((each for each in divisions if not each.fits(split)), key=_rank_of, default=None)):
        return

    def works(tp: int, parts: int) -> bool:
        split = Split.of(tp, lanes, parts, mesh.whole_mlps)
        return tp % lanes == tp % parts == 0 and all(each.fits(split) for each in divisions)

    ways = {"--tp": [tp for tp in range(1, MOST_RANKS + 1) if works(tp, parts)]}
    if any(each.among == "expert_parts" for each in divisions):
        ways["--ep"] = [each for each in range(1, lanes * shards + 1) if works(lanes * shards, each)]
    advice = ", or ".join(f"{flag} {_either(sizes)}" for flag, sizes in ways.items() if sizes) or "a smaller --ep"
    raise StartupError(
        f"The model's {uneven.number} {uneven.what} cannot be divided among {uneven.ranks(split)} ranks. Try {advice}."
    )


def _rank_of(division: Division) -> tuple[bool, int]:
    """Heads are what users know."""
    return division.what != "attention heads", division.number


def _either(sizes: Sequence[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last
