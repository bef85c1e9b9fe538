"""Compressed KV, by `kernels/compressed_kv.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import batch_of, cache_of, heads_of, rotary_of
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.types import Batch, Norm, PagedCache, RopeCache

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuCompressedKVOps(CompressedKVOps):
    ops: "CpuOps"

    def rope(
        self, heads: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch, backwards: bool = False
    ) -> None:
        tokens, num_heads, size = heads.shape
        self.ops.call(
            "rope",
            tokens=tokens,
            heads=num_heads,
            size=size,
            x=heads_of(heads),
            rotary=rotary_of(norm, rope_cache),
            positions=batch.positions,
            backwards=backwards,
        )

    def compress(self, recent: PagedCache, compressed: PagedCache, compression: Compression, batch: Batch) -> None:
        bias, norm, rope_cache = compression
        self.ops.call(
            "compress_runs",
            tokens=len(batch.positions),
            bias=bias,
            rotary=rotary_of(norm, rope_cache),
            recent=cache_of(recent),
            compressed=cache_of(compressed),
            batch=batch_of(batch),
        )
