"""The hierarchical cache: evicted pages are offloaded to the host, and loaded back on a hit."""

import pytest

from headrace.contract.control import FlushCache
from headrace.contract.kv_cache import SlidingWindowGroup
from headrace.contract.messages import ControlRequest
from tests.scheduler.harness import Harness, capacity, host_config, submit
from tests.scheduler.test_policies import prompt
from tests.support.fake_runner import FULL, STATE, expected_output


def with_host_cache(groups=(FULL,), pages=12, host_pages=40, **host_options):
    sizes = capacity(groups, pages)
    return Harness(sizes, host=host_config(sizes, host_pages, **host_options))


def run_in_order(harness, *stems, pages=10):
    for stem in stems:
        harness.drain(submit(len(harness.finished), prompt(stem, pages)))
    return harness.outputs[len(harness.finished) - 1][-1]


@pytest.mark.parametrize("groups", [(FULL,), (FULL, SlidingWindowGroup(6)), (FULL, STATE)])
def test_a_prefix_that_has_left_the_device_is_not_computed_again(groups):
    harness = with_host_cache(groups)
    output = run_in_order(harness, 1, 2, 3, 1)

    assert (output.cached_tokens, output.host_tokens) == (40, 40)
    assert harness.runner.steps[-1].query_lens == [1]
    assert output.tokens == expected_output(groups, prompt(1, 10), submit(0, []).sampling)


def test_only_the_pages_that_the_device_lacks_count_as_the_hosts():
    harness = with_host_cache(pages=16)
    output = run_in_order(harness, 1, 2, 1)  # the second takes the 6 free pages and the last 5 of the first
    assert (output.cached_tokens, output.host_tokens) == (40, 20)


def test_the_host_drops_the_end_of_its_oldest_prefix_first():
    harness = with_host_cache(pages=11, host_pages=16)
    assert run_in_order(harness, 1, 2, 3, 1).cached_tokens == 24


def test_a_page_that_has_come_back_is_not_copied_again_when_it_leaves():
    harness, offloaded = with_host_cache(pages=11), []
    move = harness.runner.move
    harness.runner.move = lambda moves: (offloaded.extend(moves.offloads[0]), move(moves))
    run_in_order(harness, 1, 2, 1, 2, 1)
    assert len(offloaded) == 20


def test_a_flush_empties_the_host_too():
    harness = with_host_cache()
    run_in_order(harness, 1, 2)
    harness.step(ControlRequest(0, FlushCache()))
    assert harness.scheduler.load().host_cached_tokens == 0
    assert run_in_order(harness, 1).cached_tokens == 0


@pytest.mark.parametrize(("others_decode", "instalments"), [(True, [3, 3, 3, 1]), (False, [10])])
def test_a_long_prefix_comes_back_over_several_steps_only_if_others_decode(others_decode, instalments):
    harness, loaded = with_host_cache(pages=20, step_pages=3), []
    run_in_order(harness, 1, 2, 3)
    move = harness.runner.move
    harness.runner.move = lambda moves: (loaded.append(len(moves.loads[0])), move(moves))
    if others_decode:
        harness.step(submit(3, [0], new_tokens=12))
    harness.drain(submit(4, prompt(1, 10)))

    assert list(filter(None, loaded)) == instalments
    assert harness.outputs[4][-1].host_tokens == 40
