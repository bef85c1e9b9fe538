"""Runs the multimodal encoder on background threads, so that no step waits for it, and caches recent embeddings."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.contract.multimodal import MultiModalData, MultiModalEmbeds, MultiModalItem
from headrace.errors import RequestError

CACHE_BYTES = 1 << 30
LEAST_BYTES = 1 << 20  # the least that a cache entry counts for, which bounds their number
THREADS = 4  # some preprocess while another runs the encoder


class MultiModalEncoderThread:
    """Only the loop's thread calls this."""

    def __init__(self, encode: Callable[[MultiModalData, int], MultiModalEmbeds]) -> None:
        """`encode` takes the data and the number of placeholder tokens that its embeddings must fill."""
        self._encode = encode
        self._threads = ThreadPoolExecutor(THREADS, "headrace-encoder")
        self._cache: OrderedDict[bytes, Future[MultiModalEmbeds]] = OrderedDict()  # least recently used first

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._cache.values())

    def start(self, item: MultiModalItem) -> Future[MultiModalEmbeds]:
        assert item.mm_data is not None
        future = self._cache.pop(item.key, None)
        if future is None or future.cancelled() or (future.done() and future.exception()):
            future = self._threads.submit(self._attempt, item.mm_data, len(item.positions))
        self._cache[item.key] = future
        return future

    def trim(self, budget: int = CACHE_BYTES) -> None:
        """Evicts failures, and the least recently used embeddings beyond `budget` bytes."""
        for key, future in reversed([entry for entry in self._cache.items() if entry[1].done()]):
            failed = future.cancelled() or future.exception()
            if failed or (budget := budget - max(LEAST_BYTES, future.result().nbytes)) < 0:
                del self._cache[key]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _attempt(self, mm_data: MultiModalData, tokens: int) -> MultiModalEmbeds:
        """A future keeps its exception, so raise a fresh one whose traceback holds none of the encoder's tensors."""
        try:
            return self._encode(mm_data, tokens)
        except Exception as error:
            failure = RequestError(str(error), error.status if isinstance(error, RequestError) else 500)
        raise failure
