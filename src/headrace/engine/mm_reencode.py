"""After a tower's weights have changed, encodes anew the media of the requests that were paused meanwhile."""

from collections.abc import Iterable
from concurrent.futures import Future

from headrace.contract.messages import Finish
from headrace.contract.multimodal import MultiModalEmbeds
from headrace.engine.pending import PendingRequests, with_features
from headrace.scheduler import DPScheduler, Request


class MultiModalReencoder:
    """True until that is done, and no step may be planned meanwhile. Requests that hold pages keep their features."""

    def __init__(self, scheduler: DPScheduler, gate: PendingRequests, requests: Iterable[Request]) -> None:
        self._scheduler = scheduler
        self._gate = gate
        self._requests = requests
        self._expired = False
        self._encodings: dict[Request, list[Future[MultiModalEmbeds]]] = {}

    def __bool__(self) -> bool:
        return self._expired or bool(self._encodings)

    def expire(self) -> None:
        self._expired = True

    def advance(self) -> None:
        if self._expired:
            self._expired = False
            self._gate.encode_held_again()
            seated = {request for each in self._scheduler.schedulers for request in each.running}
            self._encodings = {each: self._gate.encode(each.id) for each in self._requests if each not in seated}
        for request, features in list(self._encodings.items()):
            if any(each.cancelled() for each in features):  # with a held request that had the same medium
                self._encodings[request] = self._gate.encode(request.id)
            elif not features:  # it has no media, or has finished
                del self._encodings[request]
            elif all(each.done() for each in features):
                del self._encodings[request]
                if isinstance(media := with_features(request.media, features), Finish):
                    self._scheduler.abort(request.id, media)
                else:
                    request.media = media
