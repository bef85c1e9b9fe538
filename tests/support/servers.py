"""Servers and routers for tests, in this process or as subprocesses, and an HTTP client for them."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from tempfile import TemporaryFile

import httpx
import psutil
import uvloop

from headrace.launch.args.resolve import option, resolve_flags
from headrace.launch.inproc_client import EngineThreads
from headrace.launch.serve import HttpServer, listen
from tests.support.engines import SMALL, wait_until
from tests.support.forks import ForkedProcess

HEADRACE = [sys.executable, "-m", "headrace"]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Client(httpx.Client):
    def __init__(self, port, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.openai_url = f"{self.url}/v1"
        # It speaks plain HTTP, and `verify` would spend 20 ms on loading certificates.
        super().__init__(base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=False)

    def ask(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def events(self, path, **body):
        response = self.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def load(self):
        return self.get("/server_info").json()["internal_states"][0]

    def health(self):
        """Of each worker behind a router."""
        return [worker["is_healthy"] for worker in self.get("/workers").json()["workers"]]


@contextmanager
def serve_in_process(folder, port=0, **flags):
    """Real HTTP over an engine in this process, where a test can get at its steps."""
    threads = EngineThreads(resolve_flags({"model_path": folder, **SMALL, **flags}), trusted=False)
    server = HttpServer(threads.frontend)
    with listen("127.0.0.1", port) as listener, Client(listener.getsockname()[1], flags.get("api_key")) as client:
        serving = threads.submit(server.serve([listener]))
        try:
            yield client
        finally:
            server.should_exit = True
            serving.result(30)
            threads.close()


@contextmanager
def serve_app(server):
    """Runs a `Server` on a thread, and yields a client."""
    with listen("127.0.0.1", 0) as listener, Client(listener.getsockname()[1]) as client:
        (thread := threading.Thread(target=lambda: uvloop.run(server.serve([listener])), daemon=True)).start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(30)
            assert not thread.is_alive()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command(subcommand, model, *arguments, **flags):
    options = [word for name, value in (SMALL | flags).items() for word in (option(name), str(value))]
    return [*HEADRACE, subcommand, str(model), *options, *arguments]


@contextmanager
def running(arguments, fork=True, **options):
    """A process that is killed on the way out. Popen alone would wait for it, for ever if the test has failed.

    `python -m headrace` is forked, unless `fork` is false.
    """
    start = ForkedProcess if fork and arguments[: len(HEADRACE)] == HEADRACE else subprocess.Popen
    with start(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_to_end(arguments):
    """As `subprocess.run` with its output captured, but forked."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        with running(arguments, stdout=stdout, stderr=stderr) as process:
            status = process.wait(300)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


@contextmanager
def serve_as_users_do(arguments, log, ready="ready to roll", fork=True):
    """Yields the process and a client, once the log says that the server is ready."""
    arguments = [*arguments, "--port", "0", "--log-level", "info"]
    with log.open("w") as file, running(arguments, fork, stderr=file) as process:
        wait_until(lambda: ready in log.read_text() or process.poll() is not None, seconds=300)
        assert process.poll() is None, log.read_text()
        with Client(int(re.search(r"https?://127.0.0.1:(\d+)", log.read_text())[1])) as client:
            yield process, client


@contextmanager
def route_as_users_do(arguments, log, key=None, fork=True):
    """Yields the process and a client, once all of the workers are up."""
    route = [*HEADRACE, "route", *map(str, arguments)]
    with serve_as_users_do(route, log, ready="Routing at", fork=fork) as (process, client):
        if key:
            client.headers["Authorization"] = f"Bearer {key}"
        wait_until(lambda: all(client.health()))
        yield process, client
    assert "Traceback" not in log.read_text()
