"""What a request over HTTP may point at. Every address here is a mock of ours, on the loopback interface."""

import gc
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headrace.frontend.multimodal.fetch import is_public
from tests.support.engines import greedy, wait_until
from tests.support.servers import serve_in_process
from tests.support.vision import data_uri, file_of, picture

PICTURE = picture(40, 30)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits += 1
        _, action, *rest = self.path.split("/", 2)
        self.send_response({"to": 302, "again": 307, "missing": 404}.get(action, 200))
        if action in ("to", "again"):
            self.send_header("Location", rest[0] if rest else self.path)
        self.end_headers()
        with suppress(OSError):
            while action in ("endless", "dripping"):
                self.wfile.write(b"x" * (4096 if action == "endless" else 1))
                time.sleep(0 if action == "endless" else 0.05)
            self.wfile.write(file_of(PICTURE))

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.hits, host.name = 0, f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def listed():
    with mock_host() as host:
        yield host


@pytest.fixture
def unlisted():
    with mock_host() as host:
        yield host


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    (root / "open").mkdir()
    for name in ("open/a picture.png", "secret.png"):
        PICTURE.save(root / name)
    (root / "open/link.png").symlink_to(root / "secret.png")
    return root


@pytest.fixture(scope="module")
def allowing(tiny_qwen, listed, folder):
    allowed = {"allowed_media_domains": [listed.name], "allowed_local_media_path": folder / "open"}
    with serve_in_process(tiny_qwen[0], **allowed, max_media_bytes=50_000, media_fetch_timeout=2) as client:
        yield client


def show(client, source):
    body = {"text": "<|image_pad|>", "image_data": source, "sampling_params": greedy(3), "return_logprob": True}
    reply = client.post("/generate", json=body).json()
    return reply["error"]["message"] if "error" in reply else reply["meta_info"]["output_token_logprobs"]


def test_by_default_no_local_address_or_file_is_touched(tiny_qwen, unlisted, folder):
    port = unlisted.server_port
    with serve_in_process(tiny_qwen[0]) as client:
        for host in ("127.0.0.1", "localhost", "2130706433", "0x7f.1", "user@127.0.0.1"):
            assert "--allowed-media-domains" in show(client, f"http://{host}:{port}/picture")
        for source in (folder / "secret.png", f"file://{folder}/secret.png", folder / "absent.png"):
            assert "--allowed-local-media-path" in show(client, str(source))
    assert unlisted.hits == 0


def test_what_is_allowed_gives_the_answer_of_the_same_bytes_sent_inline(allowing, listed, folder):
    sources = [
        f"http://{listed.name}/picture",
        f"http://{listed.name}/to//picture",
        str(folder / "open/a picture.png"),
        (folder / "open/a picture.png").as_uri(),
        data_uri(PICTURE).partition(",")[2],
    ]
    expected = show(allowing, data_uri(PICTURE))
    assert len(expected) == 3
    assert [show(allowing, source) for source in sources] == [expected] * len(sources)


def test_a_batch_fetches_an_image_that_its_prompts_share_once(allowing, listed):
    before, source = listed.hits, f"http://{listed.name}/picture"
    assert len(allowing.ask("/generate", text=["<|image_pad|>"] * 5, image_data=source, sampling_params=greedy(1))) == 5
    assert listed.hits == before + 1


@pytest.mark.slow
def test_text_is_served_while_every_thread_for_media_waits(tiny_qwen, listed, monkeypatch):
    monkeypatch.setattr("headrace.server.app.MEDIA_THREADS", 1)
    with serve_in_process(tiny_qwen[0], allowed_media_domains=[listed.name], media_fetch_timeout=3) as client:
        before = listed.hits
        waiting = threading.Thread(target=show, args=(client, f"http://{listed.name}/dripping"))
        waiting.start()
        wait_until(lambda: listed.hits > before)
        assert client.ask("/generate", text="Hi", sampling_params=greedy(1))["output_ids"]
        assert waiting.is_alive()
        waiting.join()


def test_each_redirect_is_checked(allowing, listed, unlisted, folder):
    assert "--allowed-media-domains" in show(allowing, f"http://{listed.name}/to/http://{unlisted.name}/picture")
    assert "not http or https" in show(allowing, f"http://{listed.name}/to/file://{folder}/secret.png")
    assert unlisted.hits == 0


@pytest.mark.parametrize("path", ["open/../secret.png", "open/link.png"])
def test_no_path_leads_out_of_the_allowed_folder(allowing, folder, path):
    assert "--allowed-local-media-path" in show(allowing, f"{folder}/{path}")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("endless", "--max-media-bytes"),
        ("dripping", "--media-fetch-timeout"),
        ("again", "redirected more than"),
        ("missing", "status 404"),
    ],
)
def test_a_host_that_misbehaves_is_given_up_on(allowing, listed, path, cause):
    assert cause in show(allowing, f"http://{listed.name}/{path}")


def test_addresses_are_judged_as_iana_registers_them():
    """Nothing is contacted."""
    special = ["10.1.2.3", "100.64.0.1", "169.254.1.1", "0.0.0.0", "224.0.1.1", "::1", "fd00::1", "fec0::1"]
    embedded = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not any(map(is_public, special + embedded))
    assert all(map(is_public, ["8.8.8.8", "2001:4860:4860::8888", "64:ff9b::808:808"]))


@pytest.mark.parametrize("kind", ["url", "data"])
def test_files_are_bounded_across_calls_and_count_only_until_their_call_ends(
    allowing, listed, forward_hook, monkeypatch, kind
):
    monkeypatch.setattr("headrace.frontend.multimodal.fetch.MAX_BUFFERED_BYTES", len(file_of(PICTURE)) * 3 // 2)
    source = f"http://{listed.name}/picture" if kind == "url" else data_uri(PICTURE)

    def status():
        body = {"text": "<|image_pad|>", "image_data": source, "sampling_params": greedy(3)}
        return allowing.post("/generate", json=body).status_code

    gc.collect()
    gc.disable()  # an idle server may not collect for long
    try:
        with ThreadPoolExecutor() as threads:
            forward_hook.open.clear()
            calls = [threads.submit(status) for _ in range(2)]
            wait(calls, 60, FIRST_COMPLETED)
            forward_hook.open.set()
        assert 503 in [each.result() for each in calls]
        for _ in range(2):
            wait_until(lambda: status() == 200, seconds=30)
    finally:
        gc.enable()
