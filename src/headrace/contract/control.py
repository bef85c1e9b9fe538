"""Control calls: RPCs that the engine runs between steps, for pausing, weight updates, memory, profiling and LoRA."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, Literal, Protocol

from msgspec import Struct

from headrace.config.lora import LoadLoRA, UnloadLoRA

Tag = Literal["kv_cache", "weights", "cuda_graph"]


class Pause(Struct, frozen=True, tag=True):
    retract: bool  # running requests free their pages, and are recomputed when they resume


class Continue(Struct, frozen=True, tag=True):
    pass


class Folder(Struct, frozen=True, tag=True):
    """A whole checkpoint."""

    path: str  # or an id on the Hub
    load_format: Literal["auto", "safetensors"]


class Tensors(Struct, frozen=True, tag=True):
    """In-memory tensors, which cannot be sent to another process."""

    named: dict[str, Any]


class Broadcasts(Struct, frozen=True, tag=True):
    """One broadcast for each name, in order, from rank 0 of a weight update group."""

    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


Source = Folder | Tensors | Broadcasts


class UpdateWeights(Struct, frozen=True, tag=True):
    """Returns the number of requests that were paused during the update."""

    source: Source
    flush_cache: bool
    version: str | None


class BeginUpdates(Struct, frozen=True, tag=True):
    """No new request starts until `EndUpdates`, so none sees only some of the updates between them."""


class EndUpdates(Struct, frozen=True, tag=True):
    pass


class SetVersion(Struct, frozen=True, tag=True):
    version: str


class JoinGroup(Struct, frozen=True, tag=True):
    name: str
    address: str
    port: int
    rank: int
    size: int
    backend: Literal["nccl", "gloo"]


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class Release(Struct, frozen=True, tag=True):
    tags: frozenset[Tag]


class Resume(Struct, frozen=True, tag=True):
    tags: frozenset[Tag]


class StartProfile(Struct, frozen=True, tag=True):
    folder: str
    name: str
    first_step: int  # counted from the engine's start
    steps: int | None  # after which it stops by itself
    activities: frozenset[Literal["CPU", "GPU", "MEM"]]
    with_stack: bool
    record_shapes: bool


class StopProfile(Struct, frozen=True, tag=True):
    pass


class WeightUpdater(Protocol):
    """The device side of the control calls on weights and memory. Each method fails with a `RequestError`."""

    @property
    def released(self) -> Collection[Tag]:
        """The released memory tags. No step can run while there are any."""

    @property
    def undefined(self) -> Collection[str]:
        """The weights that a release or a failed update has left undefined. No step may run while there are any."""

    def fetch(self, source: Source) -> Future[Any]:
        """Starts the part that waits on other processes. It touches nothing that a step uses."""

    def prepare(self, fetched: Any) -> Callable[[Callable[[], None]], bool]:
        """Validates the update, and returns a function that writes it.

        That function calls its argument as a heartbeat, and returns whether any encoder weights were written.
        """

    def release(self, tags: Collection[Tag]) -> None: ...

    def resume(self, tags: Collection[Tag]) -> None: ...


ControlCall = (
    Pause
    | Continue
    | UpdateWeights
    | BeginUpdates
    | EndUpdates
    | SetVersion
    | JoinGroup
    | LeaveGroup
    | Release
    | Resume
    | StartProfile
    | StopProfile
    | LoadLoRA
    | UnloadLoRA
)
