"""Holds back requests that are not ready to be scheduled: for their grammar, their media, or another server."""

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

MOST_ENCODED_TOKENS = 1 << 19  # their features take 4 GiB, at a hidden size of 4096 in 16 bits


class PendingRequest(NamedTuple):
    submit: EngineRequest
    verdict: KVReady | None
    grammar: Future[Any] | None = None
    features: Sequence[Future[MultiModalEmbeds]] = ()

    @property
    def waits(self) -> list[Future[Any]]:
        return [each for each in (self.verdict, self.grammar, *self.features) if each]


class PendingRequests:
    def __init__(
        self,
        compiler: GrammarCompiler,
        encoder: MultiModalEncoderThread | None,
        kv_connector: KVConnector | None,
        most_encoded: int,
    ) -> None:
        """Features are large, so only `most_encoded` unfinished requests have theirs, and any that outrank them."""
        self._compiler = compiler
        self._encoder = encoder
        self._kv_connector = kv_connector
        self._most_encoded = most_encoded
        self._unencoded: dict[int, dict[int, PendingRequest]] = {}  # by priority, then by id
        self._encoded: dict[int, EngineRequest] = {}  # by id, and with their uploads
        self._held: dict[
            Future[Any], dict[int, PendingRequest]
        ] = {}  # by the next thing that they wait for, then by id
        self._waiters: Counter[Future[Any]] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._unencoded.values())) + sum(map(len, self._held.values()))

    def __iter__(self) -> Iterator[PendingRequest]:
        return (held for group in (*self._unencoded.values(), *self._held.values()) for held in group.values())

    @property
    def encoding(self) -> bool:
        """A tower may be running, if only for a request that has left."""
        return bool(self._encoder and self._encoder.busy)

    @property
    def compiling(self) -> int:
        return sum(not held.grammar.done() for held in self if held.grammar)

    def hold(self, submit: EngineRequest) -> None:
        held = PendingRequest(
            submit, self._kv_connector.enter(submit) if self._kv_connector is not None and submit.bootstrap else None
        )
        if submit.media:
            self._unencoded.setdefault(submit.priority, {})[submit.id] = held
        else:
            self._start(held)

    def drop(self, request_id: int) -> bool:
        for group in self._held.values():
            if held := group.pop(request_id, None):
                self._leave(held)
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
        """The media of a request that has left the gate, once more. Nothing, if it has finished."""
        submit = self._encoded.get(request_id)
        if submit is None or self._encoder is None:
            return []
        return [self._encoder.start(mm_item) for mm_item in submit.media]

    def encode_held_again(self) -> None:
        for held in [held for group in self._held.values() for held in group.values() if held.features]:
            for group in self._held.values():
                group.pop(held.submit.id, None)
            self._start(held)
            self._leave(held)  # second, or what both wait for would be cancelled

    def release(self) -> Iterator[tuple[EngineRequest, Matcher | Finish | None]]:
        """The requests whose wait is over, each with its matcher if it has a grammar, or with why it is refused."""
        self._start_encoding()
        for done in [future for future in self._held if future.done()]:
            for held in self._held.pop(done).values():
                if pending := next((each for each in held.waits if not each.done()), None):
                    self._held.setdefault(pending, {})[held.submit.id] = held
                else:
                    self._leave(held)
                    yield self._outcome(held)

    def close(self) -> None:
        self._compiler.close()
        if self._encoder:
            self._encoder.close()

    def _start_encoding(self) -> None:
        while self._unencoded:
            priority = max(self._unencoded)
            if not self._has_room(priority):
                return
            held = self._unqueue(priority, next(iter(self._unencoded[priority])))
            self._encoded[held.submit.id] = held.submit
            self._start(held)

    def _has_room(self, priority: int) -> bool:
        rivals = [submit for submit in self._encoded.values() if submit.priority >= priority]
        if len(rivals) >= self._most_encoded:
            return False
        tokens = {mm_item.key: len(mm_item.places) for submit in rivals for mm_item in submit.media}
        return sum(tokens.values()) < MOST_ENCODED_TOKENS

    def _unqueue(self, priority: int, request_id: int) -> PendingRequest:
        held = self._unencoded[priority].pop(request_id)
        if not self._unencoded[priority]:
            del self._unencoded[priority]
        return held

    def _start(self, held: PendingRequest) -> None:
        submit = held.submit
        grammar = self._compiler.start(submit.constraint) if submit.constraint else None
        features = []
        if submit.media:
            assert self._encoder is not None
            features = [self._encoder.start(mm_item) for mm_item in submit.media]
            self._encoder.trim()
        held = held._replace(grammar=grammar, features=features)
        self._waiters.update(held.waits)
        self._held.setdefault(held.waits[0], {})[submit.id] = held

    def _leave(self, held: PendingRequest) -> None:
        for future in held.waits:
            self._waiters[future] -= 1
            if not self._waiters[future]:
                del self._waiters[future]
                future.cancel()

    def _outcome(self, held: PendingRequest) -> tuple[EngineRequest, Matcher | Finish | None]:
        submit, verdict, grammar, features = held
        if verdict:
            if isinstance(attn_dp_rank := verdict.result(), Finish):
                return submit, attn_dp_rank
            submit = replace(submit, dp_rank=attn_dp_rank)
        if features:
            if isinstance(media := with_features(submit.media, features), Finish):
                return submit, media
            submit = replace(submit, media=media)
        if grammar is None or submit.constraint is None:
            return submit, None
        if error := grammar.exception():
            status = error.status if isinstance(error, RequestError) else 400
            return submit, Finish("abort", f"{submit.constraint.field} cannot be used: {error}", status)
        return submit, self._compiler.matcher(grammar.result(), submit.sampling.stop_ids)


def with_features(
    media: Sequence[MultiModalItem], features: Sequence[Future[MultiModalEmbeds]]
) -> tuple[MultiModalItem, ...] | Finish:
    """The futures are done."""
    encoded, numbers = [], Counter[Modality]()
    for mm_item, encoding in zip(media, features, strict=True):
        numbers[mm_item.modality] += 1
        if error := encoding.exception():
            assert isinstance(error, RequestError)
            name = f"{mm_item.modality.capitalize()} {numbers[mm_item.modality]}"
            return Finish("abort", f"{name} could not be encoded: {str(error).rstrip('.')}.", error.status)
        encoded.append(replace(mm_item, upload=None, features=encoding.result()))
    return tuple(encoded)
