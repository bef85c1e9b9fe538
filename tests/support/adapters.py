"""Adapters with random factors, made and saved by PEFT."""

import copy
import warnings

import torch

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
