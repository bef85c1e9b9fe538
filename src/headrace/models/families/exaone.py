"""EXAONE."""

from typing import ClassVar

from headrace.layers import Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.families.llama import llama
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family

NAMES = {
    r"^(transformer\.)?wte\.": "model.embed_tokens.",
    r"^(transformer\.)?h\.": "model.layers.",
    r"^(transformer\.)?ln_f\.": "model.norm.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.attention\.": ".self_attn.",
    r"\.out_proj\.": ".o_proj.",
    r"\.c_fc_0\.": ".gate_proj.",
    r"\.c_fc_1\.": ".up_proj.",
    r"\.c_proj\.": ".down_proj.",
}


class ExaoneConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {
        "num_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    }


def _adapt(checkpoint: Checkpoint, config: ExaoneConfig) -> None:
    rename(checkpoint, NAMES)


@family(
    "ExaoneForCausalLM", adapt=_adapt, max_position_embeddings=4096, num_key_value_heads=8, rms_norm_eps=1e-5,
    rope_theta=5e5,
)  # fmt: skip
def exaone(config: ExaoneConfig, scope: Scope) -> Decoder:
    """EXAONE 3 and 3.5: Llama under other names."""
    return llama(config, scope)
