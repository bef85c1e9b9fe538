"""Scheduling under DP attention and PP: the real loop, over a runner whose tokens are hashes of what it reads."""

from collections import defaultdict
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.config.lora import LoRAAdapter
from headrace.contract.dp_attention import DPStep
from headrace.contract.kv_cache import SlidingWindowGroup
from headrace.contract.messages import Abort
from headrace.contract.step import Masks, Step
from headrace.engine import DPExecutor, EngineLoop
from headrace.grammar import GrammarCompiler
from headrace.scheduler import DPScheduler, RequestTable, Scheduler
from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.queue import LOOKAHEAD
from tests.scheduler.harness import capacity, submit
from tests.support.fake_runner import FULL, FakeRunner, expected_output

PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=24)


class StageRunner(FakeRunner):
    """It takes what a step's samples read while the step passes, as the layers of a pipeline would."""

    def __init__(self, capacity):
        super().__init__(capacity)
        self.passing, self.depths = [], []
        self.mask_space = np.zeros((4, 1), np.int32)

    def forward(self, step):
        if step.slots:
            assert not any(
                {slot for slot, count in zip(each.slots, each.samples, strict=True) if count} & {*step.slots}
                for each, _ in self.passing
            )
            super().forward(step)
            self.passing.append((step, super().sample(step, None)))
            self.depths.append(len(self.passing))

    def sample(self, step, masks):
        passed, result = self.passing.pop(0)
        assert passed is step
        return result


class Harness:
    def __init__(self, sizes, attn_dp_size, pp_size, lora_slots=None):
        shared = {"requests": RequestTable(), "lora_slots": lora_slots}
        self.schedulers = [Scheduler(sizes, pp_size=pp_size, **shared) for _ in range(attn_dp_size)]
        self.scheduler = DPScheduler(self.schedulers) if attn_dp_size > 1 else self.schedulers[0]
        self.runners = [StageRunner(sizes) for _ in range(attn_dp_size)]
        self.outputs = defaultdict(list)
        runner = DPExecutor(self.runners) if attn_dp_size > 1 else self.runners[0]
        self.loop = EngineLoop(self.scheduler, runner, GrammarCompiler(None), self.receive)

    def receive(self, outputs):
        for output in outputs.outputs:
            self.outputs[output.id].append(output)

    def step(self, *commands):
        self.loop.step(commands)
        for each in self.schedulers:
            each.cache.audit(allocation.request_pages for allocation in each.running.values())

    def drain(self, *commands):
        self.step(*commands)
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("the schedulers make no progress")

    def tokens(self, request_id):
        return [token for output in self.outputs[request_id] for token in output.tokens]


@settings(deadline=None, max_examples=120)
@given(
    st.integers(1, 3), st.integers(1, 4), st.sampled_from([(FULL,), (FULL, SlidingWindowGroup(6))]), st.integers(0, 2),
    st.lists(st.tuples(PROMPTS, st.integers(1, 12), st.integers(0, 9)), max_size=10),
)  # fmt: skip
def test_each_request_gets_its_own_tokens_whatever_the_layout(attn_dp_size, pp_size, groups, drafts, requests):
    harness = Harness(capacity(groups, pages=12, step_tokens=9, slots=4, drafts=drafts), attn_dp_size, pp_size)
    engine_requests = [submit(index, prompt, new_tokens) for index, (prompt, new_tokens, _) in enumerate(requests)]
    for each, (_, _, steps) in zip(engine_requests, requests, strict=True):
        harness.step(each)
        for _ in range(steps):
            harness.step()
        if steps == 2:
            harness.step(Abort(each.id))
    harness.drain()
    for each, (prompt, _, steps) in zip(engine_requests, requests, strict=True):
        expected, tokens = expected_output(groups, prompt, each.sampling), harness.tokens(each.id)
        assert tokens == (expected[: len(tokens)] if steps == 2 else expected)
    assert harness.scheduler.load().used_tokens == 0


def test_decoding_requests_fill_the_pipeline_in_even_shares():
    harness = Harness(capacity(pages=200), attn_dp_size=1, pp_size=4)
    harness.drain(*(submit(index, [index], 30) for index in range(8)))
    [runner] = harness.runners
    assert set(runner.depths[8:-8]) == {4} and {len(step.slots) for step in runner.steps[8:-8]} == {2}


def test_the_chunks_of_one_prompt_fill_the_pipeline():
    harness = Harness(capacity(step_tokens=8), attn_dp_size=1, pp_size=4)
    harness.drain(submit(0, [1] * 64))
    assert harness.runners[0].depths == [1, 2, 3, 4, 4, 4, 4, 4]


def test_a_request_goes_to_the_dp_rank_with_its_prefix_unless_that_is_much_fuller():
    harness, prefix = Harness(capacity(), attn_dp_size=2, pp_size=1), [1] * 16
    harness.drain(submit(0, prefix, dp_rank=1))
    harness.drain(submit(1, [*prefix, 2]))
    assert not harness.runners[0].steps and harness.outputs[1][-1].cached_tokens == 16
    harness.step(*(submit(index, [*prefix, 2], 9) for index in range(2, 10)))
    assert [len(each.running) for each in harness.schedulers] == [2, 6]


@pytest.mark.parametrize("waits_in", [0, 1])
def test_another_dp_rank_cannot_keep_the_only_lora_slot_for_ever(waits_in):
    lora_slots = LoRASlots(1)
    lora_slots.named = {name: LoRAAdapter(name, False, None) for name in "ab"}
    harness = Harness(capacity(), attn_dp_size=2, pp_size=1, lora_slots=lora_slots)
    for number in range(LOOKAHEAD + 20):
        name, dp_rank = ("b", waits_in) if number == 1 else ("a", 1 - waits_in)
        harness.step(submit(number, [1], new_tokens=5, adapter=name, dp_rank=dp_rank))
        assert number > LOOKAHEAD or not harness.tokens(1)
    assert len(harness.tokens(1)) == 5
    harness.drain()
    assert all(len(harness.tokens(number)) == 5 for number in range(LOOKAHEAD + 20))


def test_requests_that_wait_together_for_a_lora_slot_are_passed_128_times_in_all_and_not_in_turn():
    lora_slots = LoRASlots(1)
    lora_slots.named = {name: LoRAAdapter(name, False, None) for name in "abcd"}
    harness, waiting = Harness(capacity(), attn_dp_size=2, pp_size=1, lora_slots=lora_slots), {1: "b", 2: "c", 3: "d"}
    for number in range(LOOKAHEAD + 50):
        harness.step(
            submit(number, [1], new_tokens=5, adapter=waiting.get(number, "a"), dp_rank=int(number in waiting))
        )
    assert [len(harness.tokens(number)) for number in waiting] == [5, 5, 5]


def test_each_dp_rank_gets_the_masks_of_its_own_samples_in_its_own_buffer():
    samples = [[1, 2], [], [1], [0, 1, 1]]
    steps = [Step(slots=list(range(len(each))), query_lens=each, samples=each, ends=each) for each in samples]
    runners = [Mock(mask_space=np.zeros((3, 1), np.int32)) for _ in steps]
    DPExecutor(runners).sample(DPStep.join(steps), Masks([1, 2, 5], np.array([[11], [12], [15]], np.int32)))

    first, unconstrained, last = (runners[rank].sample.call_args.args[1] for rank in (0, 2, 3))
    assert not runners[1].sample.called and unconstrained is None
    assert (first.samples, runners[0].mask_space.tolist()) == ([1, 2], [[11], [12], [0]])
    assert (last.samples, runners[3].mask_space.tolist()) == ([1], [[15], [0], [0]])
