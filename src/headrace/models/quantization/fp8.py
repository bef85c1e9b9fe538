"""FP8 as DeepSeek, transformers and FBGEMM write it, and the plain int8 that has the same tensors."""

from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization.reading import (
    BYTE_CODES,
    Module,
    Reader,
    Settings,
    microscaled_fp4,
    scaled_bytes,
    setting,
)


def reader(settings: Settings) -> Reader:
    setting(settings, "fmt", "e4m3")
    block = settings.get("weight_block_size")
    if block and not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise StartupError(f"weight_block_size must be two positive numbers, but is {block}.")

    def read(module: Module) -> PackedWeight | None:
        if not module.holds("weight", *BYTE_CODES):
            return None
        scale = "weight_scale_inv" if module.get("weight_scale_inv") else "weight_scale"  # both multiply
        if module.need("weight").shape == (module.outputs, module.inputs // 2):  # DeepSeek-V4's routed experts
            return microscaled_fp4(module, "weight", scale)
        return scaled_bytes(module, scale, (block[0], block[1]) if block else None, quantizes_inputs=True)

    return read
