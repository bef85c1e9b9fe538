"""Weight update tracking: keeps out a worker that returns without the weights, LoRAs or pauses given to the others."""

import math
import time
from collections.abc import Sequence

from starlette.responses import Response

from headrace.router.broadcast import broadcast_control, merge_control_responses
from headrace.router.request import ProxyRequest
from headrace.router.workers import RemoteWorker, WorkerLost
from headrace.server.sglang.fingerprint import FINGERPRINT_PATH, Fingerprint

FROM_DISK = "/update_weights_from_disk"
FROM_TRAINER = "/update_weights_from_distributed"
UPDATING = "the others are being updated"
ADVICE = "Send it the same control requests, or restart it with what the others have"
# Workers may differ in whatever no control request has set, such as the folders in which their nodes keep the model.
CHANGED_BY = {
    FROM_DISK: {"model_path", "weight_version"},
    FROM_TRAINER: {"weight_version"},
    "/update_weight_version": {"weight_version"},
    "/load_lora_adapter": {"adapters"},
    "/unload_lora_adapter": {"adapters"},
    "/pause_generation": {"state"},
    "/continue_generation": {"state"},
    "/release_memory_occupation": {"state"},
    "/resume_memory_occupation": {"state"},
}


class Updates:
    def __init__(self, workers: Sequence[RemoteWorker]) -> None:
        self._workers = workers
        self._fingerprint_request: ProxyRequest | None = None  # with the API key of the last update
        self._changed: set[str] = set()
        self._weights_sent_at = -math.inf
        self._weights_are_unnamed = False  # a trainer has sent them with no version, so no restart can show them
        self._begun = 0
        self._unfinished = 0

    async def broadcast(self, request: ProxyRequest) -> Response:
        """An update from disk also goes to the workers that are behind, so that they catch up."""
        workers = [each for each in self._workers if each.healthy or (each.is_behind and request.path == FROM_DISK)]
        if request.path not in CHANGED_BY:
            return merge_control_responses(await broadcast_control(workers, request))
        sent_at = time.monotonic()
        self._begun += 1
        self._unfinished += 1
        try:
            replies = await broadcast_control(workers, request)
        finally:
            self._unfinished -= 1
        if any(reply.status_code == 200 for reply in replies.values()):
            self._record(request, sent_at)
        return merge_control_responses(replies)

    async def lag_of(self, worker: RemoteWorker) -> str | None:
        """Why it cannot come back yet. If no other is up, or can be asked what it has, it is taken as it is."""
        begun, lag = self._begun, None
        peer = next((each for each in self._workers if each.healthy), None)
        if self._unfinished:
            return UPDATING
        if self._fingerprint_request and peer:
            try:
                if theirs := await peer.fingerprint(self._fingerprint_request):
                    lag = self._difference(await worker.fingerprint(self._fingerprint_request), theirs)
            except WorkerLost:
                return "it cannot yet be compared with the others"
        return lag if self._begun == begun else UPDATING

    def _record(self, request: ProxyRequest, sent_at: float) -> None:
        self._fingerprint_request = ProxyRequest("GET", FINGERPRINT_PATH, FINGERPRINT_PATH, request.key_headers)
        self._changed |= CHANGED_BY[request.path]
        if request.path in (FROM_DISK, FROM_TRAINER):
            self._weights_sent_at = max(self._weights_sent_at, sent_at)
        if request.path == FROM_TRAINER:
            self._changed.discard("model_path")  # the weights are no longer that folder's
            self._weights_are_unnamed = request.value("weight_version", str) is None
        elif "weight_version" in CHANGED_BY[request.path]:
            self._weights_are_unnamed = False

    def _difference(self, own: Fingerprint | None, theirs: Fingerprint) -> str | None:
        if own is None:
            return "it does not tell what weights it has. It needs the others' keys, and their version of Headrace"
        if time.monotonic() - own.age < self._weights_sent_at:
            return f"it has missed an update of the weights. {ADVICE}"
        if self._weights_are_unnamed and not own.is_updated:
            return f"it has restarted since a trainer sent weights with no weight_version. Send it {FROM_DISK}"
        for name in sorted(self._changed):
            if own.names.get(name) != theirs.names.get(name):
                return f"its {name} is {own.names.get(name)!r}, and not {theirs.names.get(name)!r}. {ADVICE}"
        return None
