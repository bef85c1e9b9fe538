"""GPTQ: transposed, with a word holding several inputs of the weights, or several outputs of the zero points."""

import re

from torch import Tensor

from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization.reading import (
    FLOATS,
    Module,
    Reader,
    Settings,
    Tensors,
    fields,
    from_unsigned,
    integer_code,
    setting,
    sort_by_group,
)
from headrace.ops import Quantized
from headrace.ops.sizes import ceil_div

ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field, by the bits of a field
LAST_BORROWING_GPTQMODEL = (7, 7, 0)


def reader(settings: Settings) -> Reader:
    bits = setting(settings, "bits", 4, 8)
    versions = {setting(settings, name, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")}
    borrows = _borrows(settings)
    for name in ("is_marlin_format", "rotation", "adapter"):
        setting(settings, name, None, False)
    if any(overrides for overrides in (settings.get("dynamic") or {}).values()):
        raise StartupError("GPTQ's dynamic may leave layers out, but settings for single layers are not supported.")

    def zero_points(words: Tensor) -> Tensor:
        """Version 1 stores each zero point minus one."""
        if "gptq_v2" in versions:
            return fields(words, bits)
        if borrows:
            return fields(words + ONES[bits], bits)
        return fields(words, bits).add(1).bitwise_and(2**bits - 1)

    def read(module: Module) -> PackedWeight | None:
        if not module.get("qweight"):
            return None
        outputs, inputs = module.outputs, module.inputs
        scheme = module.scheme(integer_code(bits), settings.get("group_size", 128), zeros=True)
        module.take("qweight", ["I32"], (ceil_div(inputs * bits, 32), outputs))
        module.take("qzeros", ["I32"], (scheme.groups(inputs), ceil_div(outputs * bits, 32)))
        module.take("scales", FLOATS, (scheme.groups(inputs), outputs))
        if module.get("g_idx") or settings.get("desc_act"):
            module.take("g_idx", ["I32", "I64"], (inputs,))

        def unpack(read: Tensors) -> Quantized:
            zeros = zero_points(read["qzeros"])[:, :outputs]
            rows = from_unsigned(scheme, fields(read["qweight"].t(), bits)[:, :inputs], read["scales"].t(), zeros.t())
            return sort_by_group(rows, read["g_idx"], f"{module.stem}.g_idx") if "g_idx" in read else rows

        return module.packed_weight(scheme, unpack)._replace(reorders=bool(settings.get("desc_act")))

    return read


def _borrows(settings: Settings) -> bool:
    """Whether the quantiser subtracted the ones from whole words, so that a zero point of 0 borrowed from the next."""
    meta = settings.get("meta")
    writers = str(meta.get("quantizer")) if isinstance(meta, dict) else ""  # "name:version", or a list of such
    version = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", writers.lower())
    return version is not None and tuple(map(int, version.groups())) <= LAST_BORROWING_GPTQMODEL
