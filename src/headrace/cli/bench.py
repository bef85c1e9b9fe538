"""`headrace bench`: opens the targets, runs the workloads or a rate sweep, and reports against the roofline."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from headrace.bench.limit import Ceilings, measure_ceilings, roofline_seconds
from headrace.bench.lora import save_random_loras
from headrace.bench.measure import Result, measure
from headrace.bench.options import DEFAULT_RUNS, DEFAULT_SECONDS, BenchOptions
from headrace.bench.report import report, report_sweep
from headrace.bench.sweep import sweep
from headrace.bench.targets import EngineTarget, PacedEngineTarget, Schema, ServerTarget, Target
from headrace.bench.workloads import HIGHEST_ID, RECORDS_SCHEMA, WORKLOADS
from headrace.cli.meta_model import MetaModel
from headrace.config.options import option
from headrace.errors import StartupError
from headrace.launch.args.resolve import META_MODEL_FLAGS, resolve_flags
from headrace.launch.engine import Engine
from headrace.launch.logs import start_logging
from headrace.launch.lora_loader import DEFAULT_RANK

# With --url the server has its own flags. These still say how to reach it, and what to compute its limit for.
CLIENT_FLAGS = META_MODEL_FLAGS | {"api_key"}
NO_PLOT = '%s will not be written, since --plot needs matplotlib. In Headrace\'s folder, run: pip install ".[bench]"'

logger = logging.getLogger(__name__)


def bench(options: BenchOptions, values: dict[str, Any]) -> None:
    start_logging("info")
    if options.url and (unused := values.keys() - CLIENT_FLAGS):
        raise StartupError(f"{option(min(unused))} has no effect with --url. Give it to the server.")
    if options.adapters and (options.url or "lora_paths" in values):
        raise StartupError(
            "--adapters creates random LoRAs for an engine in this process: drop --url and --lora-paths."
        )
    plot_path = options.plot
    if plot_path and not find_spec("matplotlib"):
        logger.warning(NO_PLOT, plot_path)
        plot_path = None
    if options.adapters:
        values = values | {"enable_lora": True}
    meta_model = MetaModel(resolve_flags(values)) if "model_path" in values or not options.url else None
    vocab_size = meta_model.config.get("vocab_size", HIGHEST_ID) if meta_model else HIGHEST_ID
    servers = [ServerTarget(url, values.get("api_key"), schema) for url in options.url for schema in _schemas(options)]
    targets = _open_targets(options, servers, meta_model, values)
    setting = {"model": values.get("model_path")}

    if options.sweep is not None:
        seconds = options.seconds or DEFAULT_SECONDS
        curves = []
        with targets as (opened, device), _frozen_heap():
            for name in options.workload or ["C3" if device.type == "cpu" else "G1"]:
                curves += sweep(name, opened, options.sweep, seconds, vocab_size)
        report_sweep(setting | {"seconds": seconds}, curves, options.json, plot_path)
        return

    # The ceilings are this host's. They come first, since a GPU can read slower after heavy work.
    ceilings = None
    if meta_model and meta_model.is_native and meta_model.on_one_device and all(server.process for server in servers):
        ceilings = _measure_ceilings(meta_model)
    setting["runs"] = runs = options.runs or DEFAULT_RUNS
    with targets as (opened, device), _frozen_heap():
        results = _measure(options.workload, opened, runs, vocab_size, device)
    if meta_model and ceilings:
        setting |= _add_limits(results, meta_model, ceilings)
    report(setting, results, options.json)


def _schemas(options: BenchOptions) -> list[Schema]:
    return [None, RECORDS_SCHEMA] if options.with_schema else [None]


@contextmanager
def _open_targets(
    options: BenchOptions, servers: Sequence[Target], meta_model: MetaModel | None, values: dict[str, Any]
) -> Iterator[tuple[Sequence[Target], torch.device]]:
    """The servers, or else an engine in this process, and the device that this process uses for them."""
    if servers:
        yield servers, torch.device("cpu")
        return
    assert meta_model is not None
    engine, adapters = _start_engine(meta_model, values | {"incremental_streaming_output": True}, options.adapters)
    with engine:
        if options.sweep is None:
            targets = [EngineTarget(engine.generate, schema, adapters) for schema in _schemas(options)]
        else:
            targets = [PacedEngineTarget(engine.async_generate, schema, adapters) for schema in _schemas(options)]
        yield targets, torch.device(engine.get_server_info()["device"])


def _start_engine(meta_model: MetaModel, values: dict[str, Any], adapters: int | None) -> tuple[Engine, list[str]]:
    """Returns the engine, and the names of the random LoRA adapters that it has loaded."""
    if not adapters:
        return Engine(**values), []
    rank = resolve_flags(values).max_lora_rank or DEFAULT_RANK
    with TemporaryDirectory() as folder:
        with closing(meta_model.open_ops()) as ops:
            paths = save_random_loras(Path(folder), meta_model.declare(ops), adapters, rank)
        return Engine(**values, lora_paths=paths), list(paths)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """As under `headrace serve`. A full collection of what torch's import leaves stops all threads for 0.1 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _measure(
    names: list[str], targets: Sequence[Target], runs: int, vocab_size: int, device: torch.device
) -> list[Result]:
    results = []
    for name in names or [f"{'C' if device.type == 'cpu' else 'G'}{number}" for number in range(1, 5)]:
        logger.info("%s: %s", name, WORKLOADS[name].about)
        results += measure(name, targets, runs, vocab_size)
    for result in results if device.type == "cuda" else ():
        result.peak_device_bytes = torch.cuda.max_memory_reserved(device)
    return results


def _measure_ceilings(meta_model: MetaModel) -> Ceilings:
    """Uses its own `Ops`, so that closing them frees the test matrices."""
    with closing(meta_model.open_ops()) as ops:
        return measure_ceilings(ops, meta_model.declare(ops).layer_matrices)


def _add_limits(results: list[Result], meta_model: MetaModel, ceilings: Ceilings) -> dict[str, Any]:
    with closing(meta_model.open_ops()) as ops:
        model = meta_model.declare(ops)
    for result in results:
        result.limit_tokens_per_second = result.tokens / roofline_seconds(
            WORKLOADS[result.workload], model, ops, ceilings
        )
        result.share_of_limit = result.tokens_per_second / result.limit_tokens_per_second
    return {
        "hardware": ceilings.hardware,
        "read_gb_per_second": round(ceilings.bytes_per_second / 1e9, 1),
        "gflop_per_second": round(ceilings.flops_per_second / 1e9),
        "quantized_gflop_per_second": round(ceilings.quantized_flops_per_second / 1e9) or None,
    }
