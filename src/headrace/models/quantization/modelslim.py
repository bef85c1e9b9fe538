"""Ascend's ModelSlim. Its description gives the scheme of each tensor.

An offline QuaRot rotation is folded into the weights and needs nothing of a reader. An online one is refused.
"""

import torch

from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization.reading import (
    FLOATS,
    Module,
    Reader,
    Settings,
    Tensors,
    fields,
    scaled_bytes,
    setting,
)
from headrace.ops import QuantDtype, Quantized

SCHEMES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16", "W4A8_DYNAMIC")


def reader(description: Settings) -> Reader:
    setting(description.get("metadata") or {}, "quarot", None)  # only online rotations are listed there
    group = description.get("group_size")

    def read(module: Module) -> PackedWeight | None:
        weight = module.get("weight")
        if not weight or weight.number_format in FLOATS:
            return None
        if (scheme := setting(description, weight.name, *SCHEMES)) == "W4A8_DYNAMIC":
            setting(description, "version", "1.0.0")
            return _four_bits(module, group)
        if not (scale := module.get("weight_scale")):
            return _static(module)
        block = (1, group) if group and scale.shape[1:] not in ((), (1,)) else None
        if scheme == "W8A16":
            return scaled_bytes(module, "weight_scale", block, "weight_offset")
        return _symmetric(module, scaled_bytes(module, "weight_scale", block, quantizes_inputs=True))

    return read


def _static(module: Module) -> PackedWeight:
    """Only the product of the weights' scale and the activations' is stored."""
    scheme = module.scheme(QuantDtype.INT8)._replace(quantizes_inputs=True)
    module.take("weight", ["I8"], (module.outputs, module.inputs))
    module.take("deq_scale", ["F32", "I64"], (module.outputs,))
    module.take("input_scale", FLOATS, (1,), ())

    def unpack(read: Tensors) -> Quantized:
        product = read["deq_scale"]
        if product.dtype == torch.int64:  # the bits of a float32
            product = product.int().view(torch.float32)
        return Quantized(scheme, read["weight"].view(torch.uint8), product[:, None] / read["input_scale"].float())

    return module.packed_weight(scheme, unpack)


def _four_bits(module: Module, group: int | None) -> PackedWeight:
    """Signed, with two outputs to a byte. Groups have a second scale."""
    grouped = module.get("weight_scale_second") is not None
    scheme = module.scheme(QuantDtype.INT4, group if grouped else None)
    module.take("weight", ["I8"], (module.outputs // 2, module.inputs))
    module.take("weight_scale", FLOATS, (module.outputs, 1))
    if grouped:
        module.take("weight_scale_second", FLOATS, (module.outputs, scheme.groups(module.inputs)))

    def unpack(read: Tensors) -> Quantized:
        scales = read["weight_scale"].float() * read.get("weight_scale_second", 1)
        return Quantized(scheme, fields(read["weight"].t()).t() ^ 8, scales)

    return _symmetric(module, module.packed_weight(scheme, unpack))


def _symmetric(module: Module, packed_weight: PackedWeight) -> PackedWeight:
    """These schemes store offsets, but define them to be zero."""
    offsets = [f"{module.stem}.{kind}" for kind in ("weight_offset", "weight_offset_second") if module.get(kind)]

    def unpack(read: Tensors) -> Quantized:
        for name in offsets:
            if read[name].any():
                raise StartupError(f"{name} is not zero, but only symmetric weights are supported in its scheme.")
        return packed_weight.unpack(read)

    return PackedWeight(packed_weight.scheme, (*packed_weight.tensors, *offsets), unpack)
