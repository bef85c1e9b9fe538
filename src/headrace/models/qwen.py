from headrace.layers import Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.llama import llama_like
from headrace.models.registry import family

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


@family("Qwen2ForCausalLM", **DEFAULTS)
def qwen2(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with a bias on queries, keys and values."""
    return llama_like(config, scope, windows=_windows(config), qkv_bias=True)


@family("Qwen3ForCausalLM", **DEFAULTS, head_dim=128)
def qwen3(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with an RMS norm on each query and key head."""
    bias = config.attention_bias
    return llama_like(config, scope, windows=_windows(config), qkv_bias=bias, output_bias=bias, head_norm=True)


def _windows(config: DecoderConfig) -> list[int | None]:
    window = config.sliding_window if config.use_sliding_window else None
    if config.layer_types:
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window if index >= config.max_window_layers else None for index in range(config.num_hidden_layers)]
