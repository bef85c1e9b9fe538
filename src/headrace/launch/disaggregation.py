"""PD disaggregation setup: opens this engine's `KVConnector`, with the fingerprint that its peer must match."""

import hashlib
import ipaddress
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from headrace.config.hf_config import read_config
from headrace.config.server_args import Flags
from headrace.contract.messages import EngineConfig
from headrace.distributed import StoreChannel
from headrace.engine import KVConnector, KVReceiver, KVSender, WeightVersion
from headrace.engine.disaggregation.base import WEIGHT_VERSION
from headrace.launch.args.kv_cache import prefill_networks
from headrace.launch.cluster.ranks import listen
from headrace.launch.worker import Worker
from headrace.scheduler import Scheduler
from headrace.version import __version__

SAMPLES = 16  # from each file of weights
SAMPLE_BYTES = 4096


@contextmanager
def open_kv_connector(
    engine_config: EngineConfig, worker: Worker, schedulers: Sequence[Scheduler], weight_version: WeightVersion
) -> Iterator[tuple[KVConnector | None, int]]:
    """Yields the connector, or None without disaggregation, and the bootstrap port."""
    kv_connector: KVConnector
    flags = engine_config.flags
    port, timeout = flags.disaggregation_bootstrap_port, flags.disaggregation_timeout
    if flags.disaggregation_mode == "null":
        yield None, port
        return
    fingerprint = _fingerprint(engine_config, worker)
    if flags.disaggregation_mode == "decode":
        connect = partial(StoreChannel, allowed=prefill_networks(flags))
        kv_connector = KVReceiver(schedulers, weight_version, fingerprint, timeout, connect)
    else:
        with listen(flags.host, port, "bootstrap server", "--disaggregation-bootstrap-port") as listener:
            local = not ipaddress.ip_address(listener.getsockname()[0]).is_unspecified
            channel = StoreChannel.serve(listener)
        kv_connector = KVSender(schedulers, weight_version, fingerprint, timeout, channel, local)
        port = channel.port
    with closing(kv_connector):
        yield kv_connector, port


def _fingerprint(engine_config: EngineConfig, worker: Worker) -> dict[str, str]:
    """With equal fingerprints, corresponding ranks have interchangeable KV pages. Paths are not part of it."""
    flags, ops, parallel = worker.flags, worker.ops, worker.mesh.parallel
    config = read_config(Path(engine_config.model_folder), flags.json_model_override_args)
    drafter, draft_folder = worker.runner.draft_model, flags.speculative_draft_model_path
    shapes = [(part.shape[1:], part.dtype) for each in worker.runner.kv_layers for part in each.cache[:2]]
    fields = {
        "version of Headrace": __version__,
        "model": (json.dumps(config, sort_keys=True), _sample_weights(flags, engine_config.model_folder)),
        "drafter": drafter and (type(drafter).__name__, draft_folder and _sample_weights(flags, draft_folder)),
        "layout": (parallel.pp_size, parallel.attn_tp_size),
        "page size": worker.runner.capacity.page_size,
        "format": (ops.name, ops.weight_dtype, flags.quantization, type(worker.runner.model), shapes),
    }
    digests = {name: hashlib.sha256(repr(value).encode()).hexdigest() for name, value in fields.items()}
    return digests | {WEIGHT_VERSION: flags.weight_version}


def _sample_weights(flags: Flags, folder: str) -> object:
    """A digest that tells two checkpoints of one shape apart, without reading either in full."""
    if flags.load_format == "dummy":
        return flags.random_seed or 0
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            for index in range(SAMPLES):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, path.stat().st_size * index // SAMPLES))
    return digest.hexdigest()
