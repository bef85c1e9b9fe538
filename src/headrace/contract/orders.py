"""What the front end can have the engine do between two steps, beside generating."""

from typing import Literal

from msgspec import Struct

from headrace.contract.adapters import LoadAdapter, UnloadAdapter

PauseMode = Literal["abort", "retract", "in_place"]


class Pause(Struct, frozen=True, tag=True):
    mode: PauseMode


class Continue(Struct, frozen=True, tag=True):
    pass


Order = Pause | Continue | LoadAdapter | UnloadAdapter
