"""`headrace tune`: times the configs of a model's GEMMs on this GPU, and saves the best."""

import logging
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
    flags = resolve_flags(values)
    if flags.tp_size > 1:
        logger.warning("Whole matrices are tuned, so the shards of --tp %d keep their default configs.", flags.tp_size)
    meta_model = MetaModel(flags)
    with closing(meta_model.open_ops()) as ops:
        if ops.name != "cuda":
            raise StartupError(f"Only the GPU's Triton and CUDA kernels have configs to tune, not the {ops.name} ones.")
        _tune(meta_model.declare(ops))


def _tune(model: LanguageModel) -> None:
    from headrace.ops.cuda.tune import DenseLayer, MoELayer, tune
    from headrace.ops.cuda.tuning_table import save_table

    ops: Any = model.ops
    path = save_table(ops.gpu, {})  # a table that cannot be written should fail before the wait
    layers: list[DenseLayer | MoELayer] = [
        DenseLayer(each.outputs, each.inputs, each.scheme) for each in model.layer_matrices if not each.is_stack
    ]
    for moe in model.moes:
        down = moe.down
        layers.append(MoELayer(moe.routes, down.stacked, down.outputs, down.inputs, moe.gate_up.scheme, down.scheme))

    report = Table("Kernel", "GEMM", "Tokens", "Config", "Microseconds", "By default", box=None)
    distinct = list(dict.fromkeys(layers))
    for number, layer in enumerate(distinct, 1):
        logger.info("Timing layer %d of %d on the %s.", number, len(distinct), ops.gpu.name)
        timings = sorted(tune(ops, layer))
        save_table(ops.gpu, {each.key: each.config for each in timings})
        for key, config, *times in timings:
            report.add_row(*map(str, key), " ".join(map(str, config)), *(f"{each * 1e6:.1f}" for each in times))
    Console().print(report)
    logger.info("Saved to %s. Launches on this GPU model now use it.", path)
