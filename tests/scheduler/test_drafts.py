"""Adaptive draft length in speculative decoding."""

from msgspec.structs import replace

from headrace.contract.kv_cache import CostModel
from headrace.contract.sampling import SamplingParams
from headrace.scheduler.spec_length import DraftLength
from tests.scheduler.harness import Harness, capacity, submit
from tests.support.fake_runner import VOCAB, FakeRunner, expected_next, expected_output

# Eight tokens' arithmetic takes as long as reading the weights.
COST = CostModel(token=1e-3, pair=1e-9, sample=1e-3, reading=8e-3)


class Oracle(FakeRunner):
    """Its drafts are all right or all wrong."""

    def draft(self, slot, depth):
        tokens = self.tokens[slot]
        for _ in range(depth):
            tokens.append((expected_next(self.groups, tokens, self.seeds[slot]) + self.wrong(slot)) % VOCAB)
        return tokens[-depth:]


def harness_with(monkeypatch, wrong, slots=8):
    monkeypatch.setattr("tests.scheduler.harness.FakeRunner", Oracle)
    harness = Harness(replace(capacity(pages=400, slots=slots, step_tokens=256, drafts=5), step_drafts=256), cost=COST)
    harness.runner.wrong = wrong
    return harness


def drafts_by_step(harness):
    return [sum(step.samples) - len(step.samples) for step in harness.runner.steps]


def test_drafts_stop_while_they_are_wrong_and_come_back_when_they_are_right(monkeypatch):
    harness = harness_with(monkeypatch, wrong=lambda slot: len(harness.runner.steps) < 200)
    harness.drain(submit(0, [1, 2], 500))
    drafts = drafts_by_step(harness)
    assert drafts[1] > 1 and sum(drafts[20:200]) < 0.15 * 180 and drafts[-5] == 5
    assert harness.tokens(0) == expected_output((None,), [1, 2], SamplingParams(max_new_tokens=500))


def test_only_the_request_with_bad_drafts_goes_without(monkeypatch):
    harness = harness_with(monkeypatch, wrong=lambda slot: slot == 1)
    harness.drain(submit(0, [1, 2], 300), submit(1, [3, 4], 60))
    good, bad = (harness.outputs[index][-1].drafts for index in range(2))
    assert good.accepted == good.proposed > 2 * good.steps
    assert bad.accepted == 0 and bad.proposed < bad.steps / 2


def test_nothing_is_drafted_while_arithmetic_is_the_limit(monkeypatch):
    harness = harness_with(monkeypatch, wrong=lambda slot: False, slots=40)
    harness.drain(*(submit(index, [index], 100 if index == 0 else 10) for index in range(40)))
    drafts = drafts_by_step(harness)
    assert not any(drafts[:10]) and drafts[-3] == 5
    assert not any(step.proposing for step in harness.runner.steps[1:10])


def test_a_costly_drafter_and_a_sparse_model_get_shorter_drafts():
    costs = (COST, replace(COST, draft_share=0.3), replace(COST, reading=0.2, used_share=0.04))
    cheap, dear, sparse = (DraftLength.choose(8, cost, [0.8]).depth for cost in costs)
    assert cheap > dear > sparse == 0
