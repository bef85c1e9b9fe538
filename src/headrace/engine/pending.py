"""Pending requests: not yet schedulable, since they wait for a grammar, the multimodal encoder or remote KV."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.contract.messages import Finish
from headrace.contract.multimodal import Modality, MultiModalEmbeds, MultiModalItem
from headrace.engine.disaggregation.base import KVConnector, KVReady
from headrace.engine.mm_encoder import MultiModalEncoderThread
from headrace.errors import RequestError
from headrace.grammar import GrammarCompiler, Matcher
from headrace.scheduler import Request, RequestStatus, RequestTable

MOST_ENCODED_TOKENS = 1 << 19  # their embeddings take 4 GiB, at a hidden size of 4096 in 16 bits


@dataclass(slots=True)
class PendingRequest:
    request: Request
    kv_ready: KVReady | None = None
    grammar: Future[Any] | None = None
    embeds: Sequence[Future[MultiModalEmbeds]] = ()
    blocker: Future[Any] | None = None  # the next of those to wait for; None until the encoder has room for it

    @property
    def futures(self) -> list[Future[Any]]:
        return [each for each in (self.kv_ready, self.grammar, *self.embeds) if each]


class EncodedRequest(NamedTuple):
    """An unfinished request that the encoder has taken."""

    priority: int
    media: Sequence[MultiModalItem]  # with their raw data


class PendingRequests:
    def __init__(
        self,
        requests: RequestTable,
        compiler: GrammarCompiler,
        encoder: MultiModalEncoderThread | None,
        kv_connector: KVConnector | None,
        most_encoded: int,
    ) -> None:
        """Embeddings are large, so only `most_encoded` unfinished requests hold any, plus those of higher priority."""
        self._requests = requests
        self._compiler = compiler
        self._encoder = encoder
        self._kv_connector = kv_connector
        self._most_encoded = most_encoded
        self._pending: dict[int, PendingRequest] = {}  # by id
        # Two indices of those, so that a step need not look at each: by priority or by blocker, and then by id.
        self._unencoded: dict[int, dict[int, PendingRequest]] = {}
        self._blocked: dict[Future[Any], dict[int, PendingRequest]] = {}
        self._waiters: Counter[Future[Any]] = Counter()
        self._encoded: dict[int, EncodedRequest] = {}  # by id
        self._media_version = 0

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def encoding(self) -> bool:
        """Whether the encoder may be running, if only for a request that has left."""
        return bool(self._encoder and self._encoder.busy)

    @property
    def compiling(self) -> int:
        return sum(not pending.grammar.done() for pending in self._pending.values() if pending.grammar)

    def hold(self, request: Request) -> None:
        self._requests.set_status(request, RequestStatus.PENDING)
        pending = self._pending[request.id] = PendingRequest(request)
        if self._media_version:
            suffix = self._media_version.to_bytes(8)
            request.media = tuple(replace(item, key=item.key + suffix) for item in request.media)
        if self._kv_connector is not None and request.bootstrap:
            pending.kv_ready = self._kv_connector.enter(request)
        if request.media:
            self._unencoded.setdefault(request.priority, {})[request.id] = pending
        else:
            self._start(pending)

    def release(self) -> Iterator[tuple[Request, Matcher | None]]:
        """Yields the requests that are ready, each with its matcher if it has a grammar. Ends those that failed."""
        self._start_encoding()
        for done in [future for future in self._blocked if future.done()]:
            for pending in self._blocked.pop(done).values():
                if blocker := next((future for future in pending.futures if not future.done()), None):
                    self._block(pending, blocker)
                    continue
                del self._pending[pending.request.id]
                self._stop_waiting(pending.futures)
                outcome = self._collect(pending)
                if isinstance(outcome, Finish):
                    self._requests.finish(pending.request, outcome)
                else:
                    yield pending.request, outcome

    def abort(self, request: Request, finish: Finish) -> None:
        pending = self._pending.pop(request.id)
        if pending.blocker is None:
            _remove(self._unencoded, request.priority, request.id)
        else:
            _remove(self._blocked, pending.blocker, request.id)
            self._stop_waiting(pending.futures)
        self._requests.finish(request, finish)

    def forget(self, request_id: int) -> None:
        """Call this when any request has ended."""
        self._encoded.pop(request_id, None)
        if self._kv_connector is not None:
            self._kv_connector.leave(request_id)

    def flush(self) -> None:
        if self._encoder:
            self._encoder.trim(0)

    def invalidate_media(self) -> None:
        """Later requests find nothing that was computed from their items so far: every such cache goes by `key`."""
        self._media_version += 1

    def encode(self, request_id: int) -> list[Future[MultiModalEmbeds]]:
        """Encodes again the items of a request that is no longer pending. Returns nothing if it has finished."""
        encoded = self._encoded.get(request_id)
        if encoded is None or self._encoder is None:
            return []
        return [self._encoder.start(item) for item in encoded.media]

    def encode_held_again(self) -> None:
        for pending in self._pending.values():
            if pending.blocker and pending.embeds:
                old_futures = pending.futures
                _remove(self._blocked, pending.blocker, pending.request.id)
                self._start(pending)
                self._stop_waiting(old_futures)  # after `_start`, or those that it still needs would be cancelled

    def close(self) -> None:
        self._compiler.close()
        if self._encoder:
            self._encoder.close()

    def _start_encoding(self) -> None:
        while self._unencoded:
            priority = max(self._unencoded)
            if not self._can_encode(priority):
                return
            request_id, pending = next(iter(self._unencoded[priority].items()))
            _remove(self._unencoded, priority, request_id)
            self._encoded[request_id] = EncodedRequest(priority, pending.request.media)
            self._start(pending)

    def _can_encode(self, priority: int) -> bool:
        rivals = [each for each in self._encoded.values() if each.priority >= priority]
        if len(rivals) >= self._most_encoded:
            return False
        tokens = {item.key: len(item.positions) for each in rivals for item in each.media}
        return sum(tokens.values()) < MOST_ENCODED_TOKENS

    def _start(self, pending: PendingRequest) -> None:
        request = pending.request
        if request.constraint:
            pending.grammar = self._compiler.start(request.constraint)
        if request.media:
            assert self._encoder is not None
            pending.embeds = [self._encoder.start(item) for item in request.media]
            self._encoder.trim()
        self._waiters.update(pending.futures)
        self._block(pending, pending.futures[0])

    def _block(self, pending: PendingRequest, blocker: Future[Any]) -> None:
        pending.blocker = blocker
        self._blocked.setdefault(blocker, {})[pending.request.id] = pending

    def _stop_waiting(self, futures: Sequence[Future[Any]]) -> None:
        """Cancels those that no other request waits for."""
        for future in futures:
            self._waiters[future] -= 1
            if not self._waiters[future]:
                del self._waiters[future]
                future.cancel()

    def _collect(self, pending: PendingRequest) -> Matcher | Finish | None:
        """Gives the request what it has waited for. Returns its matcher, or the first failure."""
        request, grammar = pending.request, pending.grammar
        if pending.kv_ready:
            attn_dp_rank = pending.kv_ready.result()
            if isinstance(attn_dp_rank, Finish):
                return attn_dp_rank
            request.dp_rank = attn_dp_rank
        if pending.embeds:
            media = with_embeds(request.media, pending.embeds)
            if isinstance(media, Finish):
                return media
            request.media = media
        if grammar is None or request.constraint is None:
            return None
        if error := grammar.exception():
            status = error.status if isinstance(error, RequestError) else 400
            return Finish("abort", f"{request.constraint.field} cannot be used: {error}", status)
        return self._compiler.matcher(grammar.result(), request.sampling.stop_ids)


def _remove(index: dict[Any, dict[int, PendingRequest]], key: object, request_id: int) -> None:
    del index[key][request_id]
    if not index[key]:
        del index[key]


def with_embeds(
    media: Sequence[MultiModalItem], embeds: Sequence[Future[MultiModalEmbeds]]
) -> tuple[MultiModalItem, ...] | Finish:
    """The items with their embeddings attached, or the first failure. The futures must be done."""
    encoded, numbers = [], Counter[Modality]()
    for item, future in zip(media, embeds, strict=True):
        numbers[item.modality] += 1
        if error := future.exception():
            assert isinstance(error, RequestError)
            name = f"{item.modality.capitalize()} {numbers[item.modality]}"
            return Finish("abort", f"{name} could not be encoded: {str(error).rstrip('.')}.", error.status)
        encoded.append(replace(item, mm_data=None, embeds=future.result()))
    return tuple(encoded)
