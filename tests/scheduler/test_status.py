"""A request's status: wherever it waits, it is counted in the load, and an abort ends it."""

from concurrent.futures import Future

import pytest

from headrace.contract.control import ContinueGeneration, PauseGeneration
from headrace.contract.messages import Abort, ControlRequest
from headrace.contract.sampling import Constraint
from headrace.grammar import GrammarCompiler
from headrace.scheduler import RequestStatus
from tests.scheduler.harness import Harness, capacity, submit

STATUSES = {
    0: RequestStatus.PREEMPTED,
    1: RequestStatus.RUNNING,
    2: RequestStatus.WAITING,
    3: RequestStatus.PENDING,
    4: RequestStatus.DEFERRED,
}


@pytest.fixture
def grammar(monkeypatch):
    """Its compilation never ends."""
    future = Future()
    monkeypatch.setattr(GrammarCompiler, "start", lambda *_: future)
    return future


@pytest.fixture
def harness(grammar):
    """A paused engine of one slot, with a request in each of `STATUSES`."""
    harness = Harness(capacity(slots=1), overlap=False)
    harness.step(submit(0, [1] * 10, new_tokens=9))
    harness.step(submit(1, [2] * 20, new_tokens=9, priority=1))
    harness.step(submit(2, [3] * 30), submit(3, [4] * 40, constraint=Constraint("regex", "a", "regex")))
    harness.step(ControlRequest(0, PauseGeneration(mode="in_place")), submit(4, [0] * 50))
    assert {request.id: request.status for request in harness.scheduler.requests} == STATUSES
    return harness


def test_the_load_counts_every_request_that_waits(harness):
    load, generated = harness.scheduler.load(), 2  # by request 0, before it was preempted
    assert (load.running, load.waiting, load.waiting_tokens) == (1, 4, 10 + generated + 30 + 40 + 50)


@pytest.mark.parametrize("aborted", STATUSES, ids=[status.name for status in STATUSES.values()])
def test_an_abort_ends_a_request_once_and_no_other(harness, grammar, aborted):
    harness.step(Abort(aborted), Abort(aborted))
    assert harness.finished == [aborted] and harness.outputs[aborted][-1].finish.reason == "abort"
    assert grammar.cancelled() == (STATUSES[aborted] is RequestStatus.PENDING)

    harness.drain(Abort(3), ControlRequest(1, ContinueGeneration()))
    reasons = {request_id: outputs[-1].finish.reason for request_id, outputs in harness.outputs.items()}
    assert reasons == dict.fromkeys(STATUSES, "length") | {3: "abort", aborted: "abort"}
    load = harness.scheduler.load()
    assert (load.running, load.waiting, load.waiting_tokens, load.used_tokens) == (0, 0, 0, 0)
