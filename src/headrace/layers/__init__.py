"""The blocks that models are composed of. A block declares its weights and its cache, and calls ops."""

from headrace.layers.adapters import Selection
from headrace.layers.attention import (
    Attention,
    CachedAttention,
    CacheReader,
    GatedAttention,
    HeadAdjustment,
    HeadLayerNorms,
    clipping,
)
from headrace.layers.blocks import (
    MLP,
    BiasedLayerNorm,
    Embedding,
    GatedMLP,
    LayerNorm,
    Linear,
    OffsetRMSNorm,
    RMSNorm,
    Vocabulary,
)
from headrace.layers.compressed import CompressedAttention, Compressor, HeadShape, HistoryIndexer
from headrace.layers.division import Divisible
from headrace.layers.experts import FeedForward, Mixture, Router, SharedExperts
from headrace.layers.indexer import Indexer
from headrace.layers.latent import LatentAttention, LatentShape
from headrace.layers.recurrent import DeltaShape, GatedDeltaNet
from headrace.layers.rotary import Rope, Rotary
from headrace.layers.streams import Collapse, HyperConnection, StreamShape
from headrace.layers.weights import MatrixWeight, Scope, Weight

__all__ = [
    "MLP",
    "Attention",
    "BiasedLayerNorm",
    "CacheReader",
    "CachedAttention",
    "Collapse",
    "CompressedAttention",
    "Compressor",
    "DeltaShape",
    "Divisible",
    "Embedding",
    "FeedForward",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "HeadAdjustment",
    "HeadLayerNorms",
    "HeadShape",
    "HistoryIndexer",
    "HyperConnection",
    "Indexer",
    "LatentAttention",
    "LatentShape",
    "LayerNorm",
    "Linear",
    "MatrixWeight",
    "Mixture",
    "OffsetRMSNorm",
    "RMSNorm",
    "Rope",
    "Rotary",
    "Router",
    "Scope",
    "Selection",
    "SharedExperts",
    "StreamShape",
    "Vocabulary",
    "Weight",
    "clipping",
]
