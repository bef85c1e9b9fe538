"""BERT, RoBERTa and XLM-RoBERTa."""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import EncoderOnlyAttentionSpec
from headrace.layers import MLP, Attention, BiasedLayerNorm, Embedding, Linear, Scope
from headrace.models.config import Count, DecoderConfig, Size
from headrace.models.decoder import Decoder, unchanged
from headrace.models.decoder_layers import PostNormLayer
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.registry import family
from headrace.ops import Batch

DEFAULTS: dict[str, Any] = {"max_position_embeddings": 512, "hidden_act": "gelu", "rms_norm_eps": 1e-12}


class BertConfig(DecoderConfig, frozen=True, kw_only=True):
    SYNONYMS: ClassVar[dict[str, str]] = {"layer_norm_eps": "rms_norm_eps"}

    type_vocab_size: Size = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_decoder:
            raise ValueError("an encoder with is_decoder is not supported")


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    pad_token_id: Count = 1

    @property
    def positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


class Embeddings:
    def __init__(self, config: BertConfig, scope: Scope, padding_id: int | None) -> None:
        sizes = {
            "word": config.vocab_size,
            "position": config.max_position_embeddings,
            "token_type": config.type_vocab_size,
        }
        self.words, self._positions, self._types = (
            Embedding(scope.plain, {f"{name}_embeddings": rows}, config.hidden_size) for name, rows in sizes.items()
        )
        self._norm = BiasedLayerNorm(scope / "LayerNorm", config.hidden_size, config.rms_norm_eps)
        self._padding_id = padding_id

    def __call__(self, token_ids: Tensor, batch: Batch) -> Tensor:
        positions = batch.positions
        types = torch.zeros_like(token_ids) if batch.token_types is None else batch.token_types
        if self._padding_id is not None:  # RoBERTa: positions start after the padding id, and skip padding tokens
            real = (token_ids != self._padding_id).long()
            before = real.cumsum(0) - real
            firsts = (positions >= 0).cumsum(0) - 1 - positions
            positions = (before - before.index_select(0, firsts) + 1) * real + self._padding_id
        embeddings = self.words.lookup(token_ids).add_(self._types.lookup(types))
        return self._norm(embeddings.add_(self._positions.lookup(positions.int())), in_place=True)


def _adapt(checkpoint: Checkpoint, config: BertConfig) -> None:
    older = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
    rename(checkpoint, {r"^(bert|roberta)\.": "", r"^(?=embeddings\.|encoder\.)": "model.", **older})
    unused = r"cls\.|model\.embeddings\.(position|token_type)_ids"
    drop(checkpoint, unused + (r"|pooler\." if isinstance(config, RobertaConfig) else ""))


@family("BertModel", adapt=_adapt, **DEFAULTS)
def bert(config: BertConfig, scope: Scope) -> Decoder:
    """Learned positions, bidirectional attention, and a LayerNorm after each block."""
    return _encoder(config, scope, None)


@family("RobertaModel", "XLMRobertaModel", adapt=_adapt, **DEFAULTS)
def roberta(config: RobertaConfig, scope: Scope) -> Decoder:
    """BERT, with positions that start after the padding id."""
    return _encoder(config, scope, config.pad_token_id)


def _encoder(config: BertConfig, scope: Scope, padding_id: int | None) -> Decoder:
    hidden, inner = config.hidden_size, config.intermediate_size
    norm, linear = partial(BiasedLayerNorm, size=hidden, eps=config.rms_norm_eps), partial(Linear, bias=True)
    spec = EncoderOnlyAttentionSpec(config.num_attention_heads, config.head_size)

    def layer(scope: Scope) -> PostNormLayer:
        qkv = linear(scope / "attention.self", dict.fromkeys(("query", "key", "value"), hidden), hidden)
        output = linear(scope, {"attention.output.dense": hidden}, hidden)
        up, down = linear(scope, {"intermediate.dense": inner}, hidden), linear(scope, {"output.dense": hidden}, inner)
        return PostNormLayer(
            norm(scope / "attention.output.LayerNorm"),
            Attention(qkv, output, spec, config.rotary(size=0)),
            norm(scope / "output.LayerNorm"),
            MLP(up, down, config.activation),
        )

    embeddings = Embeddings(config, scope / "embeddings", padding_id)
    layers = [layer(scope / "encoder.layer" / index) for index in range(config.num_hidden_layers)]
    return Decoder(embeddings.words, layers, unchanged, embedder=embeddings)
