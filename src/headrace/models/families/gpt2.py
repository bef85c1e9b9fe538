"""GPT-2."""

import re
from dataclasses import replace
from typing import ClassVar

from msgspec import structs
from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.layers import MLP, Attention, BiasedLayerNorm, Embedding, Linear, Scope
from headrace.models.builders import pre_norm_decoder, ungated_mlp
from headrace.models.config import Count, DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename, transpose
from headrace.models.registry import family
from headrace.ops import Batch

NAMES = {
    r"^transformer\.": "",
    r"^wte\.": "model.embed_tokens.",
    r"^wpe\.": "model.embed_positions.",
    r"^h\.": "model.layers.",
    r"^ln_f\.": "model.norm.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
}
TRANSPOSED = re.compile(r".*\.c_(attn|proj|fc)\.weight")


class Gpt2Config(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    }

    intermediate_size: Count = 0  # unused: the config has `n_inner` instead
    n_inner: Size | None = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.add_cross_attention:
            raise ValueError("add_cross_attention is not supported")


def _adapt(checkpoint: Checkpoint, config: Gpt2Config) -> None:
    drop(checkpoint, r".*\.attn\.(masked_)?bias$")  # the causal mask, which older checkpoints store
    rename(checkpoint, NAMES)
    for name in filter(TRANSPOSED.fullmatch, checkpoint.tensors):
        checkpoint.tensors[name] = transpose(checkpoint.tensors[name])


@family(
    "GPT2LMHeadModel", "GPT2Model", adapt=_adapt, max_position_embeddings=1024, hidden_act="gelu_new",
    rms_norm_eps=1e-5, tie_word_embeddings=True,
)  # fmt: skip
def gpt2(config: Gpt2Config, scope: Scope) -> Decoder:
    """Learned positions, LayerNorm, an ungated MLP and biases everywhere."""
    hidden, spec = config.hidden_size, FullAttentionSpec(config.num_attention_heads, config.head_size)
    config = structs.replace(config, intermediate_size=config.n_inner or 4 * hidden)

    def attention(scope: Scope, index: int) -> Attention:
        scale = config.head_size**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        qkv = Linear(scope, {"c_attn": 3 * hidden}, hidden, bias=True)
        output = Linear(scope, {"c_proj": hidden}, hidden, bias=True)
        return Attention(qkv, output, spec, config.rotary(size=0), scale=scale)

    def mlp(scope: Scope, index: int) -> MLP:
        return ungated_mlp(config, scope, "c_fc", "c_proj", bias=True)

    decoder = pre_norm_decoder(config, scope, attention, mlp, BiasedLayerNorm)
    positions = Embedding(scope.plain, {"embed_positions": config.max_position_embeddings}, hidden)

    def embed(token_ids: Tensor, batch: Batch) -> Tensor:
        return decoder.embedding.lookup(token_ids).add_(positions.lookup(batch.positions.int()))

    return replace(decoder, embedder=embed)
