"""A failed download from the Hub ends in one line."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from headrace.errors import StartupError
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.download import locate

COMMIT = "a" * 40


class BrokenHub(BaseHTTPRequestHandler):
    """It lists one file of 100 bytes, and fails to deliver it."""

    def answer(self, status, body, length):
        self.send_response(status)
        for name, value in {"Content-Length": length, "ETag": '"tag"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.answer(200, b"", 100)

    def do_GET(self):
        if self.path.startswith("/api/") and self.server.fault != "no listing":
            files = [{"type": "file", "path": "config.json", "size": 100, "oid": COMMIT}]
            model = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
            listing = json.dumps(files if "/tree/" in self.path else model).encode()
            self.answer(200, listing, len(listing))
        elif self.server.fault == "cut short":
            self.answer(200, b"", 100)
        elif self.server.fault == "forbidden":
            self.answer(403, b"", 0)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("fault", ["no listing", "no answer", "cut short", "forbidden"])
def test_a_broken_download_ends_in_one_line(fault, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), BrokenHub) as hub:
        hub.fault = fault
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        download = huggingface_hub.snapshot_download
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k, endpoint=endpoint))
        monkeypatch.setattr("time.sleep", lambda _: None)  # between its tries
        try:
            with pytest.raises(StartupError, match=r"\Aorg/model .* could not be fetched from the Hub: .+\Z"):
                locate(resolve_flags({"model_path": "org/model", "download_dir": str(tmp_path)}))
        finally:
            hub.shutdown()
