"""Signed 4-bit experts, two inputs to a byte. The other matrices are FP8 in blocks."""

from headrace.layers.storage import Packing
from headrace.models.formats import fp8
from headrace.models.formats.reading import FLOATS, Module, Reader, Settings, fields, setting
from headrace.ops import Code, Quantized


def reader(settings: Settings) -> Reader:
    group = setting(settings, "group_size", 128)
    read_fp8 = fp8.reader({"weight_block_size": [128, 128]} | settings)

    def read(module: Module) -> Packing | None:
        if not module.holds("weight", "I8"):
            return read_fp8(module)
        encoding = module.encoding(Code.INT4, group)
        module.take("weight", ["I8"], (module.outputs, module.inputs // 2))
        module.take("weight_scale_inv", FLOATS, (module.outputs, encoding.groups(module.inputs)))
        return module.packing(
            encoding, lambda read: Quantized(encoding, fields(read["weight"]) ^ 8, read["weight_scale_inv"].float())
        )

    return read
