"""Turns uploads into features beside the loop, so that no step waits for a tower, and keeps the recent ones."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.contract.multimodal import MultiModalData, MultiModalEmbeds, MultiModalItem
from headrace.errors import RequestError

CACHE_BYTES = 1 << 30
LEAST_BYTES = 1 << 20  # that an entry counts for, which bounds their number
THREADS = 4  # some prepare their pixels while another has the tower


class MultiModalEncoderThread:
    """Only the loop's thread calls this."""

    def __init__(self, encode: Callable[[MultiModalData, int], MultiModalEmbeds]) -> None:
        """`encode` is told how many tokens the features must fill."""
        self._encode = encode
        self._threads = ThreadPoolExecutor(THREADS, "headrace-encoder")
        self._known: OrderedDict[bytes, Future[MultiModalEmbeds]] = OrderedDict()  # least recently used first

    @property
    def busy(self) -> bool:
        return not all(known.done() for known in self._known.values())

    def start(self, mm_item: MultiModalItem) -> Future[MultiModalEmbeds]:
        assert mm_item.upload is not None
        known = self._known.pop(mm_item.key, None)
        if known is None or known.cancelled() or (known.done() and known.exception()):
            known = self._threads.submit(self._attempt, mm_item.upload, len(mm_item.places))
        self._known[mm_item.key] = known
        return known

    def trim(self, room: int = CACHE_BYTES) -> None:
        """Forgets failures, and the oldest features beyond so many bytes."""
        for key, known in reversed([entry for entry in self._known.items() if entry[1].done()]):
            failed = known.cancelled() or known.exception()
            if failed or (room := room - max(LEAST_BYTES, known.result().nbytes)) < 0:
                del self._known[key]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _attempt(self, upload: MultiModalData, tokens: int) -> MultiModalEmbeds:
        """A future keeps its error, so that must not be one whose traceback holds the tower's tensors."""
        try:
            return self._encode(upload, tokens)
        except Exception as error:
            failure = RequestError(str(error), error.status if isinstance(error, RequestError) else 500)
        raise failure
