"""Random LoRA adapters for benchmarks, saved in PEFT's format so that they load like any others."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from headrace.config.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.layers.weights import DUMMY_DEVIATION
from headrace.models import Model
from headrace.models.lora.buffers import adaptable_matrices


def save_random_loras(folder: Path, model: Model, count: int, rank: int) -> dict[str, Path]:
    """Each targets every projection of the layers, except the experts'. Returns their folders, by name."""
    shapes: dict[str, tuple[int, int]] = {}
    for weight in adaptable_matrices(model):
        for name, (outputs, inputs) in weight.shapes.items() if weight.stacked == 1 else ():
            module = name.removesuffix(".weight")
            shapes |= {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
    tensors = {name: torch.randn(shape).mul_(DUMMY_DEVIATION).bfloat16() for name, shape in shapes.items()}
    folders = {f"adapter-{number}": folder / str(number) for number in range(count)}
    for alpha, own in enumerate(folders.values(), start=rank):  # their scales differ, and so their contents
        own.mkdir()
        (own / ADAPTER_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": alpha}))
        save_file(tensors, own / ADAPTER_WEIGHTS)
    return folders
