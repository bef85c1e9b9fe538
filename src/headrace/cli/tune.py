"""`headrace tune`: benchmarks the MoE grouped GEMM's configs on this GPU, and saves the best."""

import logging
from collections import defaultdict
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.table import Table

from headrace.cli.meta_model import MetaModel
from headrace.errors import StartupError
from headrace.launch.args.resolve import resolve_flags
from headrace.models import LanguageModel

logger = logging.getLogger(__name__)


def tune(values: dict[str, Any]) -> None:
    meta_model = MetaModel(resolve_flags(values))
    with closing(meta_model.open_ops()) as ops:
        model = meta_model.declare(ops)
        if not model.moes:
            raise StartupError("Only experts are tuned, and this model has none.")
        if ops.name != "cuda":
            raise StartupError(
                f"Only the Triton kernels have configs to tune, and {ops.device} runs the {ops.name} ones."
            )
        _tune(model)


def _tune(model: LanguageModel) -> None:
    from headrace.ops.cuda.moe.tune import Layer, tune
    from headrace.ops.cuda.tiles import Tiles, save_tiles

    ops: Any = model.ops
    save_tiles(ops.gpu, {})  # a table that cannot be written should fail before the wait
    tiles: Tiles = defaultdict(dict)
    table = Table("GEMM", "Tokens", "Config", "Microseconds", "By default", box=None)
    layers = (
        Layer(
            each.routes,
            each.down.stacked,
            each.down.outputs,
            each.down.inputs,
            each.gate_up.scheme,
            each.down.scheme,
        )
        for each in model.moes
    )
    for layer in dict.fromkeys(layers):
        logger.info("Timing configs for %d of %d experts on the %s.", layer.routes, layer.experts, ops.gpu.name)
        for name, tokens, tile, *times in sorted(tune(ops, layer)):
            tiles[name][tokens] = tile
            table.add_row(name, str(tokens), " ".join(map(str, tile)), *(f"{each * 1e6:.1f}" for each in times))
    Console().print(table)
    logger.info("Saved to %s. Launches on this GPU model now use it.", save_tiles(ops.gpu, tiles))
