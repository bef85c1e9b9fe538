from headrace.layers import Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.llama import llama_like
from headrace.models.registry import family


@family("MistralForCausalLM", max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
def mistral(config: DecoderConfig, scope: Scope) -> Decoder:
    """Llama with a sliding window: in every layer, unless the config lists the layers' types."""
    kinds = config.layer_types or ["sliding_attention"] * config.num_hidden_layers
    windows = [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    return llama_like(config, scope, windows=windows)
