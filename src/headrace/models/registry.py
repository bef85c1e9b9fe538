"""Finds a checkpoint's family by the architecture that its config names."""

from collections.abc import Callable
from typing import Any

import msgspec

from headrace.contract.errors import StartupError
from headrace.layers import Linear, Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder, LanguageModel
from headrace.ops import Ops

Family = Callable[[DecoderConfig, Scope], Decoder]

_FAMILIES: dict[str, tuple[Family, dict[str, Any]]] = {}  # filled at import, and only then


def family(architecture: str, **defaults: Any) -> Callable[[Family], Family]:
    """`defaults` are what transformers assumes for this family where config.json is silent."""

    def register(compose: Family) -> Family:
        _FAMILIES[architecture] = (compose, defaults)
        return compose

    return register


def declare_model(raw_config: dict[str, Any], ops: Ops) -> LanguageModel:
    """A model whose weights are named and sized, but have no memory yet."""
    architecture = next(iter(raw_config.get("architectures") or ()), None)
    if architecture not in _FAMILIES:
        raise StartupError(f"The architecture {architecture} is not supported. These are: {', '.join(_FAMILIES)}.")
    if quantization := raw_config.get("quantization_config"):
        raise StartupError(f"Quantised checkpoints are not supported, and config.json asks for {quantization}.")
    compose, defaults = _FAMILIES[architecture]
    try:
        config = msgspec.convert(defaults | raw_config, DecoderConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not supported: {error}") from None

    scope = Scope(ops)
    decoder = compose(config, scope / "model")
    if config.tie_word_embeddings:
        return LanguageModel(config, decoder, decoder.embedding, scope.declared)
    head = Linear(scope, {"lm_head": config.vocab_size}, config.hidden_size)
    return LanguageModel(config, decoder, head, scope.declared)
