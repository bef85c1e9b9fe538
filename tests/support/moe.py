"""Tiny configs of the MoE and MLA families."""

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 44}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
}
GROUPS = {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 16.0, "original_max_position_embeddings": 64}
DBRX = {
    "d_model": 72,
    "n_heads": 6,
    "n_layers": 3,
    "max_seq_len": 1024,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 10000.0},
    "ffn_config": {"ffn_hidden_size": 44, "moe_num_experts": 5, "moe_top_k": 2},
}
V4 = {
    **EXPERTS,
    "n_routed_experts": 7,
    "num_key_value_heads": 1,
    "head_dim": 40,
    "qk_rope_head_dim": 12,
    "q_lora_rank": 28,
    "o_groups": 3,
    "o_lora_rank": 10,
    "sliding_window": 19,
    "index_topk": 9,
    "index_head_dim": 20,
    "index_n_heads": 30,
    "swiglu_limit": 1.5,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "compress_rope_theta": 900.0,
    "rope_parameters": YARN,
    "layer_types": ["heavily_compressed_attention", "sliding_attention", "compressed_sparse_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 24},
    "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
}

SPARSE = {
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 27}),
    "qwen2-moe": (
        "qwen2_moe",
        {**EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 60, "mlp_only_layers": [1]},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        {**EXPERTS, "num_experts": 11, "norm_topk_prob": True, "head_dim": 20, "shared_expert_intermediate_size": 0},
    ),
    "olmoe": ("olmoe", {"num_experts": 7, "num_experts_per_tok": 3, "clip_qkv": 1.5}),
    "granite-moe": (
        "granitemoe",
        {
            "num_local_experts": 5,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.22,
            "logits_scaling": 1.5,
            "rms_norm_eps": 0.05,
            "tie_word_embeddings": True,
        },
    ),
    "ernie": ("ernie4_5_moe", {"moe_num_experts": 7, "moe_k": 3, "moe_intermediate_size": 44}),
    "glm": ("glm4_moe", {**EXPERTS, **GROUPS, "head_dim": 20, "use_qk_norm": True, "attention_bias": True}),
    "dbrx": ("dbrx", DBRX),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 7, "head_dim": 20, "sliding_window": 27, "swiglu_limit": 1.5, "rope_parameters": YARN},
    ),
    "llama4": (
        "llama4_text",
        {
            "num_local_experts": 5,
            "head_dim": 20,
            "intermediate_size_mlp": 60,
            "moe_layers": [0, 2],
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 27,
            "floor_scale": 20,
            "attn_scale": 0.5,
        },
    ),
    "deepseek-v2-lite": (
        "deepseek_v2",
        {
            **EXPERTS,
            **LATENT,
            "n_routed_experts": 7,
            "q_lora_rank": None,
            "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek-v2": ("deepseek_v2", {**EXPERTS, **LATENT, **GROUPS, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": (
        "deepseek_v3",
        {**EXPERTS, **LATENT, **GROUPS, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3.2": (
        "deepseek_v32",
        {**EXPERTS, **LATENT, **GROUPS, "index_topk": 29, "index_head_dim": 20, "index_n_heads": 30},
    ),
    "deepseek-v4": ("deepseek_v4", V4),
    "longcat": (
        "longcat_flash",
        {
            **LATENT,
            "num_hidden_layers": 4,
            "head_dim": 12,
            "n_routed_experts": 6,
            "zero_expert_num": 3,
            "moe_topk": 3,
            "expert_ffn_hidden_size": 44,
        },
    ),
}
