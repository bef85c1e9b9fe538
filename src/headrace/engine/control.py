"""Dispatches control requests to their handlers, and collects the results."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from headrace.contract.messages import ControlRequest, ControlResponse
from headrace.errors import RequestError

Handler = Callable[[Any], Any]
"""Runs on the loop's thread, with no step in flight unless the call is `read_only`. It returns the call's result, or a
future if the loop should go on meanwhile. A `RequestError` fails the call; any other error kills the engine.
"""


class ControlDispatcher:
    def __init__(self, handlers: Mapping[type, Handler]) -> None:
        self._handlers = handlers  # by the type of the control call
        self._started: dict[int, Future[Any]] = {}

    def __len__(self) -> int:
        return len(self._started)

    def start(self, request: ControlRequest) -> None:
        outcome: Future[Any] = Future()
        try:
            if (handler := self._handlers.get(type(request.call))) is None:
                raise RequestError(f"This engine was not started for {type(request.call).__name__}.")
            if isinstance(result := handler(request.call), Future):
                outcome = result
            else:
                outcome.set_result(result)
        except RequestError as error:
            outcome.set_exception(error)
        self._started[request.id] = outcome

    def finished(self) -> Iterator[ControlResponse]:
        for request_id in [key for key, outcome in self._started.items() if outcome.done()]:
            try:
                yield ControlResponse(request_id, self._started.pop(request_id).result())
            except RequestError as error:
                yield ControlResponse(request_id, error=str(error))
