"""AWQ in the GEMM layout: transposed, with eight outputs to a word."""

from torch import Tensor

from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization.reading import (
    FLOATS,
    Module,
    Reader,
    Settings,
    Tensors,
    fields,
    from_unsigned,
    setting,
)
from headrace.ops import QuantDtype, Quantized


def reader(settings: Settings) -> Reader:
    setting({"bits": settings.get("w_bit")} | settings, "bits", 4)
    setting(settings, "zero_point", True)
    for name in ("version", "format"):
        setting(settings, name, "gemm", "GEMM")
    group = settings.get("group_size", settings.get("q_group_size", 128))

    def read(module: Module) -> PackedWeight | None:
        if not module.get("qweight"):
            return None
        scheme = module.scheme(QuantDtype.INT4, group, zeros=True)
        groups = scheme.groups(module.inputs)
        module.take("qweight", ["I32"], (module.inputs, module.outputs // 8))
        module.take("qzeros", ["I32"], (groups, module.outputs // 8))
        module.take("scales", FLOATS, (groups, module.outputs))

        def unpack(read: Tensors) -> Quantized:
            return from_unsigned(scheme, _by_output(read["qweight"]), read["scales"].t(), _by_output(read["qzeros"]))

        return module.packed_weight(scheme, unpack)

    return read


def _by_output(words: Tensor) -> Tensor:
    """A word holds its four even outputs, and then the odd ones."""
    return fields(words).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
