"""The multiprocess engine client: runs the engine core in a child, so that HTTP and tokenisation never hold its GIL.

The two ends share a socket pair, and each message is length-prefixed MessagePack. The child ends when the socket
closes, so it cannot outlive its parent.
"""

import asyncio
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from msgspec import msgpack

from headrace.config.parallel import LOOPBACK
from headrace.contract.child_process import python_module
from headrace.contract.messages import Command, EngineConfig, EngineDead, Event, Stop
from headrace.launch.engine_core import Inbox, run_engine
from headrace.launch.logs import start_logging

HEADER_BYTES = 8
STOP_SECONDS = 5.0


def _frame(message: Any) -> bytes:
    payload = msgpack.encode(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


class EngineProcess:
    """The parent's end. The child starts importing torch at once, while the parent continues its own startup."""

    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._socket, childs_end = socket.socketpair()
        with childs_end:
            command, environment = python_module(__name__, str(childs_end.fileno()))
            # In a session of its own, it does not get the terminal's Ctrl-C.
            self._child = subprocess.Popen(
                command,
                env=environment,
                pass_fds=[childs_end.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def run(self, engine_config: EngineConfig, deliver: Callable[[Event], None]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(_frame(engine_config))
        decoder = msgpack.Decoder(Event)
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(HEADER_BYTES))
                deliver(decoder.decode(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass  # the child has ended
        except asyncio.CancelledError:
            if engine_config.flags.nnodes > 1:  # if it were just killed, the other nodes would report a failure
                self.send([Stop()])
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._child.wait, STOP_SECONDS)
            raise
        except Exception as error:  # or every client would wait for the watchdog
            deliver(EngineDead(f"A message from the engine could not be handled: {error!r}"))
            raise
        status = await asyncio.to_thread(self._child.wait)
        cause = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"ended with status {status}"
        deliver(EngineDead(f"The engine's process {cause}."))

    def send(self, commands: Sequence[Command]) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame(commands))

    def kill(self) -> None:
        self._child.kill()  # it has nothing to save

    def close(self) -> None:
        self.kill()
        self._child.wait()
        self._socket.close()


def _read_frame(stream: BinaryIO) -> bytes:
    with suppress(ConnectionError):
        size = int.from_bytes(stream.read(HEADER_BYTES))
        if size and len(payload := stream.read(size)) == size:
            return payload
    os._exit(0)  # even if the engine's thread hangs


def _listen(connection: socket.socket, engine_config: Future[EngineConfig], inbox: Inbox) -> None:
    stream = connection.makefile("rb")
    engine_config.set_result(msgpack.decode(_read_frame(stream), type=EngineConfig))
    decoder = msgpack.Decoder(list[Command])
    while True:
        inbox.put(decoder.decode(_read_frame(stream)))


def _run_child(connection: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, and the parent must drain first
    engine_config: Future[EngineConfig] = Future()
    inbox: Inbox = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, engine_config, inbox), daemon=True).start()
    # What imports create lives for ever, so no collection need look at it: not now, and not between steps.
    gc.disable()
    importlib.import_module("headrace.runner")
    gc.freeze()
    gc.enable()
    flags = engine_config.result().flags
    start_logging(flags.log_level, flags.log_format)
    # NCCL chooses one interface for a process, and the ranks inherit this. No trainer elsewhere can reach this server.
    if flags.host in (LOOPBACK, "localhost", "::1") and not (flags.dist_init_addr or flags.ray_address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    run_engine(engine_config.result(), inbox, lambda event: connection.sendall(_frame(event)))


if __name__ == "__main__":
    _run_child(socket.socket(fileno=int(sys.argv[1])))
    os._exit(1)  # the engine only ever returns by failing
