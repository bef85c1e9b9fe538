"""Kimi-VL's limits, beyond what every family is tested for."""

import pytest

from headrace import RequestError
from tests.multimodal.families import CASES
from tests.multimodal.families.kimi import PATCH
from tests.support.engines import greedy, open_engine
from tests.support.vision import picture


def test_a_strip_is_served_up_to_the_length_that_the_publisher_allows(tmp_path):
    reference = CASES["kimi-vl"](tmp_path)
    with open_engine(tmp_path) as engine:
        reply = engine.generate(reference.marker, greedy(1), image_data=picture(510 * PATCH, 1))
        assert reply["meta_info"]["prompt_tokens"] == 1 + 255
        with pytest.raises(RequestError, match="512 x 2 patches, and a side may have 511"):
            engine.generate(reference.marker, greedy(1), image_data=picture(510 * PATCH + 1, 1))
