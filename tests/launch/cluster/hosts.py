"""Hosts for multi-node tests: this one, and others made of network namespaces, which have no route out."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from tests.support.engines import wait_until
from tests.support.servers import has_ended, running

ADDRESSES = ("10.77.0.1", "10.77.0.2")
NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
RAY_FILES = Path(tempfile.gettempdir(), "headrace-ray")  # each host mounts its own here
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(RAY_FILES), "RAY_ADDRESS": "", "no_proxy": "*"}
RAY |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
ROUTINE = re.compile(r"\[\d\d:\d\d:\d\d\] |Loading weights|.*hostname of the client socket")  # it has no DNS
ASK = """
import http.client, json, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=120)
body = sys.stdin.read() or None
connection.request("POST" if body else "GET", sys.argv[2], body, {"Content-Type": "application/json"})
response = connection.getresponse()
print(json.dumps([response.status, response.read().decode()]))
"""


class Server:
    """A `headrace serve`, and what it has written."""

    def __init__(self, host, process, log):
        self.host, self.process, self._log = host, process, log

    @property
    def log(self):
        return self._log.read_text()

    def own_process(self):
        """In namespaces, `process` is only the nsenter that waits for it."""
        (process,) = psutil.Process(self.process.pid).children()
        return process

    def wait_for(self, words):
        wait_until(lambda: words in self.log or self.process.poll() is not None, seconds=300)
        assert words in self.log, self.log

    def ask(self, path, **body):
        """The status and the text, from the server's own host."""
        port = re.search(r"http://127.0.0.1:(\d+)", self.log)[1]
        return json.loads(self.host.run(sys.executable, "-c", ASK, port, path, input=json.dumps(body) if body else ""))

    def exit_result(self):
        """Its status, and the lines that are not routine."""
        status = self.process.wait(120)
        return status, [line for line in self.log.splitlines() if not ROUTINE.match(line)]


class Host:
    """By default, this host."""

    def __init__(self, stack, folder, init=None):
        self._stack, self._folder, self._init = stack, folder, init
        self._enter = ["nsenter", f"--target={init.pid}", "--net", "--pid", "--mount", "--wd=."] if init else []
        folder.mkdir()

    def run(self, *command, **options):
        with tempfile.TemporaryFile("w+") as output:  # not a pipe, which a daemon would keep open
            line = [*self._enter, *command]
            subprocess.run(line, env=os.environ | RAY, stdout=output, text=True, timeout=400, check=True, **options)
            output.seek(0)
            return output.read()

    def serve(self, command):
        fork = ("--node-rank", "1") not in pairwise(command)  # that node quiets torch before importing it
        log = self._folder / f"{len(list(self._folder.iterdir()))}.log"
        with log.open("w") as file:
            command = [*self._enter, *command, "--port", "0", "--log-level", "info"]
            process = self._stack.enter_context(running(command, fork, env=os.environ | RAY, stdout=file, stderr=file))
        return Server(self, process, log)

    def processes(self, word):
        """Those in its namespaces that have this argument."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            with suppress(OSError):
                is_here = Path(f"/proc/{process.pid}/ns/pid").samefile(f"/proc/{self._init.pid}/ns/pid")
                if is_here and word in (process.info["cmdline"] or ()) and not has_ended(process):
                    found.append(process)
        return found


def _isolate(stack, folder):
    """All that runs in the namespaces ends with their first process, which ends with its input."""
    # A shell is first, since that must reap orphans.
    command = [*NAMESPACES, "sh", "-c", "echo up; cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    holder.stdout.readline()
    (init,) = psutil.Process(holder.pid).children()
    host = Host(stack, folder, init)
    host.run("ip", "link", "set", "lo", "up")
    RAY_FILES.mkdir(exist_ok=True)
    host.run("mount", "-t", "tmpfs", "tmpfs", RAY_FILES)
    return host, init.pid


def _need_namespaces():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}, from util-linux or iproute2")
    trial = [*NAMESPACES, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
    if (outcome := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make network namespaces, which takes root: {outcome.stderr.strip()}")


@contextmanager
def lone_host(folder):
    """It has only loopback."""
    _need_namespaces()
    with ExitStack() as stack:
        yield _isolate(stack, folder / "host")[0]


@contextmanager
def linked_hosts(folder):
    """Two, at `ADDRESSES`. Each calls its end of the link `wire`."""
    _need_namespaces()
    with ExitStack() as stack:
        hosts, pids = zip(*(_isolate(stack, folder / f"host{index}") for index in range(2)), strict=True)
        first, second = (["name", "wire", "netns", str(pid)] for pid in pids)
        subprocess.run(["ip", "link", "add", *first, "type", "veth", "peer", *second], check=True)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run("ip", "address", "add", f"{address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")
            assert host.run("ip", "route", "show", "default") == ""
        yield hosts
