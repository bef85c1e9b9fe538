"""API key checks: the router has no key, so it asks a worker about a client's before reading a body or naming one."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from starlette.responses import Response

from headrace.router.broadcast import CONTROL_PATHS
from headrace.router.request import ProxyRequest
from headrace.router.workers import KEYED_PATH, RemoteWorker, WorkerLost
from headrace.server.errors import ANTHROPIC_PATH

ACCEPTED = frozenset({200, 404, 405})  # only these show that the key was looked at, as a 431 does not
MAX_CACHED_KEYS = 1024


class Keys:
    def __init__(self, workers: Sequence[RemoteWorker]) -> None:
        self._workers = workers
        self._accepted: OrderedDict[bytes, None] = OrderedDict()  # digests, the oldest first

    @property
    def are_needed(self) -> bool:
        return any(worker.needs_key for worker in self._workers)

    def admits(self, request: ProxyRequest) -> bool:
        """Judges from the workers' earlier answers. Until one has answered, nobody is admitted."""
        if self.are_needed:
            return _digest(request) in self._accepted
        return any(worker.needs_key is False for worker in self._workers)

    async def ask(self, request: ProxyRequest) -> Response | None:
        """Returns a worker's rejection of the client's key, if any. Otherwise see `admits`."""
        digest = _digest(request)
        for worker in self._workers:
            if not (worker.needs_key and (worker.healthy or worker.load)):
                continue
            with suppress(WorkerLost):
                reply = await worker.ask(request.get(_probe_path(request.path)))
                if reply.status_code == 401:
                    self._accepted.pop(digest, None)
                if reply.status_code in ACCEPTED:
                    self._accepted[digest] = None
                    if len(self._accepted) > MAX_CACHED_KEYS:
                        self._accepted.popitem(last=False)
                    return None
                if reply.status_code < 500:
                    return reply
        return None


def _probe_path(path: str) -> str:
    """A route that needs the same key as `path`, has the same error format, and does nothing on a GET."""
    if path in CONTROL_PATHS:
        return "/abort_request"
    return ANTHROPIC_PATH if path.startswith(ANTHROPIC_PATH) else KEYED_PATH


def _digest(request: ProxyRequest) -> bytes:
    return hashlib.sha256(repr((request.path in CONTROL_PATHS, request.key_headers)).encode()).digest()
