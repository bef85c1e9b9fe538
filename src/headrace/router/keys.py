"""The router has no key of its own, so it asks a worker about a client's before it reads a body or names a worker."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from starlette.responses import Response

from headrace.router.broadcast import ORDER_PATHS
from headrace.router.request import ProxyRequest
from headrace.router.workers import KEYED_PATH, Worker, WorkerLost
from headrace.server.errors import ANTHROPIC_PATH

ACCEPTED = frozenset({200, 404, 405})  # only these show that the key was looked at, as a 431 does not
REMEMBERED_KEYS = 1024


class Keys:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._accepted: OrderedDict[bytes, None] = OrderedDict()  # digests, the oldest first

    @property
    def are_needed(self) -> bool:
        return any(worker.needs_key for worker in self._workers)

    def admits(self, inquiry: ProxyRequest) -> bool:
        """By what the workers have said so far. Before any has, nobody is admitted."""
        if self.are_needed:
            return _digest(inquiry) in self._accepted
        return any(worker.needs_key is False for worker in self._workers)

    async def ask(self, inquiry: ProxyRequest) -> Response | None:
        """A worker's refusal of the client, if one gives any. Otherwise see `admits`."""
        digest = _digest(inquiry)
        for worker in self._workers:
            if not (worker.needs_key and (worker.healthy or worker.load)):
                continue
            with suppress(WorkerLost):
                reply = await worker.ask(inquiry.get(_probe_path(inquiry.path)))
                if reply.status_code == 401:
                    self._accepted.pop(digest, None)
                if reply.status_code in ACCEPTED:
                    self._accepted[digest] = None
                    if len(self._accepted) > REMEMBERED_KEYS:
                        self._accepted.popitem(last=False)
                    return None
                if reply.status_code < 500:
                    return reply
        return None


def _probe_path(path: str) -> str:
    """One that demands the same key, words its refusal the same way, and does nothing on a GET."""
    if path in ORDER_PATHS:
        return "/abort_request"
    return ANTHROPIC_PATH if path.startswith(ANTHROPIC_PATH) else KEYED_PATH


def _digest(inquiry: ProxyRequest) -> bytes:
    return hashlib.sha256(repr((inquiry.path in ORDER_PATHS, inquiry.key_headers)).encode()).digest()
