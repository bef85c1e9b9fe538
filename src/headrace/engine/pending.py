"""Pending requests: not yet schedulable, since they wait for a grammar, the multimodal encoder or remote KV."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from headrace.contract.messages import EngineRequest, Finish
from headrace.contract.multimodal import Modality, MultiModalEmbeds, MultiModalItem
from headrace.engine.disaggregation.base import KVConnector, KVReady
from headrace.engine.mm_encoder import MultiModalEncoderThread
from headrace.errors import RequestError
from headrace.grammar import GrammarCompiler, Matcher

MOST_ENCODED_TOKENS = 1 << 19  # their embeddings take 4 GiB, at a hidden size of 4096 in 16 bits


class PendingRequest(NamedTuple):
    request: EngineRequest
    kv_ready: KVReady | None
    grammar: Future[Any] | None = None
    features: Sequence[Future[MultiModalEmbeds]] = ()

    @property
    def waits(self) -> list[Future[Any]]:
        return [each for each in (self.kv_ready, self.grammar, *self.features) if each]


class PendingRequests:
    def __init__(
        self,
        compiler: GrammarCompiler,
        encoder: MultiModalEncoderThread | None,
        kv_connector: KVConnector | None,
        most_encoded: int,
    ) -> None:
        """Embeddings are large, so only `most_encoded` unfinished requests hold any, plus those of higher priority."""
        self._compiler = compiler
        self._encoder = encoder
        self._kv_connector = kv_connector
        self._most_encoded = most_encoded
        self._unencoded: dict[int, dict[int, PendingRequest]] = {}  # by priority, then by id
        self._encoded: dict[int, EngineRequest] = {}  # by id; these still have their raw data
        # By the next future that they wait for, then by id.
        self._held: dict[Future[Any], dict[int, PendingRequest]] = {}
        self._waiters: Counter[Future[Any]] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._unencoded.values())) + sum(map(len, self._held.values()))

    def __iter__(self) -> Iterator[PendingRequest]:
        return (pending for group in (*self._unencoded.values(), *self._held.values()) for pending in group.values())

    @property
    def encoding(self) -> bool:
        """Whether the encoder may be running, if only for a request that has left."""
        return bool(self._encoder and self._encoder.busy)

    @property
    def compiling(self) -> int:
        return sum(not pending.grammar.done() for pending in self if pending.grammar)

    def hold(self, request: EngineRequest) -> None:
        kv_ready = None
        if self._kv_connector is not None and request.bootstrap:
            kv_ready = self._kv_connector.enter(request)
        pending = PendingRequest(request, kv_ready)
        if request.media:
            self._unencoded.setdefault(request.priority, {})[request.id] = pending
        else:
            self._start(pending)

    def drop(self, request_id: int) -> bool:
        for group in self._held.values():
            if pending := group.pop(request_id, None):
                self._leave(pending)
                return True
        for priority, queue in self._unencoded.items():
            if request_id in queue:
                self._unqueue(priority, request_id)
                return True
        return False

    def forget(self, finished: Iterable[int]) -> None:
        for request_id in finished:
            self._encoded.pop(request_id, None)
            if self._kv_connector is not None:
                self._kv_connector.leave(request_id)

    def flush(self) -> None:
        if self._encoder:
            self._encoder.trim(0)

    def encode(self, request_id: int) -> list[Future[MultiModalEmbeds]]:
        """Encodes again the items of a request that is no longer pending. Returns nothing if it has finished."""
        request = self._encoded.get(request_id)
        if request is None or self._encoder is None:
            return []
        return [self._encoder.start(item) for item in request.media]

    def encode_held_again(self) -> None:
        for pending in [pending for group in self._held.values() for pending in group.values() if pending.features]:
            for group in self._held.values():
                group.pop(pending.request.id, None)
            self._start(pending)
            self._leave(pending)  # after `_start`, or futures that both wait for would be cancelled

    def release(self) -> Iterator[tuple[EngineRequest, Matcher | Finish | None]]:
        """Yields the requests that are ready, each with its matcher if it has a grammar, or with why it failed."""
        self._start_encoding()
        for done in [future for future in self._held if future.done()]:
            for pending in self._held.pop(done).values():
                if future := next((each for each in pending.waits if not each.done()), None):
                    self._held.setdefault(future, {})[pending.request.id] = pending
                else:
                    self._leave(pending)
                    yield self._outcome(pending)

    def close(self) -> None:
        self._compiler.close()
        if self._encoder:
            self._encoder.close()

    def _start_encoding(self) -> None:
        while self._unencoded:
            priority = max(self._unencoded)
            if not self._can_encode(priority):
                return
            pending = self._unqueue(priority, next(iter(self._unencoded[priority])))
            self._encoded[pending.request.id] = pending.request
            self._start(pending)

    def _can_encode(self, priority: int) -> bool:
        rivals = [request for request in self._encoded.values() if request.priority >= priority]
        if len(rivals) >= self._most_encoded:
            return False
        tokens = {item.key: len(item.places) for request in rivals for item in request.media}
        return sum(tokens.values()) < MOST_ENCODED_TOKENS

    def _unqueue(self, priority: int, request_id: int) -> PendingRequest:
        pending = self._unencoded[priority].pop(request_id)
        if not self._unencoded[priority]:
            del self._unencoded[priority]
        return pending

    def _start(self, pending: PendingRequest) -> None:
        request = pending.request
        grammar = self._compiler.start(request.constraint) if request.constraint else None
        features = []
        if request.media:
            assert self._encoder is not None
            features = [self._encoder.start(item) for item in request.media]
            self._encoder.trim()
        pending = pending._replace(grammar=grammar, features=features)
        self._waiters.update(pending.waits)
        self._held.setdefault(pending.waits[0], {})[request.id] = pending

    def _leave(self, pending: PendingRequest) -> None:
        for future in pending.waits:
            self._waiters[future] -= 1
            if not self._waiters[future]:
                del self._waiters[future]
                future.cancel()

    def _outcome(self, pending: PendingRequest) -> tuple[EngineRequest, Matcher | Finish | None]:
        request, kv_ready, grammar, features = pending
        if kv_ready:
            if isinstance(attn_dp_rank := kv_ready.result(), Finish):
                return request, attn_dp_rank
            request = replace(request, dp_rank=attn_dp_rank)
        if features:
            if isinstance(media := with_features(request.media, features), Finish):
                return request, media
            request = replace(request, media=media)
        if grammar is None or request.constraint is None:
            return request, None
        if error := grammar.exception():
            status = error.status if isinstance(error, RequestError) else 400
            return request, Finish("abort", f"{request.constraint.field} cannot be used: {error}", status)
        return request, self._compiler.matcher(grammar.result(), request.sampling.stop_ids)


def with_features(
    media: Sequence[MultiModalItem], features: Sequence[Future[MultiModalEmbeds]]
) -> tuple[MultiModalItem, ...] | Finish:
    """The items with their embeddings attached, or the first failure. The futures must be done."""
    encoded, numbers = [], Counter[Modality]()
    for item, future in zip(media, features, strict=True):
        numbers[item.modality] += 1
        if error := future.exception():
            assert isinstance(error, RequestError)
            name = f"{item.modality.capitalize()} {numbers[item.modality]}"
            return Finish("abort", f"{name} could not be encoded: {str(error).rstrip('.')}.", error.status)
        encoded.append(replace(item, upload=None, features=future.result()))
    return tuple(encoded)
