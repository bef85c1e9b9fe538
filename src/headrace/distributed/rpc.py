"""RPC from rank 0 to the workers, which execute its requests in order. Messages are MessagePack over Gloo.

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
SHUTDOWN_TIMEOUT = timedelta(seconds=1)
SHUTDOWN_WAIT_SECONDS = 0.5

Result = TypeVar("Result")


class RpcRequest(Struct, array_like=True):
    kind: str  # the name of the payload's class; empty for shutdown
    payload: Raw = Raw(msgpack.encode(None))
    id: int | None = None  # set if a response is wanted


class RpcResponse(Struct, array_like=True):
    id: int | None  # None for the fatal error of a worker
    result: Raw = Raw(msgpack.encode(None))
    error: str | None = None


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
    """One request to several ranks, awaiting their responses."""

    def __init__(self, ranks: Sequence[int], kind: Any) -> None:
        self.outcome: Future[list[Any]] = Future()
        self._kind = kind
        self._responses: dict[int, RpcResponse | None] = dict.fromkeys(ranks)

    def add_response(self, rank: int, response: RpcResponse) -> bool:
        """Returns whether all ranks have now responded."""
        self._responses[rank] = response
        responses = {rank: each for rank, each in self._responses.items() if each}
        if len(responses) < len(self._responses):
            return False
        if errors := [f"Rank {rank}: {each.error}" for rank, each in responses.items() if each.error]:
            self.outcome.set_exception(RequestError(errors[0]))
        else:
            self.outcome.set_result([msgpack.decode(each.result, type=self._kind) for each in responses.values()])
        return True


class RpcClient:
    """Rank 0's end. It is thread-safe. Without a backend, it has no workers."""

    def __init__(self, backend: Any = None, fail: Callable[[str], None] = lambda message: None) -> None:
        """`fail` is called once, for the first worker that exits or fails."""
        self.others = range(1, backend.size() if backend else 1)
        self.failed = threading.Event()
        self._channel = GlooChannel(backend)
        self._fail = fail
        self._ids = count()
        self._pending: dict[int, PendingRpc] = {}
        self._postponed: deque[Struct] = deque()
        self._lock = threading.Lock()
        self._listeners = [
            threading.Thread(target=self._listen, args=(rank,), name="headrace-rpc", daemon=True)
            for rank in self.others
        ]
        for listener in self._listeners:
            listener.start()

    def tell(self, payload: Struct, ranks: Sequence[int] | None = None) -> None:
        """Sends without waiting for a response, by default to all workers."""
        self._send(payload, self.others if ranks is None else ranks, None)

    def postpone(self, payload: Struct) -> None:
        """Queues a message for all workers, ahead of whatever is sent next. Safe to call from a finaliser."""
        if self.others:
            self._postponed.append(payload)

    def ask(self, payload: Struct, kind: Any = Any, ranks: Sequence[int] | None = None) -> Future[list[Any]]:
        """The ranks' results, of type `kind`, once all have responded. Any rank's error becomes a `RequestError`."""
        ranks = self.others if ranks is None else ranks
        pending, rpc_id = PendingRpc(ranks, kind), next(self._ids)
        with self._lock:
            if not ranks:
                pending.outcome.set_result([])
            elif self.failed.is_set():
                raise EngineError("A rank has ended.")
            else:
                self._pending[rpc_id] = pending
        self._send(payload, ranks, rpc_id)
        return pending.outcome

    def close(self) -> None:
        with self._lock:
            self._fail = lambda message: None
        for rank in self.others:
            with suppress(RuntimeError):  # it has gone already
                self._channel.send(RpcRequest(""), [rank], SHUTDOWN_TIMEOUT)
        for listener in self._listeners:
            if listener is not threading.current_thread():
                listener.join(SHUTDOWN_TIMEOUT.total_seconds())

    def _send(self, payload: Struct, ranks: Sequence[int], rpc_id: int | None) -> None:
        with suppress(IndexError):
            while True:
                self._channel.send(_encode_request(self._postponed.popleft(), None), self.others)
        if ranks:
            self._channel.send(_encode_request(payload, rpc_id), ranks)

    def _listen(self, rank: int) -> None:
        message = f"Rank {rank} has ended: it was killed, perhaps for want of memory, or its node is out of reach."
        with suppress(RuntimeError):
            while (response := self._channel.receive(rank, RpcResponse)).id is not None:
                with self._lock:
                    if response.id in self._pending and self._pending[response.id].add_response(rank, response):
                        del self._pending[response.id]
            message = f"Rank {rank}: {response.error}"
        with self._lock:
            first, unanswered, self._pending = not self.failed.is_set(), self._pending, {}
            self.failed.set()
        if first:
            self._fail(message)
        for pending in unanswered.values():
            pending.outcome.set_exception(EngineError(message))


class RpcServer:
    """A worker's end. Its process exits on a shutdown request, or when rank 0 is gone."""

    def __init__(self, backend: Any) -> None:
        self._channel = GlooChannel(backend)
        self._requests: SimpleQueue[RpcRequest] = SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def expect(self, kind: type[Result]) -> Result:
        return msgpack.decode(self._requests.get().payload, type=kind)

    def serve(self, handlers: Mapping[type, Callable[[Any], Any]]) -> NoReturn:
        """A handler returns plain data or a future of some, and rejects a request by raising `RequestError`."""
        known: dict[str, tuple[msgpack.Decoder[Any], Callable[[Any], Any]]] = {
            kind.__name__: (msgpack.Decoder(kind), handler) for kind, handler in handlers.items()
        }
        while True:
            request = self._requests.get()
            decoder, handler = known[request.kind]
            if request.id is None:
                handler(decoder.decode(request.payload))
                continue
            outcome: Future[Any] = Future()
            try:
                if isinstance(result := handler(decoder.decode(request.payload)), Future):
                    outcome = result
                else:
                    outcome.set_result(result)
            except RequestError as error:
                outcome.set_exception(RequestError(str(error)))  # without the traceback, which holds tensors
            outcome.add_done_callback(partial(self._respond, request.id))

    def wait_for_shutdown(self) -> None:
        """Gives rank 0 time to shut this process down: an error may be rank 0's too, or follow another's exit."""
        self._listener.join(SHUTDOWN_WAIT_SECONDS)

    def fail(self, message: str) -> NoReturn:
        """Reports a fatal error, then awaits shutdown, so that no rank reports a broken connection as the cause."""
        with suppress(RuntimeError):
            self._channel.send(RpcResponse(None, error=message), [0])
        self._listener.join(10 * SHUTDOWN_TIMEOUT.total_seconds())
        os._exit(1)

    def _respond(self, rpc_id: int, outcome: Future[Any]) -> None:
        if error := outcome.exception():
            self._channel.send(RpcResponse(rpc_id, error=str(error) or repr(error)), [0])
        else:
            self._channel.send(RpcResponse(rpc_id, Raw(msgpack.encode(outcome.result()))), [0])

    def _listen(self) -> None:
        with suppress(RuntimeError):
            while (request := self._channel.receive(0, RpcRequest)).kind:
                self._requests.put(request)
            os._exit(0)
        os._exit(1)


def _encode_request(payload: Struct, rpc_id: int | None) -> RpcRequest:
    return RpcRequest(type(payload).__name__, Raw(msgpack.encode(payload)), rpc_id)
