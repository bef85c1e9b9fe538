"""One HTTP connection: uvicorn's protocol, with limits on what a client can make it buffer and wait for."""

import asyncio
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.errors import RequestError
from headrace.server.errors import error_response

MAX_HEADER_BYTES = 64 << 10  # with the request line
MAX_PIPELINED = 64  # requests that wait behind another on one connection
LINGER_SECONDS = 10.0
HEADERS_TOO_LARGE = f"The URL and the headers are larger than {MAX_HEADER_BYTES >> 10} KiB."


class Connection(HttpToolsProtocol):
    def __init__(self, client: socket.socket, on_lost: Callable[["Connection"], None], **options: Any) -> None:
        super().__init__(**options)
        self._socket = client
        self._on_lost = on_lost
        self._header_bytes = 0  # all that has come since the last part of a request, so trailers count too
        self._in_body = False
        self._refused = False
        self._unsent = (0, 0)  # in this process and in the kernel, at the last look
        self._last_active = self._last_received = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        """The parser joins a header's pieces out of sight, so it is never fed more than the limit has left."""
        self._last_received = time.monotonic()
        while data and not (self._refused or self.transport.is_closing()):
            remaining = MAX_HEADER_BYTES - self._header_bytes
            piece, data = data[:remaining], data[remaining:]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
            elif self._header_bytes >= MAX_HEADER_BYTES:
                self._refuse_headers()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._in_body = 0, True
        self._last_active = time.monotonic()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._in_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._last_active = time.monotonic()
        super().on_response_complete()

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def expire(self, sending_cutoff: float, reading_cutoff: float, is_short: bool) -> None:
        """Closes it if the client has kept the server waiting, to send or to read, since before that time.

        A body may arrive at any pace, unless the server `is_short` of connections or time. Call this periodically.
        """
        if self._has_unsent():
            if self._last_active < reading_cutoff:
                self.transport.abort()
        elif self._is_busy() and not self._in_body:
            return
        elif self._is_busy() and not is_short:
            if self._last_received < sending_cutoff:
                self._close_with(RequestError("The rest of the body did not come.", 408))
        elif self._last_active < sending_cutoff:
            if is_short and (self._is_busy() or self.cycle is None):
                self._close_with(RequestError("The server cannot wait for this request. Send it again.", 503))
            else:
                self.transport.abort()

    def _is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _has_unsent(self) -> bool:
        """Also notes if the client has read since the last look."""
        in_kernel = 0
        # The kernel takes megabytes at a time, and TLS hides a buffer, so only its own queue shows a slow reader.
        if self.unsent_bytes or self.config.ssl:
            with suppress(OSError):
                [in_kernel] = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        if (unsent := (self.unsent_bytes, in_kernel)) != self._unsent:
            self._unsent, self._last_active = unsent, time.monotonic()
        return any(unsent)

    def _refuse_headers(self) -> None:
        """What still comes is dropped for a while, since closing now would reset the connection and lose the reply."""
        if self._is_busy():
            self.transport.abort()
            return
        self._refused = True
        self._write_error(RequestError(HEADERS_TOO_LARGE, 431))
        if self.transport.can_write_eof():
            self.transport.write_eof()
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self.transport.abort)

    def _close_with(self, error: RequestError) -> None:
        if not (self._refused or self.transport.is_closing() or (self._is_busy() and self.cycle.response_started)):
            self._write_error(error)
        self.transport.abort()

    def _write_error(self, error: RequestError) -> None:
        reply = error_response("", error)
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()
        headers = [b"%b: %b" % each for each in reply.raw_headers]
        self.transport.write(b"\r\n".join([status, *headers, b"connection: close", b"", reply.body]))
