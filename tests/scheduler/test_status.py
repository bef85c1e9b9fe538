"""A request's status: wherever it waits, it is counted in the load, and an abort ends it."""

from concurrent.futures import Future

import pytest

from headrace.contract.control import ContinueGeneration, PauseGeneration
from headrace.contract.messages import Abort, ControlRequest
from headrace.contract.sampling import Constraint
from headrace.grammar import GrammarCompiler
from headrace.scheduler import RequestStatus
from tests.scheduler.rig import Rig, capacity, submit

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
def rig(grammar):
    """A paused engine of one slot, with a request in each of `STATUSES`."""
    rig = Rig(capacity(slots=1), overlap=False)
    rig.step(submit(0, [1] * 10, new_tokens=9))
    rig.step(submit(1, [2] * 20, new_tokens=9, priority=1))
    rig.step(submit(2, [3] * 30), submit(3, [4] * 40, constraint=Constraint("regex", "a", "regex")))
    rig.step(ControlRequest(0, PauseGeneration(mode="in_place")), submit(4, [0] * 50))
    assert {request.id: request.status for request in rig.scheduler.requests} == STATUSES
    return rig


def test_the_load_counts_every_request_that_waits(rig):
    load, generated = rig.scheduler.load(), 2  # by request 0, before it was preempted
    assert (load.running, load.waiting, load.waiting_tokens) == (1, 4, 10 + generated + 30 + 40 + 50)


@pytest.mark.parametrize("aborted", STATUSES, ids=[status.name for status in STATUSES.values()])
def test_an_abort_ends_a_request_once_and_no_other(rig, grammar, aborted):
    rig.step(Abort(aborted), Abort(aborted))
    assert rig.finished == [aborted] and rig.outputs[aborted][-1].finish.reason == "abort"
    assert grammar.cancelled() == (STATUSES[aborted] is RequestStatus.PENDING)

    rig.drain(Abort(3), ControlRequest(1, ContinueGeneration()))
    reasons = {request_id: outputs[-1].finish.reason for request_id, outputs in rig.outputs.items()}
    assert reasons == dict.fromkeys(STATUSES, "length") | {3: "abort", aborted: "abort"}
    load = rig.scheduler.load()
    assert (load.running, load.waiting, load.waiting_tokens, load.used_tokens) == (0, 0, 0, 0)
