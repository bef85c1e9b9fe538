"""PD disaggregation over fake runners, with messages and pages that arrive late, or never."""

import random
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from headrace.contract.control import FlushCache, UpdateVersion
from headrace.contract.kv_cache import SlidingWindowGroup
from headrace.contract.kv_transfer import Bootstrap
from headrace.contract.messages import Abort, ControlRequest
from headrace.contract.sampling import SamplingParams
from headrace.engine import KVReceiver, KVSender
from headrace.engine.disaggregation import base, decode, prefill
from tests.scheduler.harness import Harness, capacity, host_config, submit
from tests.scheduler.test_policies import prompt
from tests.scheduler.test_properties import capacities, check_outcomes, prompt_of, random_request
from tests.support.fake_runner import FULL, STATE, expected_output

TIMEOUT = 300  # steps
FINGERPRINT = {base.WEIGHT_VERSION: "default"}


class FakeChannel:
    connected, address, own_address, port, failure = True, "", "", 0, None

    def __init__(self, inbox, outbox, is_prompt):
        self.inbox, self.outbox, self.is_prompt = inbox, outbox, is_prompt

    def send(self, queue, message):
        self.outbox.append(("peer", message))

    def receive(self):
        while self.inbox and self.is_prompt():
            yield self.inbox.popleft()


class Pair:
    def __init__(self, sizes, patch, host_pages=64, keeps=False, is_prompt=lambda: True, breaks=lambda: False):
        self.now, self.transfers, self.moved = 0, {}, 0
        self.is_prompt, self.breaks = is_prompt, breaks
        for module in (base, prefill, decode):
            patch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        there, back, host = deque(), deque(), host_config(sizes, host_pages, 2, keeps)
        sender = partial(
            KVSender, fingerprint=FINGERPRINT, timeout=TIMEOUT, channel=FakeChannel(there, back, is_prompt), local=True
        )
        receiver = partial(
            KVReceiver, fingerprint=FINGERPRINT, timeout=TIMEOUT, connect=lambda *_: FakeChannel(back, there, is_prompt)
        )
        self.prefill, self.decode = self.harnesses = [
            Harness(sizes, host=host, kv_connector=each) for each in (sender, receiver)
        ]
        for harness in self.harnesses:
            harness.runner.start_transfer = self.start_transfer

    def start_transfer(self, transfer_spec):
        ends = self.transfers.setdefault(transfer_spec.ticket, {})
        ends[transfer_spec.sends] = (transfer_spec.transfer_pages, Future())
        return ends[transfer_spec.sends][1]

    def step(self, prefill=(), decode=()):
        self.now += 1
        self.prefill.step(*prefill)
        self.decode.step(*decode)
        for ticket, ends in list(self.transfers.items()):
            if (len(ends) == 2 and self.is_prompt()) or self.now % TIMEOUT == 0:
                self.end(self.transfers.pop(ticket))

    def end(self, ends):
        failure = "it broke" if len(ends) < 2 or self.breaks() else None
        for group, targets in enumerate(ends[False][0] if False in ends else ()):
            sources = [None] * len(targets) if failure else ends[True][0][group]
            for source, target in zip(sources, targets, strict=True):
                self.decode.runner.host[group, target] = self.prefill.runner.host.get((group, source))
                self.moved += 1
        for _, outcome in ends.values():
            outcome.set_result(failure)

    def drain(self, prefill=(), decode=()):
        """Resteps how many steps that took."""
        start = self.now
        self.step(prefill, decode)
        while any(
            harness.kv_connector or list(harness.scheduler.requests) or not harness.scheduler.idle
            for harness in self.harnesses
        ):
            assert self.now < start + 20_000
            self.step()
        return self.now - start

    def ask(self, *requests):
        return self.drain(*zip(*map(pd_copies, requests), strict=True))


def pd_copies(request, room=None):
    """The prefill server's and the decode server's copies of a request."""
    bootstrap = Bootstrap(
        "", 0, request.id if room is None else room, repr((request.packed_prompt, request.cache_salt))
    )
    request = replace(request, bootstrap=bootstrap)
    return replace(request, sampling=SamplingParams(max_new_tokens=0), extras=None), request


@settings(max_examples=150, deadline=None)
@given(capacities, st.sampled_from([2, 8, 64]), st.booleans(), st.sampled_from([0.3, 1]), st.integers())
def test_every_request_gets_its_own_tokens_and_both_sides_get_their_pages_back(sizes, pages, keeps, promptness, seed):
    rng, submitted, expected, aborted = random.Random(seed), [], [], set()
    with pytest.MonkeyPatch.context() as patch:
        pair = Pair(sizes, patch, pages, keeps, lambda: rng.random() < promptness, lambda: rng.random() < 0.1)
        queues = deque(), deque()
        while len(submitted) < 10 or any(queues):
            if len(submitted) < 10 and rng.random() < 0.4:
                submitted.append(random_request(rng, len(submitted), sizes.context, list(map(prompt_of, submitted))))
                expected.append(expected_output(sizes.groups, prompt_of(submitted[-1]), submitted[-1].sampling))
                for queue, copy in zip(queues, pd_copies(submitted[-1]), strict=True):
                    queue.append(copy)
            if submitted and rng.random() < 0.05:
                rng.choice(queues).append(Abort(victim := rng.choice(submitted).id))
                aborted.add(victim)
            if rng.random() < 0.02:
                rng.choice(queues).append(ControlRequest(0, FlushCache()))
            pair.step(*([queue.popleft()] if queue and rng.random() < 0.7 else [] for queue in queues))
        pair.drain()

    check_outcomes(pair.decode, submitted, expected, aborted)
    assert sorted(pair.prefill.finished) == list(range(len(submitted)))
    load = pair.prefill.scheduler.load()
    assert load.used_tokens == load.host_used_tokens == 0


@pytest.mark.parametrize(("groups", "moved"), [((FULL,), 10), ((FULL, SlidingWindowGroup(6)), 12), ((FULL, STATE), 11)])
def test_the_decode_side_computes_only_what_follows_the_last_full_page(monkeypatch, groups, moved):
    pair = Pair(capacity(groups), monkeypatch)
    pair.ask(submit(0, prompt(1, pages=10)))

    assert [step.query_lens for step in pair.decode.runner.steps] == [[1]]
    assert (pair.decode.cached(0), pair.moved) == (40, moved)
    assert [harness.scheduler.load().host_cached_tokens for harness in pair.harnesses] == [0, 0]


def test_only_the_pages_that_the_decode_side_lacks_move_and_none_is_computed_if_it_lacks_none(monkeypatch):
    pair = Pair(capacity(), monkeypatch)
    pair.decode.drain(submit(0, prompt(1, pages=10)[:25]))
    pair.ask(submit(1, prompt(1, pages=10)))
    assert (pair.decode.cached(1), pair.moved) == (40, 4)

    pair.decode.drain(submit(2, prompt(2, pages=10)))
    steps = len(pair.prefill.runner.steps)
    assert pair.ask(submit(3, prompt(2, pages=10))) < 10
    assert (pair.decode.cached(3), pair.moved, len(pair.prefill.runner.steps)) == (40, 4, steps)


def test_the_samples_of_a_prompt_share_one_transfer(monkeypatch):
    pair = Pair(capacity(), monkeypatch)
    pair.drain(*zip(*(pd_copies(submit(index, prompt(1, pages=10)), room=7) for index in range(3)), strict=True))
    assert ([pair.decode.cached(index) for index in range(3)], pair.moved) == ([40] * 3, 10)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("steps", range(7))
def test_an_abort_at_any_moment_frees_both_sides_long_before_the_timeout(monkeypatch, side, steps):
    pair = Pair(capacity(step_tokens=16), monkeypatch)
    pair.step(*([copy] for copy in pd_copies(submit(0, prompt(1, pages=10), new_tokens=5))))
    for _ in range(steps):
        pair.step()
    assert pair.drain(*([Abort(0)] * (index == side) for index in range(2))) < 30
    assert pair.prefill.finished == pair.decode.finished == [0]


@pytest.mark.parametrize("side", [0, 1])
def test_a_side_whose_peer_never_comes_goes_on_after_the_timeout(monkeypatch, side):
    pair = Pair(capacity(), monkeypatch)
    pair.step(*([copy] * (index == side) for index, copy in enumerate(pd_copies(submit(0, prompt(1, pages=10))))))
    while not pair.harnesses[side].finished:
        pair.step()
    assert TIMEOUT < pair.now < TIMEOUT + 10
    assert pair.harnesses[side].outputs[0][-1].finish.reason == ("abort", "length")[side]


def test_no_page_of_another_weight_version_is_taken(monkeypatch):
    pair = Pair(capacity(), monkeypatch)
    pair.step([ControlRequest(0, UpdateVersion(new_version="new"))])
    assert pair.ask(submit(0, prompt(1, pages=10))) < 10
    assert pair.decode.cached(0) == 0
    assert "differ in weight version" in pair.prefill.outputs[0][-1].finish.message

    pair.step([], [ControlRequest(0, UpdateVersion(new_version="new"))])
    pair.ask(submit(1, prompt(2, pages=10)))
    assert pair.decode.cached(1) == 40


def test_pages_that_were_asked_for_before_a_flush_are_dropped(monkeypatch):
    pair = Pair(capacity(), monkeypatch)
    pair.step(*([copy] for copy in pd_copies(submit(0, prompt(1, pages=10)))))
    pair.decode.scheduler.cache.flush()  # as an update of weights does during a pause
    pair.drain()
    assert (pair.moved, pair.decode.cached(0)) == (10, 0)
