"""The requests of an RL trainer: weight updates, pausing, and releasing memory. Routes and `Engine` share them."""

from abc import abstractmethod
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from headrace.contract import control
from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.protocol.fields import Count, Fields, Many

GROUP = "weight_update_group"
ONLY_THE_TARGET = MappingProxyType({"selector": ("all", "target")})  # and not a drafter

Name = Annotated[str, Field(min_length=1)]


class AdminRequest(Fields):
    @abstractmethod
    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        """Runs the request and returns the response's fields, or raises `RequestError`."""


class PauseGeneration(AdminRequest):
    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.Pause(retract=self.mode == "retract"))
        if self.mode == "abort":  # second, so that none can slip in between
            frontend.abort("", abort_all=True)
            await frontend.load()
        return {"message": "Generation is paused.", "status": "ok"}


class ContinueGeneration(AdminRequest):
    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.Continue())
        return {"message": "Generation continues.", "status": "ok"}


class Update(AdminRequest):
    accepts_only = ONLY_THE_TARGET

    weight_version: str | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True

    async def update(self, frontend: AsyncEngine, source: control.Source) -> dict[str, Any]:
        frontend.abort("", self.abort_all_requests)
        flushes = self.flush_cache or frontend.flags.kv_cache_dtype == "fp8_e4m3"  # new scales would misread old pages
        paused = await frontend.control(control.UpdateWeights(source, flushes, self.weight_version))
        return {"message": "The weights are updated.", "num_paused_requests": paused}


class UpdateFromDisk(Update):
    unsupported = frozenset({"manifest"})

    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        reply = await self.update(frontend, control.Folder(self.model_path, self.load_format))
        frontend.model_path = self.model_path
        return reply


class UpdateFromTensors(Update):
    named_tensors: Many[tuple[str, Any]]
    load_format: None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _demand_distinct([name for name, _ in self.named_tensors])
        return self

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        return await self.update(frontend, control.Tensors(dict(self.named_tensors)))


class UpdateFromGroup(Update):
    names: Many[str]
    dtypes: Many[str]
    shapes: Many[Many[Count]]
    group_name: Name = GROUP
    load_format: None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must be equally long")
        _demand_distinct(self.names)
        return self

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        return await self.update(frontend, control.Broadcasts(self.group_name, self.names, self.dtypes, self.shapes))


class BeginUpdate(AdminRequest):
    accepts_only = ONLY_THE_TARGET

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.BeginUpdates())
        return {"message": "New requests wait for end_weight_update."}


class EndUpdate(AdminRequest):
    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.EndUpdates())
        return {"message": "The update has ended."}


class UpdateVersion(AdminRequest):
    new_version: str
    abort_all_requests: bool = True

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        frontend.abort("", self.abort_all_requests)
        await frontend.control(control.SetVersion(self.new_version))
        return {"message": f"The weight version is {self.new_version}.", "new_version": self.new_version}


class InitGroup(AdminRequest):
    master_address: Name
    master_port: Annotated[int, Field(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    group_name: Name = GROUP
    backend: Literal["nccl", "gloo"] = "nccl"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self.rank_offset < self.world_size:
            raise ValueError("rank_offset must be above the trainer's 0, and below world_size")
        return self

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        rendezvous = (self.master_address, self.master_port, self.rank_offset, self.world_size)
        await frontend.control(control.JoinGroup(self.group_name, *rendezvous, self.backend))
        return {"message": f"The engine has joined {self.group_name}."}


class DestroyGroup(AdminRequest):
    group_name: Name = GROUP

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.LeaveGroup(self.group_name))
        return {"message": f"The engine has left {self.group_name}."}


class ReleaseMemory(AdminRequest):
    tags: Many[control.Tag] | None = None

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.Release(frozenset(self.tags or get_args(control.Tag))))
        return {}


class ResumeMemory(AdminRequest):
    tags: Many[control.Tag] | None = None

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.Resume(frozenset(self.tags or get_args(control.Tag))))
        return {}


def _demand_distinct(names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise ValueError("give at least one tensor, and no name twice")
