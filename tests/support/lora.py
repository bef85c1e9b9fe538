"""LoRA adapters with random weights, made and saved by PEFT."""

import copy
import warnings

import torch
from safetensors.torch import save_file

from headrace.config.hf_config import read_config
from headrace.models import declare_model
from headrace.models.loader.checkpoint import EMBEDDING, HEAD
from headrace.models.lora.buffers import adaptable_matrices
from headrace.ops import ReferenceOps

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(model, folder, seed=0, **settings):
    """Returns a copy of the model with the adapter on it. Alpha is not the rank, so a wrong scale shows."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": PROJECTIONS} | settings)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.08)
        adapted.save_pretrained(folder)
    return adapted.eval()


def save_full_adapter(model_folder, folder, seed):
    """An adapter for every weight that takes LoRA, experts, embedding and LM head too, under Headrace's names."""
    model = declare_model(read_config(model_folder), ReferenceOps(torch.device("meta"), torch.float32))
    shapes = {name: shape for weight in adaptable_matrices(model) for name, shape in weight.shapes.items()}
    shapes |= {EMBEDDING: model.decoder.embedding.weight.shapes[EMBEDDING][::-1], HEAD: model.sizes[:2]}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in shapes.items():
        for half, shape in (("A", (3, inputs)), ("B", (outputs, 3))):
            tensors[name.removesuffix("weight") + f"lora_{half}.weight"] = torch.randn(shape, generator=generator) / 12
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 3, "lora_alpha": 4}')
    return folder
