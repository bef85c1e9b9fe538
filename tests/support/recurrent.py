"""A tiny Qwen3-Next."""

import torch

from tests.support.tiny import save_tiny

QWEN3_NEXT = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 60,
    "mlp_only_layers": [1],
}


def save_recurrent(folder, **config):
    """Some heads forget within a token, and some remember for hundreds, so that a wrong state would show."""
    model = save_tiny(folder, "qwen3_next", **QWEN3_NEXT | config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter += torch.linspace(-6, 2, len(parameter))
            elif name.endswith("norm.weight") and "linear_attn" not in name:
                parameter -= 1  # these norms scale by 1 + weight
    model.save_pretrained(folder)
    return model
