"""Images whose shapes take another path through a family than most do."""

import pytest
import torch

from headrace.errors import RequestError
from headrace.models.families.llama4_mm import Extent, Llama4Tiling, TileSize
from tests.multimodal.families import CASES
from tests.support.engines import open_engine
from tests.support.vision import ask, picture


def test_mistral3_takes_an_image_of_one_token_and_refuses_one_that_would_shrink_to_none(tmp_path):
    reference = CASES["mistral3"](tmp_path)
    text, images = "[IMG] and [IMG]", [picture(5, 6), picture(70, 41)]
    with open_engine(tmp_path) as engine:
        reply, logprobs = ask(engine, text, images, reference.vocab)
        with pytest.raises(RequestError, match="one side is over 56 times the other"):
            ask(engine, "[IMG]", [picture(500, 2)], reference.vocab)
    torch.testing.assert_close(logprobs, reference.logprobs(text, images, reply["output_ids"])[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("image", "fills", "grid", "size"),
    [  # as transformers' processor has them
        ((10, 17), False, (1, 1), (14, 24)),
        ((10, 17), True, (2, 3), (42, 72)),
        ((24, 24), False, (1, 1), (24, 24)),
        ((25, 24), False, (2, 1), (25, 24)),
        ((25, 24), True, (3, 2), (50, 48)),
        ((200, 200), False, (2, 2), (48, 48)),
        ((1, 300), False, (1, 6), (1, 144)),
    ],
)
def test_llama4_chooses_the_tiles_that_transformers_does(image, fills, grid, size):
    tiling = Llama4Tiling(TileSize(24, 24), max_patches=6, resize_to_max_canvas=fills)
    canvas = tiling.canvas(Extent(*image))
    assert (canvas.height // 24, canvas.width // 24) == grid
    assert tiling.fit(Extent(*image), canvas) == size
