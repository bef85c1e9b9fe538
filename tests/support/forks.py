"""Starts `python -m headrace...` by forking a process that has imported it, which saves two seconds for each start.

The forked command is a real process, with its own streams, signals, children and exit status. It differs in its
command line as `ps` shows it, and in having imported torch before it could set torch's environment variables. Tests
that depend on either, and one for each command, start it for real.
"""

import fcntl
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import termios
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
ENGINE_CORE, WORKER = "headrace.launch.process_client", "headrace.launch.worker_main"
# Sandboxes are not among them: they start quickly, and their memory limit has no room for torch.
SLOW_TO_START = {ENGINE_CORE, WORKER}


def module_of(command):
    """The module and its arguments, if the command is `python -m`, with or without -P."""
    words = list(map(str, command))
    for prefix in ([sys.executable, "-m"], [sys.executable, "-P", "-m"]):
        if words[: len(prefix)] == prefix:
            return words[len(prefix) :]
    return None


class ForkedProcess:
    """Stands in for `subprocess.Popen`. Each stream is a file or a descriptor, and by default the test's own.

    The descriptor that the socket `channel` has in the child becomes the command's last argument.
    """

    def __init__(self, command, stdin=0, stdout=1, stderr=2, env=None, is_terminal=False, channel=None):
        descriptors = [each if isinstance(each, int) else each.fileno() for each in (stdin, stdout, stderr)]
        streams = [Connection(os.dup(each)) for each in descriptors]  # only so that the descriptors can be sent
        arguments = (module_of(command), dict(env or os.environ), streams, is_terminal, channel)
        self.args = command
        self._process = CONTEXT.Process(target=_run_command, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        for stream in streams:
            stream.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


class ForkingPopen(subprocess.Popen):
    """`subprocess.Popen` within a forked command, whose engine cores and workers are forked from it in turn."""

    def __init__(self, command, **options):
        argv = module_of(command)
        if argv and argv[0] in SLOW_TO_START:
            environment = dict(options.get("env") or os.environ)
            options["preexec_fn"] = lambda: _run_instead_of_exec(argv, environment, options.get("pass_fds", ()))
        super().__init__(command, **options)


def _run_command(argv, environment, streams, is_terminal, channel):
    if channel:
        argv.append(str(channel.detach()))
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    if is_terminal:  # it must be the controlling terminal, or Ctrl-C would be no signal
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    subprocess.Popen = ForkingPopen
    _run_module(argv, environment)


def _run_instead_of_exec(argv, environment, kept_descriptors):
    """Does what exec would have. Popen returns once the descriptors are closed, as it takes that for success."""
    gc.freeze()  # or the parent's garbage could close a descriptor whose number has been used again
    gc.enable()
    for descriptor in {int(each.name) for each in Path("/dev/fd").iterdir()} - {0, 1, 2, *kept_descriptors}:
        os.closerange(descriptor, descriptor + 1)  # the listing's own is closed already
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    try:
        _run_module(argv, environment)
    except SystemExit as ending:
        print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # these modules succeed only by calling os._exit themselves


def _run_module(argv, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.argv = argv
    if argv[0] in SLOW_TO_START:
        sys.modules.pop(argv[0], None)  # or runpy would warn that it has been imported
    runpy.run_module(argv[0], run_name="__main__")
