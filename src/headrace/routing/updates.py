"""Keeps out a worker that comes back without the weights and adapters that the others were given meanwhile."""

import math
import time
from collections.abc import Sequence

from starlette.responses import Response

from headrace.routing.broadcast import merge_order_replies, send_order
from headrace.routing.inquiry import Inquiry
from headrace.routing.workers import Worker, WorkerLost
from headrace.server.fingerprint import Fingerprint

FROM_DISK = "/update_weights_from_disk"
WEIGHT_PATHS = frozenset({FROM_DISK, "/update_weights_from_distributed"})
UPDATING = "the others are being updated"
# Workers may differ in whatever no order has set, such as the folders in which their machines keep the model.
CHANGED_BY = {
    FROM_DISK: {"model_path", "weight_version"},
    "/update_weights_from_distributed": {"weight_version"},
    "/update_weight_version": {"weight_version"},
    "/load_lora_adapter": {"adapters"},
    "/unload_lora_adapter": {"adapters"},
}


class Updates:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._changed: set[str] = set()
        self._weights_sent_at = -math.inf
        self._begun = 0
        self._unfinished = 0

    async def order(self, inquiry: Inquiry) -> Response:
        """Whole weights also go to the workers that are behind, which so catch up."""
        workers = [each for each in self._workers if each.healthy or (each.is_behind and inquiry.path == FROM_DISK)]
        if inquiry.path not in CHANGED_BY:
            return merge_order_replies(await send_order(workers, inquiry))
        sent_at = time.monotonic()
        self._begun += 1
        self._unfinished += 1
        try:
            replies = await send_order(workers, inquiry)
        finally:
            self._unfinished -= 1
        if any(reply.status_code == 200 for reply in replies.values()):
            self._changed |= CHANGED_BY[inquiry.path]
            if inquiry.path in WEIGHT_PATHS:
                self._weights_sent_at = max(self._weights_sent_at, sent_at)
        return merge_order_replies(replies)

    async def lag_of(self, worker: Worker) -> str | None:
        """Why it cannot come back yet. If no other is up, it is taken as it is."""
        begun, lag = self._begun, None
        peer = next((each for each in self._workers if each.healthy), None)
        if self._unfinished:
            return UPDATING
        if self._changed and peer:
            try:
                lag = self._difference(await worker.fingerprint(), await peer.fingerprint())
            except WorkerLost:
                return "it cannot yet be compared with the others"
        return lag if self._begun == begun else UPDATING

    def _difference(self, own: Fingerprint | None, theirs: Fingerprint | None) -> str | None:
        if own is None or theirs is None:  # another kind of server
            return None
        advice = "Send it the same orders, or restart it with what the others have"
        if time.monotonic() - own.age < self._weights_sent_at:
            return f"it has missed an update of the weights. {advice}"
        if differing := sorted(name for name in self._changed if own.digests.get(name) != theirs.digests.get(name)):
            return f"it differs from the others in {' and '.join(differing)}. {advice}"
        return None
