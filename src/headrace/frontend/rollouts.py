"""What a trainer asks for. Routes and `Engine` read their arguments into these."""

from abc import abstractmethod
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from headrace.contract import orders
from headrace.frontend.fields import Count, Fields, Many
from headrace.frontend.frontend import Frontend

GROUP = "weight_update_group"
ONLY_THE_TARGET = MappingProxyType({"selector": ("all", "target")})  # and not a drafter

Name = Annotated[str, Field(min_length=1)]


class Instruction(Fields):
    @abstractmethod
    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        """The reply's fields. It raises `RequestError` if it is refused."""


class PauseGeneration(Instruction):
    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.Pause(retract=self.mode == "retract"))
        if self.mode == "abort":  # second, so that none can slip in between
            frontend.abort("", abort_all=True)
            await frontend.load()
        return {"message": "Generation is paused.", "status": "ok"}


class ContinueGeneration(Instruction):
    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.Continue())
        return {"message": "Generation continues.", "status": "ok"}


class Update(Instruction):
    accepts_only = ONLY_THE_TARGET

    weight_version: str | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True

    async def update(self, frontend: Frontend, source: orders.Source) -> dict[str, Any]:
        frontend.abort("", self.abort_all_requests)
        flushes = self.flush_cache or frontend.flags.kv_cache_dtype == "fp8_e4m3"  # new scales would misread old pages
        paused = await frontend.order(orders.UpdateWeights(source, flushes, self.weight_version))
        return {"message": "The weights are updated.", "num_paused_requests": paused}


class UpdateFromDisk(Update):
    unsupported = frozenset({"manifest"})

    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        reply = await self.update(frontend, orders.Folder(self.model_path, self.load_format))
        frontend.model_path = self.model_path
        return reply


class UpdateFromTensors(Update):
    named_tensors: Many[tuple[str, Any]]
    load_format: None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _demand_distinct([name for name, _ in self.named_tensors])
        return self

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        return await self.update(frontend, orders.Tensors(dict(self.named_tensors)))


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

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        return await self.update(frontend, orders.Broadcasts(self.group_name, self.names, self.dtypes, self.shapes))


class BeginUpdate(Instruction):
    accepts_only = ONLY_THE_TARGET

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.BeginUpdates())
        return {"message": "New requests wait for end_weight_update."}


class EndUpdate(Instruction):
    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.EndUpdates())
        return {"message": "The update has ended."}


class UpdateVersion(Instruction):
    new_version: str
    abort_all_requests: bool = True

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        frontend.abort("", self.abort_all_requests)
        await frontend.order(orders.SetVersion(self.new_version))
        return {"message": f"The weight version is {self.new_version}.", "new_version": self.new_version}


class InitGroup(Instruction):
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

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        place = (self.master_address, self.master_port, self.rank_offset, self.world_size)
        await frontend.order(orders.JoinGroup(self.group_name, *place, self.backend))
        return {"message": f"The engine has joined {self.group_name}."}


class DestroyGroup(Instruction):
    group_name: Name = GROUP

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.LeaveGroup(self.group_name))
        return {"message": f"The engine has left {self.group_name}."}


class ReleaseMemory(Instruction):
    tags: Many[orders.Tag] | None = None

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.Release(frozenset(self.tags or get_args(orders.Tag))))
        return {}


class ResumeMemory(Instruction):
    tags: Many[orders.Tag] | None = None

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.Resume(frozenset(self.tags or get_args(orders.Tag))))
        return {}


def _demand_distinct(names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise ValueError("give at least one tensor, and no name twice")
