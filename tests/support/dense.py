"""Tiny configs of the dense families that are further from Llama."""

from tests.support.moe import LATENT, YARN

UNPADDED = {"pad_token_id": None}  # some families' own lies outside the tiny vocabulary
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 30, "sliding_window": 27, "rms_norm_eps": 0.05}
GEMMA3 = {
    **GEMMA,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 300.0,
        "short_factor": [1 + pair / 7 for pair in range(pairs)],
        "long_factor": [1.5 + 2 * pair for pair in range(pairs)],
    }


DENSE = {
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.5, "final_logit_softcapping": 7.0}),
    "gemma2-uncapped": (
        "gemma2",
        {
            **GEMMA,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "attention_bias": True,
            "hidden_activation": "gelu",
            "tie_word_embeddings": False,
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.22,
            "logits_scaling": 1.5,
            "rms_norm_eps": 0.05,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "arcee": ("arcee", {"head_dim": 20, "attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "command-r": ("cohere", {"logit_scale": 0.7, "layer_norm_eps": 0.05}),
    "command-r-plus": ("cohere", {"logit_scale": 0.7, "use_qk_norm": True, "attention_bias": True}),
    "glm4": ("glm", {**UNPADDED, "head_dim": 20}),
    "glm4-0414": ("glm4", {**UNPADDED, "head_dim": 20, "partial_rotary_factor": 0.6, "attention_bias": False}),
    "phi3-window": ("phi3", {**UNPADDED, "sliding_window": 27}),
    "phi4-mini": (
        "phi3",
        {
            **UNPADDED,
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 170,
            "rope_parameters": longrope(3),
            "sliding_window": 2000,
            "tie_word_embeddings": True,
        },
    ),
    "stablelm": ("stablelm", {"partial_rotary_factor": 0.5, "use_qkv_bias": True, "layer_norm_eps": 0.05}),
    "stablelm-12b": ("stablelm", {"hidden_size": 144, "qk_layernorm": True, "use_parallel_residual": True}),
    "persimmon": ("persimmon", {"layer_norm_eps": 0.05}),
    "persimmon-unnormed": ("persimmon", {"qk_layernorm": False, "hidden_act": "gelu"}),
    "minicpm3": (
        "minicpm3",
        {
            **LATENT,
            "v_head_dim": None,
            "dim_model_base": 50,
            "scale_emb": 3,
            "rms_norm_eps": 0.05,
            "rope_parameters": longrope(6) | {"original_max_position_embeddings": 170},
        },
    ),
    "minicpm3-unscaled": (
        "minicpm3",
        {**LATENT, "q_lora_rank": None, "scale_depth": None, "dim_model_base": None, "mlp_bias": True},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-rescaled": (
        "gpt2",
        {
            "n_inner": 60,
            "activation_function": "relu",
            "layer_norm_epsilon": 0.05,
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
    ),
}
