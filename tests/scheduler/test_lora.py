"""LoRA slots: which adapters are on the device, and which requests wait for a slot."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.config.lora import LoRAAdapter
from headrace.contract.messages import Abort
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.queue import LOOKAHEAD
from tests.scheduler.harness import Harness, capacity, submit

NAMES = "abcd"


def harness_with(lora_slots, pinned="", policy="fcfs", **sizes):
    slots = LoRASlots(lora_slots)
    slots.named = {name: LoRAAdapter(name, name in pinned, None) for name in NAMES}
    return Harness(capacity(**sizes), policy, lora_slots=slots)


def paged_in(harness, names):
    for number, name in enumerate(names):
        harness.drain(submit(number, [1, 2], adapter=name))
    return "".join(adapter.digest for step in harness.runner.steps for adapter in step.adapters.values())


def test_the_least_recently_used_adapter_is_evicted():
    assert paged_in(harness_with(2), "abacab") == "abcb"


def test_a_pinned_adapter_is_never_evicted():
    assert paged_in(harness_with(2, pinned="a"), "abcdba") == "abcdb"


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
def test_others_pass_a_request_that_waits_for_a_lora_slot_but_only_so_often(policy):
    harness = harness_with(1, policy=policy)
    harness.step(submit(0, [1], new_tokens=5, adapter="a"), submit(1, [2], adapter="b"))
    for number in range(2, 2 * LOOKAHEAD):
        harness.step(submit(number, [1], new_tokens=5, adapter="a"))
    harness.drain()
    assert 10 < harness.finished.index(1) <= LOOKAHEAD + 1


def test_a_higher_priority_takes_the_lora_slot_of_a_lower_ones_adapter():
    harness = harness_with(1)
    harness.step(submit(0, [1], new_tokens=50, adapter="a"))
    harness.drain(submit(1, [2], adapter="b", priority=1))
    assert harness.finished == [1, 0]


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
@pytest.mark.parametrize(("ahead", "passes"), [(7, True), (LOOKAHEAD - 1, True), (LOOKAHEAD, False)])
def test_requests_waiting_for_lora_reserve_no_slot_and_only_so_many_are_skipped(policy, ahead, passes):
    harness = harness_with(1, policy=policy, slots=8)
    harness.step(submit(0, [1], new_tokens=20, adapter="a"))
    harness.drain(*(submit(2 + number, [2], adapter="b") for number in range(ahead)), submit(1, [3]))
    assert harness.finished[0] == (1 if passes else 0)


def preempted(harness):
    return {number for number, outputs in harness.outputs.items() if outputs[-1].preemptions}


@pytest.mark.parametrize("slots", [5, 8])
def test_none_is_preempted_for_a_lora_slot_that_an_equal_uses_or_that_is_pinned(slots):
    harness = harness_with(2, pinned="c", slots=slots)
    running = [("a", 5), ("a", 0), ("c", 0), (None, 0), (None, 0)]
    harness.step(*(submit(number, [1], 20, adapter=name, priority=rank) for number, (name, rank) in enumerate(running)))
    harness.drain(submit(5, [2], adapter="b", priority=5), submit(6, [3], priority=3))
    assert len(harness.finished) == 7 and not preempted(harness)


@pytest.mark.parametrize("slots", [6, 8])
def test_only_the_users_of_one_outranked_lora_slot_are_preempted(slots):
    harness = harness_with(2, slots=slots)
    running = [("a", 5), ("c", 1), ("c", 1), ("a", 0), (None, 0), (None, 0)]
    harness.step(*(submit(number, [1], 20, adapter=name, priority=rank) for number, (name, rank) in enumerate(running)))
    harness.drain(submit(6, [2], adapter="b", priority=5))
    assert harness.finished[0] == 6 and preempted(harness) == {1, 2}


def test_a_request_behind_one_that_waits_for_lora_still_preempts_for_a_slot():
    harness = harness_with(1, slots=2)
    harness.step(submit(0, [1], 20, adapter="a", priority=5), submit(1, [1], 20))
    harness.drain(submit(2, [2], adapter="b", priority=5), submit(3, [3], priority=5))
    assert harness.finished[0] == 3 and preempted(harness) == {1}


def test_a_lower_priority_does_not_pass_only_to_be_preempted():
    harness = harness_with(1)
    harness.drain(
        submit(0, [1], 9, adapter="a", priority=1), submit(1, [2], adapter="b", priority=1), submit(2, [3], 20)
    )
    assert harness.finished == [0, 1, 2] and not harness.scheduler.load().preemptions


def test_a_request_whose_adapter_was_unloaded_on_its_way_is_refused():
    harness = harness_with(1)
    harness.drain(submit(0, [1], adapter="gone"))
    assert harness.outputs[0][0].finish.status == 400 and not harness.runner.steps


REQUEST = st.tuples(st.sampled_from([None, *NAMES]), st.integers(1, 12), st.integers(0, 1), st.booleans())


@given(st.lists(REQUEST, min_size=1, max_size=20), st.integers(2, 3), st.sampled_from(["fcfs", "lpm"]))
def test_under_preemption_and_aborts_every_row_finds_its_adapter_in_its_slot(requests, lora_slots, policy):
    harness = harness_with(lora_slots, pinned="a", policy=policy, pages=10, step_tokens=8)
    for number, (name, new_tokens, priority, aborts) in enumerate(requests):
        harness.step(
            submit(number, [number] * 5, new_tokens, adapter=name, priority=priority), *[Abort(number - 2)] * aborts
        )
    harness.drain()
    assert len(harness.finished) == len(requests)
    device, new_requests = {0: None}, {}
    for step in harness.runner.steps:
        device |= {lora_slot: adapter.digest for lora_slot, adapter in step.adapters.items()}
        new_requests |= {new.slot: new for new in step.new_requests}
        assert len(device) <= 1 + lora_slots
        assert all(
            device[new_requests[slot].adapter] == requests[new_requests[slot].tokens[0]][0] for slot in step.slots
        )
