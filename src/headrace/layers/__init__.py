"""The blocks that models are composed of. A block declares its weights and its cache, and calls ops."""

from headrace.layers.attention import Attention
from headrace.layers.blocks import Embedding, GatedMLP, Linear, RMSNorm
from headrace.layers.rotary import Rope
from headrace.layers.weights import MatrixWeight, Scope, Weight

__all__ = ["Attention", "Embedding", "GatedMLP", "Linear", "MatrixWeight", "RMSNorm", "Rope", "Scope", "Weight"]
