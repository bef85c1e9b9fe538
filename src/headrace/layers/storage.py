"""How a checkpoint stores its matrices, as far as layers must know when they declare their weights."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from torch import Tensor

from headrace.ops import Code, Encoding, Quantized

INT4_GROUP = 64


class Packing(NamedTuple):
    """One matrix, stored as several tensors."""

    encoding: Encoding
    tensors: tuple[str, ...]
    unpack: Callable[[Mapping[str, Tensor]], Quantized]  # from those, whole and on one device
    reorders: bool = False  # it has an order of inputs of its own


class Storage(NamedTuple):
    find: Callable[[str, int, int], Packing | None] = lambda name, outputs, inputs: None
    """From the name and shape that a matrix would have as one plain tensor. None if that is what it is."""

    at_load: Code | None = None
    """What plain matrices are quantised to."""

    quantizes_inputs: bool = False
    """For those matrices, as `Encoding` means it."""

    float32: Set[str] = frozenset()
    """The names of the tensors that are stored so."""

    def load_time_encoding(self, inputs: int) -> Encoding | None:
        if self.at_load == Code.INT4:
            return Encoding(Code.INT4, INT4_GROUP, zeros=True)
        return None if self.at_load is None else Encoding(self.at_load, inputs, quantizes_inputs=self.quantizes_inputs)
