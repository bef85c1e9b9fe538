"""Starts and watches a Python child process: an engine core, a worker, Ray's driver or a sandbox.

Only its parent ends a child. It gets neither the terminal's Ctrl-C nor a service manager's SIGTERM, since the server
must drain first, and it exits when its channel closes, so it cannot outlive the parent.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from headrace.processes.channel import Channel


class ChildProcess(Channel):
    """The parent's end. The child runs `module` as `__main__`, which opens the other end as `ParentProcess`."""

    def __init__(self, module: str, *arguments: str, cwd: str | None = None, quiet: bool = False) -> None:
        own_end, childs_end = socket.socketpair()
        with childs_end:
            self.process = spawn(module, arguments, childs_end, cwd, quiet)
        super().__init__(own_end)

    def close(self) -> None:
        self.process.kill()  # no child has anything to save
        self.process.wait()
        super().close()


def spawn(
    module: str, arguments: Sequence[str], channel: socket.socket, cwd: str | None, quiet: bool
) -> subprocess.Popen[bytes]:
    """The child imports from where this process does. -P keeps the current folder, maybe a checkpoint, off its path."""
    output = subprocess.DEVNULL if quiet else None
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments, str(channel.fileno())],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        cwd=cwd,
        pass_fds=[channel.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


class ParentProcess(Channel):
    """The child's end."""

    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        super().__init__(socket.socket(fileno=int(sys.argv[-1])))
        self.socket.set_inheritable(False)  # or a grandchild would hide this process's exit

    def watch(self, listen: Callable[[], None] = lambda: None) -> threading.Thread:
        """Starts a thread that runs `listen`, and exits the process with the parent, even if other threads hang."""

        def run() -> None:
            with suppress(EOFError):
                listen()
                self.receive()
            os._exit(0)

        thread = threading.Thread(target=run, name="headrace-parent", daemon=True)
        thread.start()
        return thread
