"""Rank 0 gives orders, and the others carry them out in that order and answer. All of it is MessagePack over Gloo.

A thread always listens to each connection. So when a process dies, the other end knows at once, whatever it is doing.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import torch
from msgspec import Raw, Struct, msgpack

from headrace.errors import EngineError, RequestError

FRAME_BYTES = 4096  # a message's length and its start; most steps need no more
LENGTH_BYTES = 8
FRAME, REST = 0, 1  # tags
FOR_EVER = timedelta(days=3650)
PARTING = timedelta(seconds=1)
ECHO_SECONDS = 0.5

Result = TypeVar("Result")


class RpcRequest(Struct, array_like=True):
    kind: str  # the name of the order's class; empty to dismiss
    order: Raw = Raw(msgpack.encode(None))
    id: int | None = None  # if it wants an answer


class RpcResponse(Struct, array_like=True):
    id: int | None  # None for a rank's last word
    result: Raw = Raw(msgpack.encode(None))
    refusal: str | None = None


class GlooChannel:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._lock = threading.Lock()

    def send(self, message: Struct, ranks: Iterable[int], timeout: timedelta = FOR_EVER) -> None:
        packed = bytearray(LENGTH_BYTES)
        msgpack.Encoder().encode_into(message, packed, LENGTH_BYTES)
        packed[:LENGTH_BYTES] = len(packed).to_bytes(LENGTH_BYTES)
        whole = torch.frombuffer(packed.ljust(FRAME_BYTES), dtype=torch.uint8)
        parts = [(tag, part) for tag, part in enumerate(whole.tensor_split([FRAME_BYTES])) if len(part)]
        with self._lock:
            for work in [self._backend.send([part], rank, tag) for rank in ranks for tag, part in parts]:
                work.wait(timeout)

    def receive(self, rank: int, kind: type[Result]) -> Result:
        packed = self._receive(rank, FRAME, FRAME_BYTES)
        if (length := int.from_bytes(packed[:LENGTH_BYTES])) > FRAME_BYTES:
            packed += self._receive(rank, REST, length - FRAME_BYTES)
        return msgpack.decode(memoryview(packed)[LENGTH_BYTES:length], type=kind)

    def _receive(self, rank: int, tag: int, size: int) -> bytes:
        buffer = torch.empty(size, dtype=torch.uint8)
        self._backend.recv([buffer], rank, tag).wait(FOR_EVER)
        return buffer.numpy().tobytes()


class PendingRpc:
    """One question, to several ranks."""

    def __init__(self, ranks: Sequence[int], kind: Any) -> None:
        self.outcome: Future[list[Any]] = Future()
        self._kind = kind
        self._answers: dict[int, RpcResponse | None] = dict.fromkeys(ranks)

    def take(self, rank: int, answer: RpcResponse) -> bool:
        """Whether that was the last."""
        self._answers[rank] = answer
        answers = {rank: each for rank, each in self._answers.items() if each}
        if len(answers) < len(self._answers):
            return False
        if refusals := [f"Rank {rank}: {each.refusal}" for rank, each in answers.items() if each.refusal]:
            self.outcome.set_exception(RequestError(refusals[0]))
        else:
            self.outcome.set_result([msgpack.decode(each.result, type=self._kind) for each in answers.values()])
        return True


class RpcClient:
    """Rank 0's end. Any thread may use it. Made without arguments, it has nobody to talk to."""

    def __init__(self, backend: Any = None, fail: Callable[[str], None] = lambda message: None) -> None:
        """`fail` hears of the first rank that ends or gives up."""
        self.others = range(1, backend.size() if backend else 1)
        self.failed = threading.Event()
        self._wire = GlooChannel(backend)
        self._fail = fail
        self._ids = count()
        self._polls: dict[int, PendingRpc] = {}
        self._postponed: deque[Struct] = deque()
        self._lock = threading.Lock()
        self._listeners = [
            threading.Thread(target=self._listen, args=(rank,), name="headrace-crew", daemon=True)
            for rank in self.others
        ]
        for listener in self._listeners:
            listener.start()

    def tell(self, order: Struct, ranks: Sequence[int] | None = None) -> None:
        """By default, all the others."""
        self._send(order, self.others if ranks is None else ranks, None)

    def postpone(self, order: Struct) -> None:
        """Tells all, before whatever is sent next. A finaliser may call this."""
        if self.others:
            self._postponed.append(order)

    def ask(self, order: Struct, kind: Any = Any, ranks: Sequence[int] | None = None) -> Future[list[Any]]:
        """Their results, of that `kind`, once all have answered. If any refuses, it fails with a `RequestError`."""
        ranks = self.others if ranks is None else ranks
        poll, poll_id = PendingRpc(ranks, kind), next(self._ids)
        with self._lock:
            if not ranks:
                poll.outcome.set_result([])
            elif self.failed.is_set():
                raise EngineError("A rank has ended.")
            else:
                self._polls[poll_id] = poll
        self._send(order, ranks, poll_id)
        return poll.outcome

    def close(self) -> None:
        with self._lock:
            self._fail = lambda message: None
        for rank in self.others:
            with suppress(RuntimeError):  # it has gone already
                self._wire.send(RpcRequest(""), [rank], PARTING)
        for listener in self._listeners:
            if listener is not threading.current_thread():
                listener.join(PARTING.total_seconds())

    def _send(self, order: Struct, ranks: Sequence[int], poll_id: int | None) -> None:
        with suppress(IndexError):
            while True:
                self._wire.send(_letter(self._postponed.popleft(), None), self.others)
        if ranks:
            self._wire.send(_letter(order, poll_id), ranks)

    def _listen(self, rank: int) -> None:
        message = f"Rank {rank} has ended: it was killed, perhaps for want of memory, or its machine is out of reach."
        with suppress(RuntimeError):
            while (answer := self._wire.receive(rank, RpcResponse)).id is not None:
                with self._lock:
                    if answer.id in self._polls and self._polls[answer.id].take(rank, answer):
                        del self._polls[answer.id]
            message = f"Rank {rank}: {answer.refusal}"
        with self._lock:
            first, polls, self._polls = not self.failed.is_set(), self._polls, {}
            self.failed.set()
        if first:
            self._fail(message)
        for poll in polls.values():
            poll.outcome.set_exception(EngineError(message))


class RpcServer:
    """Any other rank's end. Its process ends when it is dismissed, or when rank 0 is gone."""

    def __init__(self, backend: Any) -> None:
        self._wire = GlooChannel(backend)
        self._letters: SimpleQueue[RpcRequest] = SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def expect(self, kind: type[Result]) -> Result:
        return msgpack.decode(self._letters.get().order, type=kind)

    def serve(self, handlers: Mapping[type, Callable[[Any], Any]]) -> NoReturn:
        """A handler returns plain data or a future of some, and refuses with a `RequestError`."""
        known: dict[str, tuple[msgpack.Decoder[Any], Callable[[Any], Any]]] = {
            kind.__name__: (msgpack.Decoder(kind), handler) for kind, handler in handlers.items()
        }
        while True:
            letter = self._letters.get()
            decoder, handler = known[letter.kind]
            if letter.id is None:
                handler(decoder.decode(letter.order))
                continue
            outcome: Future[Any] = Future()
            try:
                if isinstance(result := handler(decoder.decode(letter.order)), Future):
                    outcome = result
                else:
                    outcome.set_result(result)
            except RequestError as error:
                outcome.set_exception(RequestError(str(error)))  # without the traceback, which holds tensors
            outcome.add_done_callback(partial(self._answer, letter.id))

    def await_echo(self) -> None:
        """An error may only follow from another rank's end, or be rank 0's too. Then this process ends meanwhile."""
        self._listener.join(ECHO_SECONDS)

    def give_up(self, message: str) -> NoReturn:
        """It stays until it is dismissed, so that no other rank reports a broken connection in place of the cause."""
        with suppress(RuntimeError):
            self._wire.send(RpcResponse(None, refusal=message), [0])
        self._listener.join(10 * PARTING.total_seconds())
        os._exit(1)

    def _answer(self, poll_id: int, outcome: Future[Any]) -> None:
        if error := outcome.exception():
            self._wire.send(RpcResponse(poll_id, refusal=str(error) or repr(error)), [0])
        else:
            self._wire.send(RpcResponse(poll_id, Raw(msgpack.encode(outcome.result()))), [0])

    def _listen(self) -> None:
        with suppress(RuntimeError):
            while (letter := self._wire.receive(0, RpcRequest)).kind:
                self._letters.put(letter)
            os._exit(0)
        os._exit(1)


def _letter(order: Struct, poll_id: int | None) -> RpcRequest:
    return RpcRequest(type(order).__name__, Raw(msgpack.encode(order)), poll_id)
