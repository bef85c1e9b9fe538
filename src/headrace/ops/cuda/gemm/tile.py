"""The tile config of the Triton GEMMs, dense and grouped."""

from typing import NamedTuple

from headrace.ops.cuda.gpu import Gpu

SIDES = (16, 32, 64, 128, 256)
ALLOWED = (SIDES, SIDES, (64, 128, 256, 512), (4, 8), range(1, 17))  # for each field of a tile
LARGEST_STAGE = 96 << 10


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int  # BLOCK_K times the size of an activation
    warps: int
    stages: int

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.block_k_bytes

    def within(self, gpu: Gpu) -> "Tile":
        """With no more stages than shared memory holds. On AMD's GPUs all the float32 sums may pass through it too."""
        tile = self
        while gpu.amd and 4 * tile.block_m * tile.block_n > gpu.shared_bytes:
            tile = tile._replace(block_m=tile.block_m // 2)
        return tile._replace(stages=min(tile.stages, gpu.shared_bytes // tile.stage_bytes))

    def is_valid(self) -> bool:
        allowed = all(size in sizes for size, sizes in zip(self, ALLOWED, strict=True))
        return allowed and self.stage_bytes <= LARGEST_STAGE
