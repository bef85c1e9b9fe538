"""Quantised checkpoints. Each format is a reader that unpacks its tensors into one of the kernels' encodings."""

from typing import Any

from headrace.contract.errors import StartupError
from headrace.layers import Storage
from headrace.models.checkpoint import Checkpoint
from headrace.ops import Code

AT_LOAD = {"fp8": Code.FP8, "int8": Code.INT8, "int4": Code.INT4}


def choose_storage(config: dict[str, Any], checkpoint: Checkpoint | None, quantization: str | None) -> Storage:
    """`quantization` is the flag."""
    if stored := config.get("quantization_config"):
        raise StartupError(f"Quantised checkpoints are not supported, and config.json asks for {stored}.")
    if quantization is not None and quantization not in AT_LOAD:
        raise StartupError(f"--quantization {quantization} is unknown. These are supported: {', '.join(AT_LOAD)}.")
    return Storage(at_load=AT_LOAD.get(quantization or ""))
