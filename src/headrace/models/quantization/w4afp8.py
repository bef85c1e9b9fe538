"""W4AFP8: signed 4-bit experts, two inputs to a byte. The other matrices are block-wise FP8."""

from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization import fp8
from headrace.models.quantization.reading import FLOATS, Module, Reader, Settings, fields, setting
from headrace.ops import QuantDtype, Quantized


def reader(settings: Settings) -> Reader:
    group = setting(settings, "group_size", 128)
    read_fp8 = fp8.reader({"weight_block_size": [128, 128]} | settings)

    def read(module: Module) -> PackedWeight | None:
        if not module.holds("weight", "I8"):
            return read_fp8(module)
        scheme = module.scheme(QuantDtype.INT4, group)
        module.take("weight", ["I8"], (module.outputs, module.inputs // 2))
        module.take("weight_scale_inv", FLOATS, (module.outputs, scheme.groups(module.inputs)))
        return module.packed_weight(
            scheme, lambda read: Quantized(scheme, fields(read["weight"]) ^ 8, read["weight_scale_inv"].float())
        )

    return read
