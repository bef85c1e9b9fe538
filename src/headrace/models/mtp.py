"""Multi-token prediction (MTP): the registry of the extra layer with which some families predict a further token."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from headrace.layers import Linear, RMSNorm, Scope
from headrace.models.decoder_layers import DecoderLayer


class MTPLayer(NamedTuple):
    token_norm: RMSNorm
    state_norm: RMSNorm
    join: Linear  # eh_proj: projects the concatenation of those two norms' outputs
    layer: DecoderLayer
    final_norm: RMSNorm
    state_first: bool = False


Compose = TypeVar("Compose", bound=Callable[[Any, Scope], MTPLayer])

MTP_LAYERS: dict[str, Callable[[Any, Scope], MTPLayer]] = {}  # filled at import, and only then


def mtp_layer(architecture: str) -> Callable[[Compose], Compose]:
    """Registers a function that builds the MTP layer from the family's config and the root scope."""

    def register(compose: Compose) -> Compose:
        MTP_LAYERS[architecture] = compose
        return compose

    return register
