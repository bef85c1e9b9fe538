"""The table of an engine's unfinished requests, wherever they wait or run, and of the outputs that they have made."""

from collections.abc import Iterator

from headrace.contract.messages import Finish, RequestOutput
from headrace.scheduler.request import Request, RequestStatus


class RequestTable:
    """Only this changes a request's status, so its counts are always right."""

    def __init__(self) -> None:
        self.waiting_tokens = 0  # summed over the requests that `num_waiting` counts
        self._requests: dict[int, Request] = {}  # by id, oldest first
        self._counts = dict.fromkeys(RequestStatus, 0)
        self._outputs: list[RequestOutput] = []

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    @property
    def num_waiting(self) -> int:
        """The requests that do not run, for whatever reason."""
        return len(self._requests) - self._counts[RequestStatus.RUNNING]

    @property
    def num_queued(self) -> int:
        """Those of them that wait only for admission."""
        return self._counts[RequestStatus.WAITING] + self._counts[RequestStatus.PREEMPTED]

    def count(self, status: RequestStatus) -> int:
        return self._counts[status]

    def get(self, request_id: int) -> Request | None:
        return self._requests.get(request_id)

    def with_status(self, *statuses: RequestStatus) -> list[Request]:
        return [request for request in self._requests.values() if request.status in statuses]

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self._tally(request, +1)

    def set_status(self, request: Request, status: RequestStatus) -> None:
        self._tally(request, -1)
        request.status = status
        self._tally(request, +1)

    def finish(self, request: Request, finish: Finish) -> None:
        """Ends a request from outside. Whoever holds it must let go of it too."""
        request.finish = finish
        self.report(request)

    def report(self, request: Request) -> None:
        """Queues what is new in the request as an output. With its last output, it leaves the table."""
        self._outputs.append(request.take_output())
        if request.finish is not None:
            self._tally(request, -1)
            request.status = RequestStatus.FINISHED
            del self._requests[request.id]

    def take_outputs(self) -> list[RequestOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _tally(self, request: Request, sign: int) -> None:
        self._counts[request.status] += sign
        if request.status is not RequestStatus.RUNNING:  # and so its tokens do not change
            self.waiting_tokens += sign * len(request.tokens)
