"""Quantised checkpoints. Each format has a reader that unpacks its tensors into a `QuantScheme` of the kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config.hf_config import read_json
from headrace.errors import StartupError
from headrace.layers.quant_config import PackedWeight, QuantConfig
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.quantization import (
    awq,
    compressed_tensors,
    fp8,
    gptq,
    kv_cache,
    modelopt,
    modelslim,
    mxfp4,
    w4afp8,
)
from headrace.models.quantization.reading import FLOATS, Module, Reader, Settings
from headrace.ops import QuantDtype


class Format(NamedTuple):
    reader: Callable[[Settings], Reader]
    aliases: tuple[str, ...] = ()  # what else --quantization may call it
    unread: tuple[str, ...] = ()  # kinds of tensor that add nothing to the weights


AT_LOAD = {
    "fp8": QuantConfig(at_load=QuantDtype.FP8, quantizes_inputs=True),
    "int8": QuantConfig(at_load=QuantDtype.INT8),
    "w8a8_int8": QuantConfig(at_load=QuantDtype.INT8, quantizes_inputs=True),
    "int4": QuantConfig(at_load=QuantDtype.INT4),
}
FORMATS = {
    "fp8": Format(fp8.reader, ("w8a8_fp8",)),
    "fbgemm_fp8": Format(fp8.reader, ("fp8",)),
    "w8a8_int8": Format(fp8.reader),
    "compressed-tensors": Format(compressed_tensors.reader, ("w8a8_int8", "w8a8_fp8"), ("weight_shape",)),
    "awq": Format(awq.reader, ("awq_marlin", "moe_wna16")),
    "gptq": Format(gptq.reader, ("gptq_marlin", "moe_wna16")),
    "modelopt": Format(modelopt.reader, ("modelopt_fp4", "modelopt_fp8")),
    "mxfp4": Format(mxfp4.reader),
    "w4afp8": Format(w4afp8.reader),
    "modelslim": Format(modelslim.reader, ("w8a8_int8", "ascend"), ("deq_scale", "quant_bias", "scale_bias")),
}
# Unused: activations are quantised dynamically, and the last two are for an int8 KV cache.
ACTIVATION_KINDS = (
    "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "input_offset", "activation_scale",
    "output_scale", "output_zero_point", "kv_cache_scale", "kv_cache_offset",
)  # fmt: skip


def choose_quant_config(config: dict[str, Any], checkpoint: Checkpoint | None, quantization: str | None) -> QuantConfig:
    """`quantization` is the flag. Tensors that the format has no use for are dropped from the checkpoint."""
    settings = quantization_settings(config, checkpoint.folder if checkpoint else None)
    float32 = checkpoint.float32_names() if checkpoint else set()
    if not settings:
        if quantization is not None and quantization not in AT_LOAD:
            raise StartupError(
                f"--quantization {quantization} does not fit: the checkpoint is not quantised, and can be quantised at "
                f"load only to {', '.join(AT_LOAD)}."
            )
        return AT_LOAD.get(quantization or "", QuantConfig())._replace(float32=float32)

    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)).lower()
    if method not in FORMATS:
        raise StartupError(f"The quant_method {method} is not supported. These are: {', '.join(FORMATS)}.")
    if checkpoint is None:
        raise StartupError(
            f"--load-format dummy cannot generate {method} weights. Pass --json-model-override-args "
            f"""'{{"quantization_config": null}}' and --quantization with one of {", ".join(AT_LOAD)}."""
        )
    reader, aliases, unread = FORMATS[method]
    if quantization not in (None, method, *aliases):
        raise StartupError(
            f"--quantization {quantization} contradicts the checkpoint, which is {method}. Leave it out."
        )
    read = reader(settings)
    tensors, dropped = checkpoint.tensors, {*ACTIVATION_KINDS, *unread}
    if all(stored.number_format in FLOATS and not kv_cache.is_for_cache(name) for name, stored in tensors.items()):
        raise StartupError(f"The checkpoint is described as {method}, but has no quantised tensor.")

    def is_read(name: str) -> bool:
        if kv_cache.is_for_cache(name):
            return kv_cache.has_8_bit_scales(settings)
        return name.rpartition(".")[2] not in dropped

    checkpoint.tensors = {name: stored for name, stored in tensors.items() if is_read(name)}

    def find(name: str, outputs: int, inputs: int) -> PackedWeight | None:
        if packed_weight := read(Module(tensors, name.removesuffix(".weight"), outputs, inputs)):
            # The format may need a tensor that was dropped above.
            checkpoint.tensors.update({each: tensors[each] for each in packed_weight.tensors})
        return packed_weight

    return QuantConfig(find, float32=float32)


def quantization_settings(config: dict[str, Any], folder: Path | None) -> Settings:
    """From config.json, or from the file that the format's own tool writes beside it."""
    settings = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise StartupError(f"quantization_config must be a JSON object, but is {settings}.")
    if folder is None:
        return settings
    if description := read_json(folder / "quant_model_description.json"):
        return description | {"quant_method": "modelslim"}
    if settings:
        return settings
    if nvidia := read_json(folder / "hf_quant_config.json").get("quantization"):
        return {**nvidia, "quant_method": "modelopt"}
    auto_gptq = read_json(folder / "quantize_config.json")
    return auto_gptq and {"quant_method": "gptq"} | auto_gptq
