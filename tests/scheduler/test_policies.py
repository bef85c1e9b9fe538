"""Scheduling policies: chunked prefill, prefix caching, LPM, preemption and priorities."""

import msgspec
import pytest

from headrace.contract.kv_cache import CostModel, SlidingWindowGroup
from headrace.contract.messages import Abort
from headrace.contract.step import Step
from headrace.scheduler.queue import LOOKAHEAD
from tests.scheduler.harness import Harness, capacity, submit
from tests.support.fake_runner import FULL


def prompt(token, pages=2):
    return [token] * (4 * pages + 1)


def test_a_long_prompt_is_chunked_beside_a_running_request():
    harness = Harness(capacity(step_tokens=10))
    harness.step(submit(0, [1, 2], new_tokens=30))
    harness.drain(submit(1, [3] * 20))
    assert [step.query_lens for step in harness.runner.steps[:5]] == [[2], [1, 9], [1, 9], [1, 2], [1]]


def test_a_chunk_shrinks_by_its_cost_only_while_others_decode(monkeypatch):
    monkeypatch.setattr("headrace.scheduler.prefill_budget.STEP_SECONDS", 0.1)

    def chunks(*running):
        harness = Harness(capacity(pages=100, step_tokens=128), cost=CostModel(token=0.001, pair=0.00002))
        harness.step(*running)
        harness.drain(submit(1, [3] * 300))
        return [
            (step.ends[-1] - step.query_lens[-1], step.query_lens[-1]) for step in harness.runner.steps[len(running) :]
        ]

    def seconds(start, count):
        return sum(0.001 + 0.00002 * (position + 0.5) for position in range(start, start + count))

    assert chunks() == [(0, 128), (128, 128), (256, 44)]
    *paced, last = chunks(submit(0, [1], new_tokens=6))[:6]
    assert all(seconds(start, count) <= 0.1 < seconds(start, count + 1) for start, count in paced)
    assert sum(last) == 300


def test_rows_are_grouped_by_the_prefixes_that_save_the_most():
    system, essay, other = [1] * 8, [2] * 40, [3] * 12
    prompts = [system + essay, other, system + essay, [4] * 9, other, system + [0] * 8, other + [1] * 4]
    harness = Harness(capacity(step_tokens=128))
    harness.drain(*(submit(index, [*tokens, index % 5], new_tokens=3) for index, tokens in enumerate(prompts)))
    # Three rows share the system prompt, which would save 16 keys. Two of them share the essay too, which saves 48.
    assert [(each.rows, each.length) for each in harness.runner.steps[1].shared] == [([0, 2], 48), ([1, 4, 6], 12)]


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
def test_a_step_does_not_read_the_prompts_of_those_who_wait(policy, monkeypatch):
    harness = Harness(capacity(pages=40), policy)
    harness.step(submit(0, [1] * 60, new_tokens=60))
    harness.step(*(submit(index, [1] * 60 + [2] * 99) for index in range(1, 9)))
    keys = []
    key = harness.scheduler.cache.tree._key
    monkeypatch.setattr(harness.scheduler.cache.tree, "_key", lambda *arguments: keys.append(0) or key(*arguments))
    for _ in range(20):
        harness.step()
    assert len(harness.scheduler.waiting) == 8
    assert len(keys) == 5  # the running request's new pages


def test_a_step_is_scheduled_before_the_last_ones_outputs_are_processed():
    harness = Harness(capacity())
    harness.step(submit(0, [1], new_tokens=3, report_every=1))
    harness.step()
    assert (len(harness.runner.steps), len(harness.tokens(0))) == (2, 1)
    harness.drain()
    assert len(harness.runner.steps) == 3  # a length stop is known in advance, and wastes no step


def test_a_step_survives_serialisation():
    harness = Harness(capacity())
    harness.drain(submit(0, prompt(1)))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(harness.runner.steps[0]), type=Step) == harness.runner.steps[0]


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = Harness(capacity())
    harness.drain(*(submit(index, [4] * 20 + [index]) for index in range(3)))
    assert [step.query_lens for step in harness.runner.steps] == [[21, 1, 1]]


def test_a_conversation_hits_its_earlier_output_too():
    harness = Harness(capacity())
    harness.drain(submit(0, prompt(1), new_tokens=12))
    harness.drain(submit(1, prompt(1) + harness.tokens(0) + [2]))
    assert harness.cached(1) == 20


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    harness = Harness(capacity(pages=6))
    for index, token in enumerate([1, 2, 1, 3, 1, 2]):  # the fourth needs three pages, and two are free
        harness.drain(submit(index, prompt(token)))
    assert [harness.cached(index) for index in range(6)] == [0, 0, 8, 0, 8, 4]


@pytest.mark.parametrize(("reuse", "salt", "cached"), [(True, "a", 8), (True, "b", 0), (False, "a", 0)])
def test_a_hit_needs_the_cache_on_and_the_same_salt(reuse, salt, cached):
    harness = Harness(capacity(), reuse_prefixes=reuse)
    harness.drain(submit(0, prompt(1), cache_salt="a"))
    harness.drain(submit(1, prompt(1), cache_salt=salt))
    assert harness.cached(1) == cached


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [1, 2, 3]), ("lpm", [3, 2, 1])])
def test_the_policy_orders_admission(policy, order):
    harness = Harness(capacity(slots=1), policy)
    harness.drain(submit(0, prompt(1, pages=4)))
    harness.drain(submit(1, prompt(2)), submit(2, prompt(1, pages=1)), submit(3, prompt(1, pages=3)))
    assert harness.finished[1:] == order


def test_lpm_does_not_starve_a_request_with_no_hit():
    harness = Harness(capacity(slots=1), "lpm")
    harness.drain(submit(0, prompt(1)))
    harness.drain(submit(1, prompt(2)), *(submit(index, prompt(1)) for index in range(2, 3 * LOOKAHEAD)))
    assert harness.finished.index(1) <= LOOKAHEAD + 1


def test_long_prompts_leave_the_last_windows_of_others_in_a_small_pool():
    harness = Harness(capacity(groups=(FULL, SlidingWindowGroup(8)), pages=300, step_tokens=24, scarce_windows=True))
    system = [5] * 100
    prompts = [prompt(1, 40), prompt(2, 40), system + prompt(3, 9), system + prompt(4, 9), prompt(6, 40)]
    for number, tokens in enumerate([*prompts, prompt(1, 41), system + prompt(7, 1)]):
        harness.drain(submit(number, tokens))
    assert (harness.cached(5), harness.cached(6)) == (160, 100)


def test_pages_outside_a_sliding_window_are_freed():
    harness = Harness(capacity(groups=(SlidingWindowGroup(8),), pages=30, step_tokens=8))
    harness.step(*(submit(index, [index] * 30, new_tokens=80) for index in range(4)))
    most = 0
    while not harness.scheduler.idle:
        harness.step()
        most = max(
            [most, *(len(allocation.request_pages.held(0)) for allocation in harness.scheduler.running.values())]
        )
    assert most <= 5  # a window, a chunk, and one for straddling; all of a request would be 28
    assert harness.scheduler.load().preemptions == 0


def test_the_youngest_request_is_the_one_preempted():
    harness = Harness(capacity(pages=8))
    harness.drain(submit(0, [1], new_tokens=24), submit(1, [2], new_tokens=24))
    assert [harness.outputs[index][-1].preemptions for index in range(2)] == [0, 1]


def test_an_aborted_request_keeps_its_slot_until_its_last_step_finishes():
    harness = Harness(capacity(slots=1))
    harness.step(submit(0, [1], new_tokens=50))
    harness.step(Abort(0), submit(1, [2]))
    assert harness.finished == [0] and len(harness.runner.steps) == 1
    harness.drain()
    assert harness.finished == [0, 1]


@pytest.mark.parametrize("limits", [{"slots": 1}, {"pages": 12}])
def test_a_higher_priority_goes_first_and_preempts_for_a_slot_or_pages(limits):
    harness = Harness(capacity(**limits))
    harness.step(submit(0, prompt(1, pages=6), new_tokens=20))
    harness.drain(
        *(submit(index, prompt(index, pages=6), 20, priority=rank) for index, rank in [(2, -1), (3, 1), (4, 5)])
    )
    assert harness.finished == [4, 3, 0, 2]
    assert harness.scheduler.load().preemptions == harness.outputs[0][-1].preemptions == 1
