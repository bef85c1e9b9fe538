"""gme-Qwen2-VL, an embedder whose publisher's code departs from Qwen2-VL in the sizes and positions of images."""

import math
from typing import Any

from torch import Tensor

from headrace.contract.multimodal import MultiModalData
from headrace.models.multimodal.encoder import MultiModalEncoder
from headrace.models.multimodal.processor import Origin, ProcessedItem, TransformersProcessor

FEWEST_CELLS, MOST_CELLS = 4, 16384  # after the first resizing; a cell is the pixels of one token


class GmeProcessor(TransformersProcessor):
    """An image is resized twice: to whole cells, and then to the config's bounds on its tokens."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        config, images = origin.config(), self.backend.image_processor
        self._cell = images.patch_size * images.merge_size
        images.size.shortest_edge = config.get("min_image_tokens", 256) * self._cell**2
        images.size.longest_edge = config.get("max_image_tokens", 1280) * self._cell**2

    def process(self, content: Any, mm_data: MultiModalData) -> ProcessedItem:
        return super().process(content.resize(_whole_cells(content.size, self._cell)), mm_data)


def _whole_cells(size: tuple[int, int], cell: int) -> list[int]:
    cells = [max(1, round(side / cell)) for side in size]
    if math.prod(cells) < FEWEST_CELLS:
        cells = [math.ceil(side * math.sqrt(FEWEST_CELLS * cell**2 / math.prod(size)) / cell) for side in size]
    elif math.prod(cells) > MOST_CELLS:
        cells = [math.floor(side / math.sqrt(math.prod(size) / (MOST_CELLS * cell**2)) / cell) for side in size]
    return [count * cell for count in cells]


class Gme(MultiModalEncoder):
    """It has no grid: an image's tokens take one position after another, as those of text do."""

    processor_class = GmeProcessor

    def build(self, config: dict[str, Any], tensors: dict[str, Tensor] | None) -> Any:
        return super().build(config | {"architectures": ["Qwen2VLForConditionalGeneration"]}, tensors)
