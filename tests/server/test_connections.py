"""What a client can make the HTTP server hold or wait for. The application is a stand-in, so no engine starts."""

import asyncio
import resource
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse, IncompleteRead

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from headrace.errors import RequestError
from headrace.server import body_budget, http
from headrace.server.errors import error_response
from headrace.server.request_body import read_bytes
from tests.router.mocks import MockWorker
from tests.support.engines import wait_until
from tests.support.rotation import slow_except
from tests.support.servers import serve_app, serve_as_users_do

MIB = 1 << 20
REPLY_BYTES = 16 * MIB  # more than the kernel's buffers take


class App:
    def __init__(self):
        self.budget = body_budget.BodyBudget(4 * MIB)
        self.holds = True
        self.calls = 0

    async def __call__(self, scope, receive, send):
        self.calls += 1
        with self.budget.reserve(scope), suppress(ClientDisconnect):
            try:
                await read_bytes(Request(scope, receive))
                while scope["path"] == "/hold" and self.holds:
                    await asyncio.sleep(0.01)
                reply = Response(bytes(REPLY_BYTES if scope["path"] == "/large" else 1))
            except RequestError as error:
                reply = error_response("", error)
            await reply(scope, receive, send)


@pytest.fixture
def app():
    return App()


@pytest.fixture
def server(app, monkeypatch):
    monkeypatch.setattr(http, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(http, "SHORT_SECONDS", 1)
    return http.Server(app, grace_seconds=300)


@pytest.fixture
def client(server, caplog):
    with serve_app(server) as client:
        yield client
    assert not [each for each in caplog.get_records("call") if each.exc_info or each.levelname == "ERROR"]


@pytest.fixture
def send(client):
    """Opens a connection that lasts as long as the test."""
    with ExitStack() as stack:
        yield lambda content: stack.enter_context(connect(client.port, content))


def connect(port, content):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(content)
    return connection


def post(path, length=0, sent=None):
    return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path.encode(), length) + b" " * (sent or length)


def reply_on(connection):
    (reply := HTTPResponse(connection)).begin()
    return reply


@pytest.mark.parametrize(
    "start", [b"GET /", b"GET / HTTP/1.1\r\nName: ", b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 20_000], ids=len
)
def test_headers_are_refused_before_they_end_and_the_reply_survives_the_rest(app, send, start):
    connection = send(post("/", MIB))
    assert reply_on(connection).read() == b"\0"
    connection.sendall(start + b"a" * 20 * MIB)
    reply = reply_on(connection)
    assert (reply.status, app.calls) == (431, 1) and b"64 KiB" in reply.read()


def test_headers_at_the_limit_are_served_again_and_again(send):
    connection = send(b"")
    for _ in range(3):
        connection.sendall(b"GET / HTTP/1.1\r\nName: ".ljust((64 << 10) - 4, b"a") + b"\r\n\r\n")
        assert reply_on(connection).read() == b"\0"


def test_endless_trailers_close_the_connection(app, send):
    connection = send(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nName: ")
    with suppress(ConnectionError):
        connection.sendall(b"a" * MIB)
        assert connection.recv(1) == b""


def test_a_flood_of_pipelined_requests_closes_the_connection(app, send):
    with suppress(ConnectionError):
        assert send(post("/") * 1000).recv(1) == b""
    wait_until(lambda: app.calls == 1)


def test_a_full_server_says_503_answers_health_and_takes_back_idle_connections(app, server, client, send, caplog):
    server.capacity = 2
    held, silent = send(post("/hold")), send(b"")
    refusal = reply_on(send(post("/", MIB)))
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1") and "ulimit -Hn" in caplog.text
    assert client.get("/health").status_code == 200
    assert reply_on(silent).status == 503
    wait_until(lambda: client.get("/").status_code == 200)
    app.holds = False
    assert reply_on(held).status == 200


@pytest.mark.parametrize("hard_limit", slow_except([128, 4096], 4096))
def test_under_a_low_limit_of_files_each_of_many_clients_is_answered_or_gets_503(tmp_path, hard_limit):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < hard_limit:
        pytest.skip("the hard limit is lower")
    limited = ["sh", "-c", f'ulimit -Sn 128 && ulimit -Hn {hard_limit} && exec "$@"', "sh"]
    with MockWorker() as worker, ExitStack() as stack:
        route = [*limited, sys.executable, "-m", "headrace", "route", worker.url]
        _, router = stack.enter_context(serve_as_users_do(route, tmp_path / "log", ready="is up"))
        idle = [stack.enter_context(connect(router.port, b"")) for _ in range(200)]
        statuses = set()
        for each in idle:
            each.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            statuses.add(reply_on(each).status)
    assert statuses == ({200, 503} if hard_limit == 128 else {200})
    assert ("further ones get 503" in (tmp_path / "log").read_text()) == (hard_limit == 128)


def test_an_idle_connection_is_kept_for_longer_than_the_minute_for_which_proxies_reuse_it(server):
    assert server.config.timeout_keep_alive > 60


def test_a_body_that_stops_coming_gets_408(send, monkeypatch):
    monkeypatch.setattr(http, "IDLE_SECONDS", 0.2)
    assert reply_on(send(post("/", 10, sent=5))).status == 408


def test_calls_together_hold_no_more_than_the_budget_and_small_ones_still_pass(app, client, send):
    held = [send(post("/hold", MIB)) for _ in range(3)]
    wait_until(lambda: app.budget.used == 3 * MIB and not app.budget.uploads)
    refusal = client.post("/", content=b" " * MIB)
    assert refusal.status_code == 503 and "--max-buffered-bytes" in refusal.text
    assert client.post("/", content=b" " * 1000).status_code == 200
    app.holds = False
    assert [reply_on(each).status for each in held] == [200] * 3
    wait_until(lambda: app.budget.used == 0)
    assert client.post("/", content=b" " * 5 * MIB).status_code == 200


@pytest.mark.parametrize(("sent", "slow_seconds"), [([5 * MIB // 2], 300), ([MIB // 2] * 5, 0)], ids=["large", "slow"])
def test_unfinished_uploads_give_way(app, client, send, monkeypatch, sent, slow_seconds):
    monkeypatch.setattr(body_budget, "SLOW_SECONDS", slow_seconds)
    send(post("/", 60 * MIB, sent=1))  # what is only declared counts against no budget
    stalled = [send(post("/", 60 * MIB, each)) for each in sent]
    wait_until(lambda: app.budget.used == sum(sent) + 1)
    assert client.post("/", content=b" " * MIB).status_code == 200
    evicted, _, _ = select.select(stalled, [], [], 30)
    assert reply_on(evicted[0]).status == 503


def test_a_shutdown_drops_a_client_that_never_reads_and_waits_for_one_that_reads_slowly(app, server, send):
    never, slow, uploading = send(post("/large")), send(post("/large")), send(post("/", 10, sent=5))
    wait_until(lambda: app.calls == 3)
    server.should_exit = True
    reply, received = reply_on(slow), 0
    for _ in range(40):  # for twice as long as a silent client is given, and too little to empty the kernel's buffer
        received += len(reply.read(24 << 10))
        time.sleep(0.05)
    assert received + len(reply.read()) == REPLY_BYTES
    wait_until(lambda: not server.server_state.connections)
    assert reply_on(uploading).status == 503
    with pytest.raises(IncompleteRead):
        reply_on(never).read()


def test_a_request_that_outlasts_the_grace_period_leaves_no_traceback(app, caplog):
    with ExitStack() as stack, serve_app(http.Server(app, grace_seconds=0)) as client:
        stack.enter_context(connect(client.port, post("/hold")))
        wait_until(lambda: app.calls)
    assert [each.getMessage() for each in caplog.records if each.levelname != "INFO"] == [
        "Ending 1 requests that have not finished."
    ]
