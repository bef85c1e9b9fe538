"""The quantisation config: how a checkpoint stores its matrices, which layers must know to declare their weights."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from torch import Tensor

from headrace.ops import QuantDtype, Quantized, QuantScheme

INT4_GROUP = 64


class PackedWeight(NamedTuple):
    """One quantised matrix, stored as several tensors."""

    scheme: QuantScheme
    tensors: tuple[str, ...]
    unpack: Callable[[Mapping[str, Tensor]], Quantized]  # takes those tensors, unsharded and on one device
    reorders: bool = False  # it permutes its inputs (act-order)


class QuantConfig(NamedTuple):
    find: Callable[[str, int, int], PackedWeight | None] = lambda name, outputs, inputs: None
    """Takes the name and shape that a matrix would have unquantised. Returns None if it is stored that way."""

    at_load: QuantDtype | None = None
    """The dtype that unquantised matrices are quantised to at load."""

    quantizes_inputs: bool = False
    """Whether those matrices also quantise their activations (W8A8), as in `QuantScheme`."""

    float32: Set[str] = frozenset()
    """The names of the tensors that are stored in float32."""

    def load_time_scheme(self, inputs: int) -> QuantScheme | None:
        if self.at_load == QuantDtype.INT4:
            return QuantScheme(QuantDtype.INT4, INT4_GROUP, zeros=True)
        if self.at_load is None:
            return None
        return QuantScheme(self.at_load, inputs, quantizes_inputs=self.quantizes_inputs)
