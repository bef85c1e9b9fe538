from torch import Tensor

from headrace.contract.cache import CacheSpec
from headrace.layers.blocks import Linear, RMSNorm
from headrace.layers.rotary import Rope
from headrace.ops import Batch, HeadNorm, PagedCache


class Attention:
    """Causal grouped-query attention with rotary positions."""

    cache: PagedCache  # the runner provides both, once it knows how much memory there is
    angles: Tensor

    def __init__(
        self,
        norm: RMSNorm,
        qkv: Linear,
        output: Linear,
        spec: CacheSpec,
        rope: Rope,
        head_norms: tuple[RMSNorm, RMSNorm] | None,
    ) -> None:
        self.ops = qkv.ops
        self.norm = norm
        self.qkv = qkv
        self.output = output
        self.spec = spec
        self.rope = rope
        self.head_norms = head_norms

    def __call__(self, residual: Tensor, batch: Batch) -> None:
        head_norm = None
        if self.head_norms:
            query_norm, key_norm = self.head_norms
            head_norm = HeadNorm(query_norm.weight.value, key_norm.weight.value, query_norm.eps)
        qkv = self.qkv(residual, norm=self.norm)
        queries = self.ops.rotate_and_store(qkv, self.angles, head_norm, self.cache, batch)
        self.output(self.ops.attend(queries, self.spec.head_size**-0.5, self.cache, batch), residual=residual)
