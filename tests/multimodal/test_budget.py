"""The host memory that multimodal preprocessing takes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from headrace.contract.multimodal import MultiModalData
from headrace.launch.args.resolve import resolve_flags
from headrace.models.multimodal import open_processor
from headrace.models.multimodal.budget import MemoryBudget
from tests.support.engines import wait_until
from tests.support.vision import file_of


def test_work_waits_for_memory_and_what_exceeds_all_of_it_runs_alone_in_its_turn():
    budget, entered, leave = MemoryBudget(10), [], threading.Event()

    def work(nbytes):
        with budget.reserve(nbytes):
            entered.append(nbytes)
            leave.wait()

    with ThreadPoolExecutor() as threads:
        with budget.reserve(6), budget.reserve(3):
            threads.submit(work, 99)
            wait_until(budget._next.locked)
            threads.submit(work, 1)  # it would fit, but has come later
            early = list(entered)
        wait_until(lambda: entered and budget._next.locked())
        alone = list(entered)
        leave.set()
    assert (early, alone, entered) == ([], [99], [99, 1])


@pytest.mark.parametrize(("size", "decoded"), [((4096, 4096), (4096, 4096)), ((8660, 5773), (2165, 1444))])
def test_only_an_image_beyond_the_ordinary_is_reduced(tiny_qwen, monkeypatch, size, decoded):
    processor = open_processor(resolve_flags({"model_path": str(tiny_qwen[0])}), tiny_qwen[0])
    process, sizes = processor.process, []
    monkeypatch.setattr(
        processor, "process", lambda image, mm_data: sizes.append(image.size) or process(image, mm_data)
    )
    processor.inputs(
        processor.expand_placeholder(MultiModalData("image", file_of(Image.new("L", size), "JPEG")), 0).mm_data
    )
    assert sizes == [decoded, decoded]  # a blank to count its tokens, and then the file
