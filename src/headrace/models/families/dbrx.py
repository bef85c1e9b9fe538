"""DBRX."""

from typing import Any, ClassVar

from headrace.errors import StartupError
from headrace.layers import Attention, LayerNorm, Scope, clipping
from headrace.models.builders import fused_attention, pre_norm_decoder, softmax_moe
from headrace.models.config import MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename, split, transpose
from headrace.models.registry import family

NAMES = {
    r"^transformer\.": "model.",
    r"\.wte\.": ".embed_tokens.",
    r"\.norm_f\.": ".norm.",
    r"\.blocks\.": ".layers.",
    r"norm_attn_norm\.norm_1": "input_layernorm",
    r"norm_attn_norm\.norm_2": "post_attention_layernorm",
    r"norm_attn_norm\.attn": "self_attn",
    r"ffn\.router\.layer": "mlp.gate",
    r"\.ffn\.": ".mlp.",
}
PROJECTIONS = {"w1": "gate_proj", "v1": "up_proj", "w2": "down_proj"}


class DbrxConfig(MoEConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {
        "d_model": "hidden_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "max_seq_len": "max_position_embeddings",
        "attn_config.kv_n_heads": "num_key_value_heads",
        "attn_config.clip_qkv": "clip_qkv",
        "attn_config.rope_theta": "rope_theta",
        "ffn_config.ffn_hidden_size": "intermediate_size",
        "ffn_config.ffn_act_fn.name": "hidden_act",
        "ffn_config.moe_num_experts": "num_experts",
        "ffn_config.moe_top_k": "num_experts_per_tok",
    }

    clip_qkv: float | None = None
    ffn_config: dict[str, Any]


def _adapt(checkpoint: Checkpoint, config: DbrxConfig) -> None:
    """The checkpoint stores each projection of all experts as one matrix of [experts * inner, hidden]."""
    rename(checkpoint, NAMES)
    for name in list(checkpoint.tensors):
        stem, _, projection = name.rpartition(".mlp.")
        if stem.endswith("experts") and projection in PROJECTIONS:
            experts = split(checkpoint.tensors.pop(name), config.num_experts, (config.expert_size, config.hidden_size))
            for index, expert in enumerate(map(transpose, experts) if projection == "w2" else experts):
                checkpoint.tensors[f"{stem}.{index}.{PROJECTIONS[projection]}.weight"] = expert


@family("DbrxForCausalLM", adapt=_adapt, max_position_embeddings=2048, num_key_value_heads=1, rms_norm_eps=1e-5)
def dbrx(config: DbrxConfig, scope: Scope) -> Decoder:
    """Mixtral with LayerNorm, and a fused QKV projection whose output is clipped."""
    if (power := config.ffn_config.get("moe_normalize_expert_weights", 1)) not in (None, 1):
        raise StartupError(f"config.json sets moe_normalize_expert_weights to {power}, and only 1 is supported.")

    def attention(scope: Scope, index: int) -> Attention:
        return fused_attention(config, scope, "Wqkv", "out_proj", adjustments=clipping(config.clip_qkv))

    return pre_norm_decoder(
        config, scope, attention, lambda scope, _: softmax_moe(config, scope, normalizes=power == 1), LayerNorm
    )
