"""The cross-attention group under random traffic: each token reads its own items, and every page comes back."""

import random
from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.contract.control import FlushCache
from headrace.contract.cross_attention import EncoderLayout
from headrace.contract.messages import Abort, ControlRequest
from headrace.contract.multimodal import MultiModalEmbeds, MultiModalItem
from tests.scheduler.harness import Harness, capacity, host_config, submit
from tests.support.fake_runner import VOCAB, FakeRunner

ITEMS = {b"a": (9, 0), b"b": (9, 6), b"c": (5, 2), b"d": (8, 4)}  # rows, and how many of them are padding


def expected_rows(media, position):
    """As transformers' mask for Mllama has it."""
    seen = [item for item in media if item.span.start <= position]
    if not seen:
        return [(item.key, row) for item in media for row in range(ITEMS[item.key][0])]
    run = [seen.pop()]
    while seen and seen[-1].span.stop == run[-1].span.start:
        run.append(seen.pop())
    return [(item.key, row) for item in run for row in range(ITEMS[item.key][0] - ITEMS[item.key][1])]


class CrossAttendingRunner(FakeRunner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.media, self.layouts, self.written_rows = {}, {}, 0

    def forward(self, step):
        group, page_size = len(self.groups), self.capacity.page_size
        for write in (each for each in step.page_table_updates if each.group == group):
            assert 0 < min(write.pages) <= max(write.pages) <= self.capacity.cross_pages
            self.tables.update({(group, write.slot, at): page for at, page in enumerate(write.pages, write.first)})
        super().forward(replace(step, page_table_updates=[w for w in step.page_table_updates if w.group < group]))
        for new in step.new_requests:
            self.media[new.slot], self.layouts[new.slot] = new.media, EncoderLayout.of(new.media, page_size)
            for sequence in self.layouts[new.slot].sequences:
                rows = [(key, row) for key, rows in sequence.slices for row in rows]
                for at in range(new.encoder_writes.get(sequence.pages.start, len(rows)), len(rows)):
                    self.memory[self.address(group, new.slot, sequence.pages.start * page_size + at)] = rows[at]
                    self.written_rows += 1
        for slot, count in zip(step.slots, step.query_lens, strict=True):
            for position in range(self.computed[slot] - count, self.computed[slot]):
                [view] = (each for each in self.layouts[slot].views if position in each.positions)
                first = view.first_page * page_size
                seen = [self.memory[self.address(group, slot, first + at)] for at in range(view.length)]
                assert sorted(seen) == sorted(expected_rows(self.media[slot], position))


def encode(item):
    length, padding = ITEMS[item.key]
    future = Future()
    future.set_result(MultiModalEmbeds(vectors=b"", cross_attn_length=length, padding=padding))
    return future


def request(request_id, prompt, items, new_tokens):
    """`items` has the keys by position."""
    media = tuple(MultiModalItem(key, "image", np.int32(at).tobytes(), None) for at, key in sorted(items.items()))
    return submit(request_id, prompt, new_tokens, media=media)


@pytest.fixture
def new_rig(monkeypatch):
    monkeypatch.setattr("tests.scheduler.harness.FakeRunner", CrossAttendingRunner)
    return lambda limits, **options: Harness(limits, encoder=Mock(start=encode, busy=False), **options)


@pytest.mark.parametrize("reuse", [True, False])
def test_each_token_reads_its_own_items_and_every_page_comes_back(new_rig, reuse):
    limits, rng = replace(capacity(pages=11, step_tokens=7, drafts=2), cross_pages=12), random.Random(0)
    harness = new_rig(limits, reuse_prefixes=reuse, host=host_config(limits, 30) if reuse else None)
    for request_id in range(150):
        items = {at: rng.choice(list(ITEMS)) for at in rng.sample([0, 2, 3, 4, 9], rng.randint(1, 3))}
        commands = [request(request_id, [1] * 10 + rng.choices(range(VOCAB), k=5), items, rng.randint(1, 25))]
        if rng.random() < 0.1:
            commands.append(Abort(rng.randrange(request_id + 1)))
        if rng.random() < 0.05:
            commands.append(ControlRequest(0, FlushCache()))
        harness.step(*commands)
        for _ in range(rng.randrange(9)):
            harness.step()
    harness.drain()
    assert sorted(harness.finished) == list(range(150)) and harness.scheduler.load().preemptions > 0
    assert harness.scheduler.cache.cross_attention.pool.available == 12


def test_only_the_evicted_end_of_an_item_is_written_again(new_rig):
    harness = new_rig(replace(capacity(), cross_pages=4))
    for request_id, key in enumerate((b"a", b"d", b"a")):  # 3 pages, then 1 for the real rows of d, which evicts none
        harness.drain(request(request_id, [1, 2, 3], {0: key}, 1))
    assert harness.runner.written_rows == 9 + 4
    harness.drain(request(3, [1, 2, 3], {1: b"c"}, 1))  # 2 pages, which evict that of d and the last of a
    harness.drain(request(4, [1, 2, 3], {0: b"a"}, 1))
    assert harness.runner.written_rows == 9 + 4 + 5 + 1


def test_the_usage_is_that_of_the_cross_attention_pool_when_it_is_the_fullest(new_rig):
    harness = new_rig(replace(capacity(), cross_pages=4))
    harness.step(request(0, [1, 2, 3], {0: b"a"}, 5))  # 3 pages
    assert harness.scheduler.load().usage == 0.75
    harness.drain()
    assert harness.scheduler.load().usage == 0
