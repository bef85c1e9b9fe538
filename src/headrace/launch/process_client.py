"""The multiprocess engine client: runs the engine core in a child, so that the front end never holds its GIL."""

import asyncio
import gc
import importlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from msgspec import msgpack

from headrace.config.parallel import LOOPBACK
from headrace.contract.messages import Command, EngineConfig, EngineDead, Event, Stop
from headrace.launch.engine_core import Inbox, run_engine
from headrace.launch.logs import start_logging
from headrace.processes.channel import frame, read_frame
from headrace.processes.child import ChildProcess, ParentProcess

STOP_SECONDS = 5.0


class EngineProcess:
    """The parent's end. The child starts importing torch at once, while the parent continues its own startup."""

    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._child = ChildProcess(__name__)

    async def run(self, engine_config: EngineConfig, deliver: Callable[[Event], None]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._child.socket)
        self._writer.write(frame(engine_config))
        decoder = msgpack.Decoder(Event)
        try:
            while True:
                deliver(decoder.decode(await read_frame(reader)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass  # the child has ended
        except asyncio.CancelledError:
            if engine_config.flags.nnodes > 1:  # if it were just killed, the other nodes would report a failure
                self.send([Stop()])
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._child.process.wait, STOP_SECONDS)
            raise
        except Exception as error:  # or every client would wait for the watchdog
            deliver(EngineDead(f"A message from the engine could not be handled: {error!r}"))
            raise
        status = await asyncio.to_thread(self._child.process.wait)
        cause = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"ended with status {status}"
        deliver(EngineDead(f"The engine's process {cause}."))

    def send(self, commands: Sequence[Command]) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(commands))

    def kill(self) -> None:
        self._child.process.kill()

    def close(self) -> None:
        self._child.close()


def _listen(parent: ParentProcess, engine_config: Future[EngineConfig], inbox: Inbox) -> None:
    engine_config.set_result(parent.receive(EngineConfig))
    while True:
        inbox.put(parent.receive(list[Command]))


def _run_child(parent: ParentProcess) -> None:
    engine_config: Future[EngineConfig] = Future()
    inbox: Inbox = SimpleQueue()
    parent.watch(partial(_listen, parent, engine_config, inbox))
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
    run_engine(engine_config.result(), inbox, parent.send)


if __name__ == "__main__":
    _run_child(ParentProcess())
    os._exit(1)  # the engine only ever returns by failing
