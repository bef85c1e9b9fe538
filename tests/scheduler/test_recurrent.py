"""A recurrent group has pages only where a request may resume."""

import pytest

from headrace.contract.kv_cache import EngineLimits
from tests.scheduler.harness import Harness, capacity, submit
from tests.scheduler.test_policies import prompt
from tests.support.fake_runner import FULL, STATE, expected_output

HYBRID = (FULL, STATE)


def with_states(states, drafts=0, slots=8):
    return EngineLimits(HYBRID, 300, 4, slots, 128, 1200, drafts, 8, window_pages=states)


def test_a_request_holds_three_states_at_most_however_long_it_is_and_two_as_it_decodes():
    harness = Harness(with_states(40))
    harness.step(submit(0, prompt(1, pages=100), new_tokens=40))
    held = []
    while not harness.scheduler.idle:
        held += [len(allocation.request_pages.held(1)) for allocation in harness.scheduler.running.values()]
        harness.step()
    assert (max(held), max(held[-30:])) == (3, 2)


def test_the_samples_of_a_prompt_wait_one_step_for_its_state_and_hold_up_nobody():
    harness = Harness(with_states(40))
    harness.drain(*(submit(index, prompt(1 + index // 3, pages=5)) for index in range(6)))
    assert [step.query_lens for step in harness.runner.steps] == [[21, 21], [1, 1, 1, 1]]


def test_those_who_wait_for_a_state_keep_their_slots():
    harness = Harness(with_states(40, slots=3))
    harness.drain(*(submit(index, prompt(1 + index // 3, pages=5), new_tokens=5) for index in range(6)))
    assert harness.finished == list(range(6))


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = Harness(with_states(40))
    harness.drain(*(submit(index, [4] * 21 + prompt(index, pages=4)) for index in range(4)))
    assert [step.query_lens for step in harness.runner.steps] == [[38], [18, 18, 18]]


def test_a_prefix_gets_a_state_once_a_second_request_has_forked_there():
    harness = Harness(with_states(40))
    for index in range(3):
        harness.drain(submit(index, [4] * 21 + prompt(index, pages=4)))
    assert [harness.cached(index) for index in range(3)] == [0, 0, 20]


def test_the_ends_of_a_prompt_and_of_its_reply_outlast_the_states_that_others_pass():
    harness = Harness(with_states(10))
    harness.drain(submit(0, prompt(1, pages=5), new_tokens=30))
    harness.drain(submit(1, prompt(2), new_tokens=200))
    harness.drain(submit(2, prompt(1, pages=5) + harness.tokens(0) + [2]), submit(3, [*prompt(1, pages=5), 3]))
    assert (harness.cached(2), harness.cached(3)) == (48, 20)


@pytest.mark.parametrize("groups", [HYBRID, (STATE,)])
def test_the_fewest_states_serve_long_prompts_with_more_drafts_than_they_cover(groups):
    harness = Harness(capacity(groups, pages=200, page_size=1, step_tokens=24, drafts=7, scarce_windows=True))
    submitted = [submit(index, prompt(index, pages=15), new_tokens=30) for index in range(3)]
    harness.drain(*submitted)
    for each in submitted:
        assert harness.tokens(each.id) == expected_output(groups, prompt(each.id, pages=15), each.sampling)
