"""Some families store one more layer, which predicts the token after the next. Their files declare it here."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from headrace.layers import Linear, RMSNorm, Scope
from headrace.models.decoder_layers import DecoderLayer


class MTPLayer(NamedTuple):
    token_norm: RMSNorm
    state_norm: RMSNorm
    join: Linear  # of those two side by side
    layer: DecoderLayer
    final_norm: RMSNorm
    state_first: bool = False


Compose = TypeVar("Compose", bound=Callable[[Any, Scope], MTPLayer])

NEXT_LAYERS: dict[str, Callable[[Any, Scope], MTPLayer]] = {}  # filled at import, and only then


def mtp_layer(architecture: str) -> Callable[[Compose], Compose]:
    """Registers a function of the family's config and the root scope."""

    def register(compose: Compose) -> Compose:
        NEXT_LAYERS[architecture] = compose
        return compose

    return register
