"""NVIDIA's ModelOpt: NVFP4 and FP8."""

from headrace.layers.quant_config import PackedWeight
from headrace.models.quantization import fp8
from headrace.models.quantization.reading import Module, Reader, Settings, scaled_fp4, setting


def reader(settings: Settings) -> Reader:
    if "FP8" in setting(settings, "quant_algo", "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return fp8.reader({})
    setting(settings, "group_size", 16)

    def read(module: Module) -> PackedWeight | None:
        return scaled_fp4(module, "weight", "weight_scale_2") if module.holds("weight", "U8") else None

    return read
