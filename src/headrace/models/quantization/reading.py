"""Helpers of the quantisation formats: checking a matrix's tensors, unpacking bits and broadcasting scales."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight
from headrace.models.loader.tensor_index import Stored
from headrace.ops import QuantDtype, Quantized, QuantScheme
from headrace.ops.sizes import ceil_div

FLOATS = ("F32", "BF16", "F16")
BYTE_CODES = {"F8_E4M3": QuantDtype.FP8, "I8": QuantDtype.INT8}

Settings = dict[str, Any]
Tensors = Mapping[str, Tensor]


class Module:
    """The tensors of one matrix, by the last part of their names. Those that a reader takes form its `PackedWeight`."""

    def __init__(self, tensors: Mapping[str, Stored], stem: str, outputs: int, inputs: int) -> None:
        self._tensors = tensors
        self._taken: dict[str, str] = {}
        self.stem = stem
        self.outputs = outputs
        self.inputs = inputs

    def fresh_copy(self) -> "Module":
        return Module(self._tensors, self.stem, self.outputs, self.inputs)

    def get(self, kind: str) -> Stored | None:
        return self._tensors.get(f"{self.stem}.{kind}")

    def need(self, kind: str) -> Stored:
        if stored := self.get(kind):
            return stored
        raise StartupError(f"The checkpoint lacks {self.stem}.{kind}, which its quantisation calls for.")

    def holds(self, kind: str, *formats: str) -> bool:
        return (stored := self.get(kind)) is not None and stored.number_format in formats

    def take(self, kind: str, formats: Collection[str], *shapes: tuple[int, ...]) -> Stored:
        stored = self.need(kind)
        if stored.number_format not in formats or stored.shape not in shapes:
            raise StartupError(
                f"{stored.name} is {stored.number_format} {list(stored.shape)}, but the config calls for "
                f"{' or '.join(formats)} {' or '.join(str(list(shape)) for shape in shapes)}."
            )
        self._taken[kind] = f"{self.stem}.{kind}"
        return stored

    def scheme(self, code: QuantDtype, group: int | None = None, zeros: bool = False) -> QuantScheme:
        """Without a positive `group`, the scheme is per channel: each row is one group."""
        group = min(group, self.inputs) if group and group > 0 else self.inputs
        if code.bits == 4 and group % 2 and group != self.inputs:
            raise StartupError(f"{self.stem} has a group_size of {group}, but that of 4-bit weights must be even.")
        return QuantScheme(code, group, zeros)

    def packed_weight(self, scheme: QuantScheme, unpack: Callable[[Tensors], Quantized]) -> PackedWeight:
        names = self._taken
        return PackedWeight(scheme, tuple(names.values()), lambda read: unpack({k: read[n] for k, n in names.items()}))


Reader = Callable[[Module], PackedWeight | None]


def setting(settings: Settings, name: str, *allowed: Any) -> Any:
    """Returns a setting's value, which must be one of `allowed`. The first of those is the default."""
    value = allowed[0] if settings.get(name) is None else settings[name]
    if value not in allowed:
        supported = ", ".join(map(str, allowed))
        raise StartupError(
            f"The checkpoint's quantisation has {name} = {value}. Only these are supported: {supported}."
        )
    return value


def fields(packed: Tensor, bits: int = 4) -> Tensor:
    """Splits the last axis into unsigned fields of 4 or 8 bits, the lowest first."""
    octets = packed.flatten().contiguous().view(torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=1)).view(*packed.shape[:-1], -1)


def integer_code(bits: int) -> QuantDtype:
    return QuantDtype.INT4 if bits == 4 else QuantDtype.INT8


def from_unsigned(scheme: QuantScheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Quantized:
    """Without zero points, the middle of the range is zero."""
    middle = 128 if scheme.code == QuantDtype.INT8 else 0
    return Quantized(scheme, codes ^ middle, scales.float(), None if zeros is None else zeros.float() - middle)


def sort_by_group(rows: Quantized, groups: Tensor, name: str) -> Quantized:
    """Act-order: `groups` is g_idx, each input's group. The kernels need a group's inputs to be contiguous."""
    in_order = torch.arange(len(groups), device=groups.device) // rows.scheme.group
    if torch.equal(groups.long(), in_order):
        return rows
    ascending, order = groups.long().sort(stable=True)
    if not torch.equal(ascending, in_order):
        raise StartupError(f"{name} does not divide the inputs into groups of {rows.scheme.group}.")
    return rows._replace(codes=rows.codes[:, order], order=order)


def scaled_bytes(
    module: Module, scale: str, block: tuple[int, int] | None = None, zero: str = "", quantizes_inputs: bool = False
) -> PackedWeight:
    """A `weight` of 8 bits, with a scale for each block, or else for the matrix or for each row."""
    outputs = module.outputs
    weight = module.take("weight", BYTE_CODES, (outputs, module.inputs))
    height, width = block or (1, None)
    scheme = module.scheme(BYTE_CODES[weight.number_format], width, bool(zero))
    scheme = scheme._replace(quantizes_inputs=quantizes_inputs)
    grid = (ceil_div(outputs, height), scheme.groups(module.inputs))
    shapes = [grid] if block else [grid, (outputs,), (), (1,), (1, 1)]
    module.take(scale, (*FLOATS, "F8_E8M0"), *shapes)
    if zero:
        module.take(zero, (*FLOATS, "I8"), *shapes)

    def by_row(table: Tensor) -> Tensor:
        return table.float().reshape(-1, grid[1]).expand(grid).repeat_interleave(height, dim=0)[:outputs]

    def unpack(read: Tensors) -> Quantized:
        zeros = by_row(read[zero]) if zero else None
        return Quantized(scheme, read["weight"].view(torch.uint8), by_row(read[scale]), zeros)

    return module.packed_weight(scheme, unpack)


def scaled_fp4(module: Module, weight: str, factor: str, divides: bool = False) -> PackedWeight:
    """NVFP4: an FP8 scale for 16 inputs, and one `factor` for the matrix."""
    scheme = module.scheme(QuantDtype.FP4, 16)
    module.take(weight, ["U8"], (module.outputs, module.inputs // 2))
    module.take("weight_scale", ["F8_E4M3"], (module.outputs, scheme.groups(module.inputs)))
    module.take(factor, FLOATS, (), (1,))

    def unpack(read: Tensors) -> Quantized:
        scales, overall = read["weight_scale"].float(), read[factor].float()
        return Quantized(scheme, fields(read[weight]), scales / overall if divides else scales * overall)

    return module.packed_weight(scheme, unpack)


def microscaled_fp4(module: Module, weight: str, scale: str) -> PackedWeight:
    """MXFP4: a power-of-two scale for every 32 inputs."""
    scheme = module.scheme(QuantDtype.FP4, 32)
    grid = (module.outputs, scheme.groups(module.inputs))
    module.take(weight, ["U8", "I8"], (module.outputs, module.inputs // 2), (*grid, 16))
    module.take(scale, ["U8", "F8_E8M0"], grid)

    def unpack(read: Tensors) -> Quantized:
        codes = fields(read[weight]).flatten(1)[:, : module.inputs]
        return Quantized(scheme, codes, read[scale].view(torch.float8_e8m0fnu).float())

    return module.packed_weight(scheme, unpack)
