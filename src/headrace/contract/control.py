"""Control calls: RPCs that the engine runs between steps, for stats, pausing, weight updates, profiling and LoRA.

A call is declared here once. The same struct is its route's body, the message to the engine and its handler's argument.
"""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import reduce
from operator import or_
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar, get_args

from msgspec import Meta, Struct, convert, field
from msgspec.structs import asdict, force_setattr

from headrace.config.lora import LoRAName, LoRARef
from headrace.contract.stats import SchedulerStats
from headrace.errors import RequestError

GROUP = "weight_update_group"
ONLY_THE_TARGET = MappingProxyType({"selector": ("all", "target")})  # and not a drafter

Result = TypeVar("Result")
Tag = Literal["kv_cache", "weights", "cuda_graph"]
Name = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
# Only pydantic applies `extra`. msgspec would refuse combining marks here, which a body may have.
FilePart = Annotated[str, Meta(max_length=100, extra={"pattern": r"^[\w.-]*$"})]


class ControlCall(Struct, Generic[Result], frozen=True, tag=True):
    """Its handler returns a `Result`."""

    read_only: ClassVar[bool] = False  # if so, it waits for no step in flight
    message: ClassVar[str] = ""  # tells the caller of its success, and may name its {fields}
    unsupported: ClassVar[frozenset[str]] = frozenset()  # these two list SGLang's fields that it refuses
    accepts_only: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    def check(self) -> None:
        """Raises `RequestError` if its fields do not go together."""

    def merge(self, results: Mapping[int, Result]) -> Result:
        """The result under --dp, from those of the replicas."""
        return next(iter(results.values()))

    def read_result(self, plain: Any) -> Result:
        """Gives a result its type back, after it has crossed a socket."""
        [kind] = get_args(type(self).__orig_bases__[0])  # type: ignore[attr-defined]
        result: Result = convert(plain, kind)
        return result

    def reply(self, result: Result) -> dict[str, Any]:
        """The fields of its route's reply."""
        return {"message": self.message.format_map(asdict(self))} if self.message else {}


class GetLoad(ControlCall[dict[int, SchedulerStats]], frozen=True):
    """Returns the stats of each live replica, by its index. A lone engine is replica 0."""

    read_only = True

    def merge(self, results: Mapping[int, dict[int, SchedulerStats]]) -> dict[int, SchedulerStats]:
        return {replica: loads[0] for replica, loads in results.items()}


class GetExpertLoad(ControlCall[dict[int, list[int]]], frozen=True):
    """Returns, for each MoE layer, the number of tokens routed to each expert."""

    read_only = True

    def merge(self, results: Mapping[int, dict[int, list[int]]]) -> dict[int, list[int]]:
        loads = list(results.values())
        return {layer: list(map(sum, zip(*(load[layer] for load in loads), strict=True))) for layer in loads[0]}


class FlushCache(ControlCall[bool], frozen=True, kw_only=True):
    """Returns False if requests are still running after `timeout` seconds."""

    timeout: Annotated[float, Meta(ge=0)] = 0.0

    def merge(self, results: Mapping[int, bool]) -> bool:
        return all(results.values())


class PauseGeneration(ControlCall[None], frozen=True, kw_only=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"  # retracted requests free their pages

    def reply(self, result: None) -> dict[str, Any]:
        return {"message": "Generation is paused.", "status": "ok"}


class ContinueGeneration(ControlCall[None], frozen=True):
    def reply(self, result: None) -> dict[str, Any]:
        return {"message": "Generation continues.", "status": "ok"}


class UpdateWeights(ControlCall[int], frozen=True, kw_only=True):
    """Returns the number of requests that were paused during the update. Its subclasses say where the weights are."""

    accepts_only = ONLY_THE_TARGET

    weight_version: str | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True

    def merge(self, results: Mapping[int, int]) -> int:
        return sum(results.values())

    def reply(self, result: int) -> dict[str, Any]:
        return {"message": "The weights are updated.", "num_paused_requests": result}


class UpdateFromDisk(UpdateWeights, frozen=True, kw_only=True):
    unsupported = frozenset({"manifest"})

    model_path: Name  # or an id on the Hub
    load_format: Literal["auto", "safetensors"] = "auto"


class UpdateFromTensors(UpdateWeights, frozen=True, kw_only=True):
    """The tensors are in memory, so it cannot be sent to another process."""

    named_tensors: list[tuple[str, Any]]
    load_format: None = None

    def check(self) -> None:
        _check_distinct([name for name, _ in self.named_tensors])


class UpdateFromGroup(UpdateWeights, frozen=True, kw_only=True):
    """One broadcast for each name, in order, from rank 0 of a weight update group."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[Count]]
    group_name: Name = GROUP
    load_format: None = None

    def check(self) -> None:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise RequestError("names, dtypes and shapes must be equally long")
        _check_distinct(self.names)


class BeginUpdate(ControlCall[None], frozen=True):
    """No new request starts until `EndUpdate`, so none sees only some of the updates between them."""

    message = "New requests wait for end_weight_update."
    accepts_only = ONLY_THE_TARGET


class EndUpdate(ControlCall[None], frozen=True):
    message = "The update has ended."


class UpdateVersion(ControlCall[None], frozen=True, kw_only=True):
    new_version: str
    abort_all_requests: bool = True

    def reply(self, result: None) -> dict[str, Any]:
        return {"message": f"The weight version is {self.new_version}.", "new_version": self.new_version}


class InitGroup(ControlCall[None], frozen=True, kw_only=True):
    message = "The engine has joined {group_name}."

    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Count  # the rank of whoever gets the call; those that it passes the call to follow
    world_size: Count
    group_name: Name = GROUP
    backend: Literal["nccl", "gloo"] = "nccl"

    def check(self) -> None:
        if not 0 < self.rank_offset < self.world_size:
            raise RequestError("rank_offset must be above the trainer's 0, and below world_size")


class DestroyGroup(ControlCall[None], frozen=True, kw_only=True):
    message = "The engine has left {group_name}."

    group_name: Name = GROUP


class ReleaseMemory(ControlCall[None], frozen=True, kw_only=True):
    tags: list[Tag] | None = None


class ResumeMemory(ControlCall[None], frozen=True, kw_only=True):
    tags: list[Tag] | None = None


class StartProfile(ControlCall[None], frozen=True, kw_only=True):
    message = "Start profiling."
    unsupported = frozenset({"profile_by_stage", "profile_stages", "merge_profiles", "detailed_annotations"})

    output_dir: str | None = None
    start_step: Count = 0  # counted from the engine's start
    num_steps: Annotated[int, Meta(ge=1, lt=2**31)] | None = None  # after which it stops by itself
    activities: list[Literal["CPU", "GPU", "MEM"]] = field(default_factory=lambda: ["CPU", "GPU"])
    with_stack: bool = True
    record_shapes: bool = False
    profile_prefix: FilePart = ""
    profile_id: FilePart = ""

    def __post_init__(self) -> None:
        if not self.profile_id:  # here, so that all replicas have the same
            force_setattr(self, "profile_id", f"{time.time():.3f}")


class StopProfile(ControlCall[None], frozen=True):
    message = "Stop profiling. The trace is written."


class LoadLoRARequest(ControlCall[dict[str, str]], LoRARef, frozen=True):
    """Like `UnloadLoRARequest`, it returns the path of each loaded adapter, by name."""

    unsupported = frozenset({"load_inplace"})


class UnloadLoRARequest(ControlCall[dict[str, str]], frozen=True, kw_only=True):
    lora_name: LoRAName


if TYPE_CHECKING:
    AnyControlCall = ControlCall[Any]
else:  # msgspec decodes by a union of tagged structs, and not by their base class
    AnyControlCall = reduce(or_, [*ControlCall.__subclasses__(), *UpdateWeights.__subclasses__()])


class WeightUpdater(Protocol):
    """The device side of the control calls on weights and memory. Each method fails with a `RequestError`."""

    @property
    def released(self) -> Collection[Tag]:
        """The released memory tags. No step can run while there are any."""

    @property
    def undefined(self) -> Collection[str]:
        """The weights that a release or a failed update has left undefined. No step may run while there are any."""

    def fetch(self, call: UpdateWeights) -> Future[Any]:
        """Starts the part that waits on other processes. It touches nothing that a step uses."""

    def prepare(self, fetched: Any) -> Callable[[Callable[[], None]], bool]:
        """Validates the update, and returns a function that writes it.

        That function calls its argument as a heartbeat, and returns whether any encoder weights were written.
        """

    def release(self, tags: Collection[Tag]) -> None: ...

    def resume(self, tags: Collection[Tag]) -> None: ...


def tags_of(call: ReleaseMemory | ResumeMemory) -> Collection[Tag]:
    """A call that names none means all."""
    return call.tags or get_args(Tag)


def _check_distinct(names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise RequestError("give at least one tensor, and no name twice")
