import pytest

from headrace.scheduler import Scheduler
from tests.engine.conftest import results_arrive_late  # noqa: F401


@pytest.fixture
def proposals(monkeypatch):
    """Each request's settings, tokens and drafts, whenever it gets drafts."""
    seen, update = [], Scheduler.update_from_output

    def watched(scheduler, batch, result):
        update(scheduler, batch, result)
        requests = (batch.requests[row] for row in result.drafts)
        seen.extend((each.sampling, list(each.tokens), each.spec.drafts) for each in requests if each.finish is None)

    monkeypatch.setattr(Scheduler, "update_from_output", watched)
    return seen
