"""Keys, origins and TLS."""

import logging
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from headrace import StartupError
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.tls import Tls
from headrace.server.hosts import Hosts
from tests.router.mocks import route_in_process
from tests.server.routes import body_for
from tests.support.engines import wait_until
from tests.support.servers import Client, command, route_as_users_do, run_to_end, serve_as_users_do, serve_in_process

KEY, ADMIN_KEY, PASSWORD = "made-up-key", "made-up-admin-key", "made-up-password"
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
OPEN = {"/health", "/health_generate", "/ready", "/metrics", "/"}
ADMIN_WORDS = ("weight", "lora_adapter", "memory", "_generation", "profile", "flush", "abort")


@pytest.fixture(scope="module")
def server(tiny_llama):
    flags = {"admin_api_key": ADMIN_KEY, "enable_metrics": True, "allowed_origins": [FRIEND], "log_requests": True}
    with serve_in_process(tiny_llama, api_key=KEY, **flags) as client:
        yield client


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-passout", f"pass:{PASSWORD}"], cwd=folder, check=True)
    return {"ssl_certfile": str(folder / "cert"), "ssl_keyfile": str(folder / "key"), "ssl_keyfile_password": PASSWORD}


def routes_of(server):
    paths = server.get("/openapi.json").json()["paths"]
    assert len(paths) > 40
    return [(method, path) for path, methods in paths.items() for method in methods]


def test_the_key_guards_all_but_health_metrics_and_the_page(server):
    unlisted = [("get", "/openapi.json"), ("get", "/not/a/route"), ("get", "/health/%2e%2e/server_info"), ("get", "/")]
    unlisted.append(("get", "/weights_fingerprint"))
    for key in (None, "wrong", KEY[:-1], KEY + "x"):
        with Client(server.port, key) as stranger:
            for method, path in routes_of(server) + unlisted:
                assert stranger.request(method, path).status_code == (200 if path in OPEN else 401), path
            assert stranger.get("/playground/%2e%2e/server_info").status_code == 404


def test_what_changes_the_server_needs_the_admin_key_and_no_key_is_ever_shown(server, caplog):
    caplog.set_level(logging.DEBUG, "headrace")
    for method, path in routes_of(server):
        reply = server.request(method, path, json={} if method != "get" else None)
        assert (reply.status_code == 401) == any(word in path for word in ADMIN_WORDS), path
        assert KEY not in reply.text and ADMIN_KEY not in reply.text
    assert server.get("/weights_fingerprint").status_code == 401
    server.ask("/generate", **body_for("/generate"))
    wait_until(lambda: "Finished" in caplog.text)  # logged after the reply is sent
    assert KEY not in caplog.text and ADMIN_KEY not in caplog.text


def test_only_a_page_of_an_allowed_origin_may_call(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in ((FRIEND, True), (STRANGER, False)):
        page = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        with Client(server.port) as browser:
            preflight = browser.options("/generate", headers=page | asking)
        reply = server.post("/generate", json=body_for("/generate"), headers=page)
        assert (preflight.status_code, reply.status_code) == ((200, 200) if allowed else (400, 403))
        for each in (preflight, reply):
            assert each.headers.get("Access-Control-Allow-Origin") == (origin if allowed else None)
    assert server.get("/v1/models", headers={"Sec-Fetch-Site": "same-origin"}).status_code == 200


def test_over_plain_http_a_page_is_known_by_its_origin_through_a_router_too(server, tmp_path):
    with route_as_users_do([server.url], tmp_path / "log", KEY) as (_, router):
        for target in (server, router):
            replies = [target.get("/v1/loads", headers={"Origin": each}) for each in (target.url, FRIEND, STRANGER)]
            assert [reply.status_code for reply in replies] == [200, 200, 403]
            assert replies[1].headers["Access-Control-Allow-Origin"] == FRIEND
            asking = {"Origin": FRIEND, "Access-Control-Request-Method": "GET"}
            assert target.options("/v1/loads", headers=asking).status_code == 200


def test_a_page_that_points_its_own_name_at_loopback_is_refused(tiny_llama):
    def as_page(host):
        return {"Host": host, "Origin": f"http://{host}"}

    forged = {"X-Forwarded-Host": "localhost", "X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.1"}

    with serve_in_process(tiny_llama) as server, route_in_process(server.url) as router:
        for target in (server, router):
            for host in ("stranger.example:30000", "localhost.stranger.example", "127.0.0.1.example", "stranger", "[a"):
                reply = target.post("/generate", json=body_for("/generate"), headers=as_page(host) | forged)
                assert reply.status_code == 403 and "--allowed-hosts" in reply.text
            for path in ("/server_info", "/flush_cache", "/metrics", "/workers"):  # a page's GET has no Origin
                assert target.get(path, headers={"Host": "stranger.example"}).status_code == 403
            assert target.get("/playground/%2e%2e/server_info", headers={"Host": "stranger.example"}).status_code == 404
            assert target.get("/ready", headers={"Host": "balancer.example"}).status_code == 200
            for host in ("localhost:8080", "LOCALHOST.", "app.localhost", "[::1]:9", "192.0.2.1", socket.gethostname()):
                assert target.get("/v1/models", headers=as_page(host)).status_code == 200, host
            for host in ("upstream", "host.docker.internal:30000", "llm.default.svc.cluster.local"):
                assert target.get("/v1/models", headers={"Host": host}).status_code == 200
        with route_in_process(server.url, "--allowed-hosts", "llm.example") as proxied:
            assert proxied.post("/generate", json=body_for("/generate"), headers=as_page("llm.example")).is_success


@pytest.mark.parametrize(
    ("change", "is_answered"),
    [
        ({}, False),
        ({"allowed": ["LLM.example"]}, True),
        ({"allowed": ["*"]}, True),
        ({"host": "llm.example"}, True),
        ({"origins": ["https://llm.example"]}, True),
        ({"is_https": True}, True),
        ({"needs_key": True}, True),
        ({"address": "192.0.2.1"}, True),
        ({"allowed": ["other.example"], "needs_key": True, "address": "192.0.2.1"}, False),
    ],
    ids=str,
)
def test_a_name_is_refused_only_if_nothing_else_guards_the_call_or_others_were_listed(change, is_answered):
    options = {"host": "127.0.0.1", "allowed": [], "origins": [], "is_https": False} | change
    scope = {"server": (options.pop("address", "127.0.0.1"), 80), "headers": [(b"host", b"llm.example:8443")]}
    needs_key = options.pop("needs_key", False)
    assert (Hosts(**options).refusal(scope, needs_key) is None) == is_answered


def test_it_serves_https_with_an_encrypted_key(tiny_llama, tmp_path, certificate):
    trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
    with serve_as_users_do(command("serve", tiny_llama, **certificate), tmp_path / "log") as (_, plain):
        with httpx.Client(base_url=f"https://127.0.0.1:{plain.port}", verify=trust, trust_env=False) as client:
            assert client.post("/generate", json=body_for("/generate")).status_code == 200
            assert PASSWORD not in client.get("/server_info").text
        with pytest.raises(httpx.TransportError):
            plain.get("/health")
    log = (tmp_path / "log").read_text()
    assert f"https://127.0.0.1:{plain.port}" in log and PASSWORD not in log


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ssl_keyfile_password": None}, "needs --ssl-keyfile-password"),
        ({"ssl_keyfile_password": "wrong"}, "cannot be used"),
        ({"ssl_keyfile": "nowhere"}, "--ssl-keyfile nowhere is not a file"),
        ({"ssl_certfile": None}, "without --ssl-certfile"),
    ],
)
def test_a_certificate_that_cannot_be_used_is_refused_before_the_model_loads(certificate, change, message):
    with pytest.raises(StartupError, match=message):
        Tls.of(resolve_flags({"model_path": "m"} | certificate | change))


@pytest.mark.parametrize(
    ("flags", "warns"), [({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_key": KEY}, False), ({}, False)]
)
def test_listening_beyond_loopback_with_no_key_warns(flags, warns):
    """The model is missing, so nothing is ever served."""
    ended = run_to_end(command("serve", "/no/such/model", port=0, **flags))
    assert "There is no folder" in ended.stderr and ("Set --api-key" in ended.stderr) == warns
