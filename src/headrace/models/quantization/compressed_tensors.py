"""compressed-tensors, as llm-compressor writes it. A matrix takes the first config scheme that its tensors fit."""

from collections.abc import Callable
from functools import partial

from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization import reading
from headrace.models.quantization.reading import FLOATS, Module, Reader, Settings, Tensors, fields, setting
from headrace.ops import Quantized
from headrace.ops.sizes import ceil_div

FORMATS = ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack")


def reader(settings: Settings) -> Reader:
    setting(settings, "moe_sparsity_config", None, {})
    setting(settings.get("sparsity_config") or {}, "format", "dense")
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for transform in group.get("apply", ()):
            setting(transform, "location", "weight_input", "weight_output")  # these are folded into the weights
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    for each in (settings, *groups):
        setting(each, "format", *(f"{name}-quantized" for name in FORMATS), "mixed-precision", "dense")
    schemes = [
        _scheme(group["weights"], group.get("input_activations") or {}) for group in groups if group.get("weights")
    ]

    def read(module: Module) -> PackedWeight | None:
        if not module.get("weight_packed") and not module.holds("weight", *reading.BYTE_CODES):
            return None
        fitting: list[PackedWeight] = []
        errors = []
        for scheme in schemes:
            try:
                fitting.append(scheme(module.fresh_copy()))
            except StartupError as error:
                errors.append(error)
        if not fitting:
            raise errors[0] if errors else StartupError(f"{module.stem} is quantised, but config_groups has no scheme.")
        # The tensors of W8A8 and W8A16 are alike. If both fit, unquantised activations are right for either.
        alike = (each for each in fitting if each.scheme == fitting[0].scheme._replace(quantizes_inputs=False))
        return next(alike, fitting[0])

    return read


def _scheme(weights: Settings, inputs: Settings) -> Callable[[Module], PackedWeight]:
    bits = setting(weights, "num_bits", 8, 4)
    strategy = setting(weights, "strategy", "tensor", "channel", "group", "block", "tensor_group")
    if setting(weights, "type", "int", "float") == "float":
        setting(weights, "symmetric", True)
        if bits == 4 and setting(weights, "group_size", 16, 32) == 16:
            return lambda module: reading.scaled_fp4(module, "weight_packed", "weight_global_scale", divides=True)
        if bits == 4:
            return lambda module: reading.microscaled_fp4(module, "weight_packed", "weight_scale")
    group = weights.get("group_size")
    block = weights.get("block_structure") if strategy == "block" else (1, group) if group else None
    zero = "" if weights.get("symmetric", True) else "weight_zero_point"
    packed = partial(_packed, bits=bits, group=group, zero=zero)
    same_format = (inputs.get("num_bits"), inputs.get("type", "int")) == (bits, weights.get("type", "int"))
    w8a8 = bits == 8 and same_format and bool(inputs.get("symmetric", True))
    unpacked = partial(reading.scaled_bytes, scale="weight_scale", block=block, zero=zero, quantizes_inputs=w8a8)
    return lambda module: packed(module) if module.get("weight_packed") else unpacked(module)


def _packed(module: Module, bits: int, group: int | None, zero: str) -> PackedWeight:
    outputs, inputs = module.outputs, module.inputs
    scheme = module.scheme(reading.integer_code(bits), group, bool(zero))
    module.take("weight_packed", ["I32"], (outputs, ceil_div(inputs * bits, 32)))
    module.take("weight_scale", FLOATS, (outputs, scheme.groups(inputs)))
    if zero:
        module.take(zero, ["I32"], (ceil_div(outputs * bits, 32), scheme.groups(inputs)))
    if module.get("weight_g_idx"):
        module.take("weight_g_idx", ["I32", "I64"], (inputs,))

    def unpack(read: Tensors) -> Quantized:
        codes = fields(read["weight_packed"], bits)[:, :inputs]
        zeros = fields(read[zero].t(), bits).t()[:outputs] if zero else None
        rows = reading.from_unsigned(scheme, codes, read["weight_scale"], zeros)
        groups = read.get("weight_g_idx")
        return rows if groups is None else reading.sort_by_group(rows, groups, f"{module.stem}.weight_g_idx")

    return module.packed_weight(scheme, unpack)._replace(reorders=module.get("weight_g_idx") is not None)
