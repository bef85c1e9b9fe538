"""Re-encodes the multimodal inputs of paused requests, after a weight update has changed an encoder."""

from concurrent.futures import Future

from headrace.contract.messages import Finish
from headrace.contract.multimodal import MultiModalEmbeds
from headrace.engine.pending import PendingRequests, with_embeds
from headrace.scheduler import Request, RequestStatus, SchedulerInterface


class MultiModalReencoder:
    """Truthy until re-encoding is done; no step may be scheduled meanwhile. Running requests keep their embeddings."""

    def __init__(self, scheduler: SchedulerInterface, pending: PendingRequests) -> None:
        self._scheduler = scheduler
        self._pending = pending
        self._expired = False
        self._futures: dict[Request, list[Future[MultiModalEmbeds]]] = {}

    def __bool__(self) -> bool:
        return self._expired or bool(self._futures)

    def expire(self) -> None:
        self._expired = True

    def advance(self) -> None:
        if self._expired:
            self._expired = False
            self._pending.encode_held_again()
            queued = self._scheduler.requests.with_status(RequestStatus.WAITING, RequestStatus.PREEMPTED)
            self._futures = {each: self._pending.encode(each.id) for each in queued}
        for request, embeds in list(self._futures.items()):
            if any(each.cancelled() for each in embeds):  # along with a pending request that had the same item
                self._futures[request] = self._pending.encode(request.id)
            elif not embeds:  # it has no media, or has finished
                del self._futures[request]
            elif all(each.done() for each in embeds):
                del self._futures[request]
                if isinstance(media := with_embeds(request.media, embeds), Finish):
                    self._scheduler.abort(request, media)
                else:
                    request.media = media
