"""CLIP's text encoder. Its projection is the pooling model's head."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from headrace.layers import MLP, Attention, BiasedLayerNorm, Embedding, Scope
from headrace.models.builders import grouped_attention, pre_norm_decoder, ungated_mlp
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.registry import family
from headrace.ops import Batch

NAMES = {
    r"\.embeddings\.token_embedding\.": ".embed_tokens.",
    r"\.embeddings\.position_embedding\.": ".embed_positions.",
    r"\.encoder\.layers\.": ".layers.",
    r"\.final_layer_norm\.": ".norm.",
    r"\.layer_norm1\.": ".input_layernorm.",
    r"\.layer_norm2\.": ".post_attention_layernorm.",
    r"\.out_proj\.": ".o_proj.",
}


class ClipConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}


def _adapt(checkpoint: Checkpoint, config: ClipConfig) -> None:
    drop(checkpoint, r"model\.embeddings\.position_ids")
    rename(checkpoint, NAMES)


@family(
    "CLIPModel", adapt=_adapt, hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=8,
    max_position_embeddings=77, hidden_act="quick_gelu", rms_norm_eps=1e-5,
)  # fmt: skip
def clip(config: ClipConfig, scope: Scope) -> Decoder:
    """GPT-2, under other names."""

    def attention(scope: Scope, index: int) -> Attention:
        return grouped_attention(config, scope, qkv_bias=True, output_bias=True, rotary=config.rotary(size=0))

    def mlp(scope: Scope, index: int) -> MLP:
        return ungated_mlp(config, scope, "fc1", "fc2", bias=True)

    decoder = pre_norm_decoder(config, scope, attention, mlp, BiasedLayerNorm)
    positions = Embedding(scope.plain, {"embed_positions": config.max_position_embeddings}, config.hidden_size)

    def embed(token_ids: Tensor, batch: Batch) -> Tensor:
        return decoder.embedding.lookup(token_ids).add_(positions.lookup(batch.positions.int()))

    return replace(decoder, embedder=embed)
