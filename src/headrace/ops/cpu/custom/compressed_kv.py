"""Compressed KV, by `kernels/compressed_kv.c`."""

from typing import TYPE_CHECKING

from torch import Tensor

from headrace.ops.cpu.arguments import cache_of, heads_of, paging_of, rotary_of
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.types import Batch, Norm, PagedCache, RopeCache

if TYPE_CHECKING:
    from headrace.ops.cpu.ops import CpuOps


class CpuCompressedKVOps(CompressedKVOps):
    ops: "CpuOps"

    def rope(
        self, heads: Tensor, rope_cache: RopeCache, norm: Norm | None, batch: Batch, backwards: bool = False
    ) -> None:
        self.ops.call("rope", *heads.shape, *heads_of(heads), *rotary_of(norm, rope_cache), batch.positions, backwards)

    def compress(self, recent: PagedCache, compressed: PagedCache, compression: Compression, batch: Batch) -> None:
        bias, norm, rope_cache = compression
        caches = (*cache_of(recent), *paging_of(compressed, batch))
        self.ops.call("compress_runs", len(batch.positions), bias, *rotary_of(norm, rope_cache), *caches)
