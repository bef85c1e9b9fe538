"""The layers that models are built from. Each declares its weights and its KV cache, and calls `Ops` to compute."""

from headrace.layers.attention.attention import (
    Attention,
    CachedAttention,
    GatedAttention,
    HeadAdjustment,
    HeadLayerNorms,
    KVCacheLayer,
    clipping,
)
from headrace.layers.attention.compressed import CompressedAttention, CompressedIndexer, Compressor, HeadShape
from headrace.layers.attention.cross import CrossAttention
from headrace.layers.attention.gated_deltanet import DeltaShape, GatedDeltaNet
from headrace.layers.attention.indexer import Indexer
from headrace.layers.attention.kv_sharing import KVSharingAttention
from headrace.layers.attention.mla import MLAAttention, MLAShape
from headrace.layers.embedding import Embedding, LMHead
from headrace.layers.hyper_connections import HyperConnection, HyperConnectionShape, HyperHead
from headrace.layers.linear import Linear
from headrace.layers.lora import LoRASelection
from headrace.layers.mlp import MLP, GatedMLP
from headrace.layers.moe import FeedForward, MoE, MoERouter, SharedExperts
from headrace.layers.norm import BiasedLayerNorm, LayerNorm, OffsetRMSNorm, RMSNorm
from headrace.layers.rotary import Rope, Rotary
from headrace.layers.sharding import Shardable
from headrace.layers.weights import MatrixWeight, Scope, Weight

__all__ = [
    "MLP",
    "Attention",
    "BiasedLayerNorm",
    "CachedAttention",
    "CompressedAttention",
    "CompressedIndexer",
    "Compressor",
    "CrossAttention",
    "DeltaShape",
    "Embedding",
    "FeedForward",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "HeadAdjustment",
    "HeadLayerNorms",
    "HeadShape",
    "HyperConnection",
    "HyperConnectionShape",
    "HyperHead",
    "Indexer",
    "KVCacheLayer",
    "KVSharingAttention",
    "LMHead",
    "LayerNorm",
    "Linear",
    "LoRASelection",
    "MLAAttention",
    "MLAShape",
    "MatrixWeight",
    "MoE",
    "MoERouter",
    "OffsetRMSNorm",
    "RMSNorm",
    "Rope",
    "Rotary",
    "Scope",
    "Shardable",
    "SharedExperts",
    "Weight",
    "clipping",
]
