"""How a checkpoint stores its matrices, as far as layers must know when they declare their weights."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from torch import Tensor

from headrace.ops import QuantDtype, Quantized, QuantScheme

INT4_GROUP = 64


class PackedWeight(NamedTuple):
    """One matrix, stored as several tensors."""

    scheme: QuantScheme
    tensors: tuple[str, ...]
    unpack: Callable[[Mapping[str, Tensor]], Quantized]  # from those, whole and on one device
    reorders: bool = False  # it has an order of inputs of its own


class QuantConfig(NamedTuple):
    find: Callable[[str, int, int], PackedWeight | None] = lambda name, outputs, inputs: None
    """From the name and shape that a matrix would have as one plain tensor. None if that is what it is."""

    at_load: QuantDtype | None = None
    """What plain matrices are quantised to."""

    quantizes_inputs: bool = False
    """For those matrices, as `QuantScheme` means it."""

    float32: Set[str] = frozenset()
    """The names of the tensors that are stored so."""

    def load_time_scheme(self, inputs: int) -> QuantScheme | None:
        if self.at_load == QuantDtype.INT4:
            return QuantScheme(QuantDtype.INT4, INT4_GROUP, zeros=True)
        return (
            None if self.at_load is None else QuantScheme(self.at_load, inputs, quantizes_inputs=self.quantizes_inputs)
        )
