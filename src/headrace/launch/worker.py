"""The `Worker` of one rank: its ops, model shard, model runner, LoRA loader and weight updater."""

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
from headrace.launch.args.kv_cache import uses_host_kv_cache
from headrace.launch.args.speculative import download_draft_model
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
        engine_config: EngineConfig,
        rank_args: RankArgs,
        rendezvous: Rendezvous | None,
        world: Any,
        expander: PlaceholderExpander | None = None,
    ) -> None:
        flags, folder = download_draft_model(engine_config.flags), Path(engine_config.model_folder)
        config = read_config(folder, flags.json_model_override_args)
        node_share = NodeShare(rank_args.local_rank, rank_args.local_ranks, engine_config.engines_on_node)
        self.flags = flags
        self.ops = ops = choose_ops(flags, config, node_share)
        self.mesh = mesh = rendezvous.mesh(flags, ops, world) if rendezvous else ALONE
        samples = mesh.coords.pp_rank == mesh.coords.attn_tp_rank == 0
        self.processors = register_processors(engine_config) if samples else Processors(None)
        self.lora_loader = LoRALoader(engine_config, config) if flags.enable_lora else None
        self.mm_encoder = mm_spec = None
        # The encoder loads first, so that the KV cache is sized from the memory that it leaves.
        if engine_config.takes_media and not rank_args.rank:
            from headrace.models.multimodal import load_encoder

            self.mm_encoder = load_encoder(flags, folder, ops, expander)
            mm_spec = self.mm_encoder.spec
        if engine_config.takes_media and rendezvous:
            mm_spec = rendezvous.broadcast_object(mm_spec, MultiModalSpec)
        self.whole_media = bool(mm_spec and mm_spec.bidirectional)
        lora_capacity = self.lora_loader.required_capacity() if self.lora_loader else None
        kv_copier = KVCopier(ops) if uses_host_kv_cache(flags) else None
        self.runner = runner = build_runner(
            flags, folder, ops, self.processors, engine_config.pooling, mm_spec, lora_capacity, mesh, node_share
        )
        if kv_copier and runner.capacity.disable_chunking:
            raise StartupError("This model reuses no prefixes, so it has no KV cache to offload to the host.")
        if engine_config.pooling and flags.disaggregation_mode != "null":
            raise StartupError("This model does not decode, so --disaggregation-mode does not apply.")
        self.offload_runner = OffloadRunner(runner, kv_copier, flags, mesh, node_share) if kv_copier else None
        self.step_runner: Runner = self.offload_runner or runner  # the outermost runner, which executes steps
        self.updater = LocalWeightUpdater(
            flags,
            folder,
            runner.model,
            runner.draft_model,
            self.mm_encoder,
            lambda wanted: locate(wanted)[0],
            rank_args.rank,
        )
        self._rank = rank_args.rank
        mesh.all_reduce_min([0])  # a barrier, so that no rank reports ready before all are

    def worker_handlers(self) -> dict[type, Callable[[Any], Any]]:
        """The handlers of rank 0's RPCs, by request type."""
        handlers = WorkerWeightUpdater(self.updater, self._rank).handlers
        if self.lora_loader and self.runner.adapters:
            handlers |= self.lora_loader.worker_handlers(self.runner.adapters.room)
        worker_runner = WorkerRunner(
            self.step_runner, self.mesh.coords.pp_rank == 0, self.lora_loader.packed_lora if self.lora_loader else None
        )
        if self.offload_runner:
            handlers |= {SwapOps: self.offload_runner.move, TransferSpec: self.offload_runner.start_transfer}
        return handlers | worker_runner.handlers

    def close(self) -> None:
        self.updater.groups.close()
        if self.lora_loader:
            self.lora_loader.close()
        if self.offload_runner:
            self.offload_runner.close()
        self.ops.close()
