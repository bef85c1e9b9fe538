"""What every rank builds: its kernels, its part of the model with a runner, its adapters and its trainee."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.contract.checkpoint import read_config
from headrace.contract.errors import StartupError
from headrace.contract.layout import Seat
from headrace.contract.media import MediaSpec, Speller
from headrace.contract.messages import Start
from headrace.contract.pages import Moves, Shipment
from headrace.contract.step import Runner
from headrace.launch.adapters import AdapterLibrary
from headrace.launch.download import locate
from headrace.launch.pages import has_host_pages
from headrace.launch.processors import register_processors
from headrace.launch.speculation import fetch_drafter
from headrace.parallel import ALONE, Meeting
from headrace.rollouts import DeviceTrainee, FollowingTrainee
from headrace.runner import Conveyor, Follower, TieredRunner, build_runner, choose_ops
from headrace.runner.memory import Share
from headrace.sampling import Processors


class DeviceSide:
    def __init__(
        self, start: Start, seat: Seat, meeting: Meeting | None, world: Any, speller: Speller | None = None
    ) -> None:
        flags, folder = fetch_drafter(start.flags), Path(start.model_folder)
        config = read_config(folder, flags.json_model_override_args)
        share = Share(seat.local_rank, seat.local_ranks, start.neighbours)
        self.flags = flags
        self.ops = ops = choose_ops(flags, config, share)
        self.mesh = mesh = meeting.mesh(flags, ops, world) if meeting else ALONE
        draws = mesh.place.stage == mesh.place.shard == 0
        self.processors = register_processors(start) if draws else Processors(None)
        self.library = AdapterLibrary(start, config) if flags.enable_lora else None
        self.tower = media = None
        if start.takes_media and not seat.rank:  # first, so that the cache gets only the memory that the towers leave
            from headrace.media import load_tower

            self.tower = load_tower(flags, folder, ops, speller)
            media = self.tower.spec
        if start.takes_media and meeting:
            media = meeting.announce(media, MediaSpec)
        self.whole_media = bool(media and media.both_ways)
        room = self.library.wanted_room() if self.library else None
        conveyor = Conveyor(ops) if has_host_pages(flags) else None
        self.runner = runner = build_runner(
            flags, folder, ops, self.processors, start.pooling, media, room, mesh, share
        )
        if conveyor and runner.capacity.whole_prompts:
            raise StartupError("This model reuses no prefixes, so it has no pages to keep on the host.")
        if start.pooling and flags.disaggregation_mode != "null":
            raise StartupError("This model generates nothing, so --disaggregation-mode has nothing to divide.")
        self.tiered = TieredRunner(runner, conveyor, flags, mesh, share) if conveyor else None
        self.stepper: Runner = self.tiered or runner  # what steps are given to
        self.trainee = DeviceTrainee(
            flags, folder, runner.model, runner.draft_model, self.tower, lambda wanted: locate(wanted)[0], seat.rank
        )
        self._rank = seat.rank
        mesh.least([0])  # so that none reports ready before all are

    def follower_handlers(self) -> dict[type, Callable[[Any], Any]]:
        """For the orders that rank 0 sends."""
        handlers = FollowingTrainee(self.trainee, self._rank).handlers
        if self.library and self.runner.adapters:
            handlers |= self.library.follow(self.runner.adapters.room)
        follower = Follower(self.stepper, self.mesh.place.stage == 0, self.library.factors if self.library else None)
        if self.tiered:
            handlers |= {Moves: self.tiered.move, Shipment: self.tiered.ship}
        return handlers | follower.handlers

    def close(self) -> None:
        self.trainee.groups.close()
        if self.library:
            self.library.close()
        if self.tiered:
            self.tiered.close()
        self.ops.close()
