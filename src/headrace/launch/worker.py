"""What every rank builds: its kernels, its part of the model with a runner, its adapters and its trainee."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.config.hf_config import read_config
from headrace.config.parallel import RankArgs
from headrace.contract.kv_transfer import SwapOps, TransferSpec
from headrace.contract.messages import EngineConfig
from headrace.contract.multimodal import MultiModalSpec, PlaceholderExpander
from headrace.contract.step import Runner
from headrace.distributed import ALONE, Rendezvous
from headrace.errors import StartupError
from headrace.launch.args.kv_cache import has_host_pages
from headrace.launch.args.speculative import fetch_drafter
from headrace.launch.download import locate
from headrace.launch.logits_processors import register_processors
from headrace.launch.lora_loader import LoRALoader
from headrace.runner import KVCopier, OffloadRunner, WorkerRunner, build_runner, choose_ops
from headrace.runner.memory import NodeShare
from headrace.sampling import Processors
from headrace.weight_sync import LocalWeightUpdater, WorkerWeightUpdater


class Worker:
    def __init__(
        self,
        start: EngineConfig,
        seat: RankArgs,
        meeting: Rendezvous | None,
        world: Any,
        expander: PlaceholderExpander | None = None,
    ) -> None:
        flags, folder = fetch_drafter(start.flags), Path(start.model_folder)
        config = read_config(folder, flags.json_model_override_args)
        share = NodeShare(seat.local_rank, seat.local_ranks, start.neighbours)
        self.flags = flags
        self.ops = ops = choose_ops(flags, config, share)
        self.mesh = mesh = meeting.mesh(flags, ops, world) if meeting else ALONE
        draws = mesh.place.stage == mesh.place.shard == 0
        self.processors = register_processors(start) if draws else Processors(None)
        self.library = LoRALoader(start, config) if flags.enable_lora else None
        self.mm_encoder = media = None
        if start.takes_media and not seat.rank:  # first, so that the cache gets only the memory that the towers leave
            from headrace.multimodal import load_encoder

            self.mm_encoder = load_encoder(flags, folder, ops, expander)
            media = self.mm_encoder.spec
        if start.takes_media and meeting:
            media = meeting.announce(media, MultiModalSpec)
        self.whole_media = bool(media and media.bidirectional)
        room = self.library.wanted_room() if self.library else None
        conveyor = KVCopier(ops) if has_host_pages(flags) else None
        self.runner = runner = build_runner(
            flags, folder, ops, self.processors, start.pooling, media, room, mesh, share
        )
        if conveyor and runner.capacity.disable_chunking:
            raise StartupError("This model reuses no prefixes, so it has no pages to keep on the host.")
        if start.pooling and flags.disaggregation_mode != "null":
            raise StartupError("This model generates nothing, so --disaggregation-mode has nothing to divide.")
        self.tiered = OffloadRunner(runner, conveyor, flags, mesh, share) if conveyor else None
        self.stepper: Runner = self.tiered or runner  # what steps are given to
        self.updater = LocalWeightUpdater(
            flags,
            folder,
            runner.model,
            runner.draft_model,
            self.mm_encoder,
            lambda wanted: locate(wanted)[0],
            seat.rank,
        )
        self._rank = seat.rank
        mesh.least([0])  # so that none reports ready before all are

    def worker_handlers(self) -> dict[type, Callable[[Any], Any]]:
        """For the orders that rank 0 sends."""
        handlers = WorkerWeightUpdater(self.updater, self._rank).handlers
        if self.library and self.runner.adapters:
            handlers |= self.library.follow(self.runner.adapters.room)
        follower = WorkerRunner(
            self.stepper, self.mesh.place.stage == 0, self.library.factors if self.library else None
        )
        if self.tiered:
            handlers |= {SwapOps: self.tiered.move, TransferSpec: self.tiered.ship}
        return handlers | follower.handlers

    def close(self) -> None:
        self.updater.groups.close()
        if self.library:
            self.library.close()
        if self.tiered:
            self.tiered.close()
        self.ops.close()
