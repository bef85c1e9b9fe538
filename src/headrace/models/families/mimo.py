from headrace.layers import Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.families.qwen import DEFAULTS, qwen2
from headrace.models.registry import family


@family("MiMoForCausalLM", **DEFAULTS, num_key_value_heads=32)
def mimo(config: DecoderConfig, scope: Scope) -> Decoder:
    """Qwen2. Its `mtp_layers` predict further tokens, and are dropped like any family's."""
    return qwen2(config, scope)
