"""A tiny Qwen2-VL that the multimodal tests share."""

import pytest

from tests.multimodal.families import CASES


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """Its folder and its reference. The number of an image's tokens follows its shape."""
    folder = tmp_path_factory.mktemp("qwen2_vl")
    return folder, CASES["qwen2_vl"](folder)
