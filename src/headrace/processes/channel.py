"""The channel between a process and its child: length-prefixed MessagePack over a socket pair.

A socket pair has no address, so no other process can reach it, and each end reads EOF as soon as the other exits.
"""

import socket
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

if TYPE_CHECKING:
    from asyncio import StreamReader

HEADER_BYTES = 8


class Channel:
    """One end of the pair. Its calls block. An event loop uses `frame` and `read_frame` on the socket instead."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever default timeout the application has set
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports it
            self.socket.sendall(frame(message))

    def receive(self, kind: Any = Any) -> Any:
        """The next message, of type `kind`. Raises EOFError once the other end has exited."""
        size = int.from_bytes(self._read(HEADER_BYTES))
        return _decoder(kind).decode(self._read(size))

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        with suppress(ConnectionError, ValueError):  # the latter if another thread has closed this end
            data = self._reader.read(size)
            if len(data) == size:
                return data
        raise EOFError


def frame(message: Any) -> bytes:
    payload = msgpack.encode(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


async def read_frame(reader: "StreamReader") -> bytes:
    size = int.from_bytes(await reader.readexactly(HEADER_BYTES))
    return await reader.readexactly(size)


@cache
def _decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind)
