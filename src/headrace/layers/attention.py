from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from headrace.contract.cache import CacheSpec
from headrace.layers.blocks import Linear, RMSNorm
from headrace.layers.rotary import Rotary
from headrace.layers.weights import VectorWeight
from headrace.ops import UNSHAPED, Batch, HeadNorm, Ops, PagedCache, Qkv, Rotation, Shaping

Adjustment = Callable[[Qkv, Batch], None]
"""Changes a family's queries, keys or values in place, before they are rotated."""


class CacheReader(ABC):
    """It keeps keys of its own, and meets them with queries."""

    cache: PagedCache  # the runner provides both, once it knows how much memory there is
    rotation: Rotation

    def __init__(self, ops: Ops, spec: CacheSpec, rotary: Rotary) -> None:
        self.ops = ops
        self.spec = spec
        self.rotary = rotary

    @property
    @abstractmethod
    def pair_multiplies(self) -> int:
        """For one query token and one key."""


class CachedAttention(CacheReader):
    """It is called like a `FeedForward`."""

    def __init__(self, qkv: Linear, output: Linear, spec: CacheSpec, rotary: Rotary, scale: float) -> None:
        super().__init__(qkv.ops, spec, rotary)
        self.qkv = qkv
        self.output = output
        self.scale = scale

    @property
    def readers(self) -> list[CacheReader]:
        return [self]

    @abstractmethod
    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor: ...

    def remember(self, x: Tensor, norm: RMSNorm | None, batch: Batch) -> None:
        """Fills the caches, where no output is needed."""
        self(x, norm, None, batch)


class Attention(CachedAttention):
    """Grouped-query attention, with rotary positions unless the rotary's size is 0."""

    def __init__(
        self, qkv: Linear, output: Linear, spec: CacheSpec, rotary: Rotary, *, scale: float | None = None,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None, sinks: VectorWeight | None = None,
        adjustments: Sequence[Adjustment] = (), shaping: Shaping = UNSHAPED,
    ) -> None:  # fmt: skip
        super().__init__(qkv, output, spec, rotary, scale or spec.head_size**-0.5)
        self.head_norms = head_norms
        self.sinks = sinks
        self.adjustments = adjustments
        self.shaping = shaping

    @property
    def pair_multiplies(self) -> int:
        return 2 * self.output.weight.inputs

    def __call__(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x, norm=norm), batch), residual=residual)

    def remember(self, x: Tensor, norm: RMSNorm | None, batch: Batch) -> None:
        self._store(self.qkv(x, norm=norm), batch)

    def attend(self, fused: Tensor, batch: Batch) -> Tensor:
        queries, sinks = self._store(fused, batch), self.sinks.value if self.sinks else None
        return self.ops.attend(queries, self.scale, self.cache, batch, sinks=sinks, shaping=self.shaping)

    def _store(self, fused: Tensor, batch: Batch) -> Tensor:
        """Returns the queries."""
        qkv = self._split(fused)
        for adjust in self.adjustments:
            adjust(qkv, batch)
        return self.ops.rotate_and_store(qkv, self.rotation, self._head_norm(), self.cache, batch)

    def _split(self, fused: Tensor) -> Qkv:
        return Qkv.split(fused, self.spec)

    def _head_norm(self) -> HeadNorm | None:
        if self.head_norms is None:
            return None
        query_norm, key_norm = self.head_norms
        return HeadNorm(query_norm.value.weight, key_norm.value.weight, query_norm.eps)


class GatedAttention(Attention):
    """Each query head is followed by as many gates, whose sigmoids multiply the head's output."""

    def attend(self, fused: Tensor, batch: Batch) -> Tensor:
        mixed = super().attend(fused, batch)
        self.ops.gate(mixed, Qkv.split(fused, self.spec).queries[:, 1::2])
        return mixed

    def _split(self, fused: Tensor) -> Qkv:
        qkv = super()._split(fused)
        return qkv._replace(queries=qkv.queries[:, ::2])


def head_layer_norms(gains: Sequence[VectorWeight], eps: float, biases: Sequence[VectorWeight] = ()) -> Adjustment:
    """A LayerNorm on each head. The queries' weight comes first, then the keys'; each is for one head or for all."""

    def norm(qkv: Qkv, batch: Batch) -> None:
        for index, heads in enumerate((qkv.queries, qkv.keys)):
            size = heads.shape[2]
            normed = functional.layer_norm(heads.float(), (size,), eps=eps).mul_(gains[index].value.view(-1, size))
            heads.copy_(normed.add_(biases[index].value.view(-1, size)) if biases else normed)

    return norm


def clipping(limit: float | None) -> list[Adjustment]:
    if limit is None:
        return []

    def clip(qkv: Qkv, batch: Batch) -> None:
        for part in qkv:
            part.clamp_(-limit, limit)

    return [clip]
