"""Mock servers for the tests of `headrace chat` and `headrace batch`."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def mock_server(answer, model=lambda: "stand-in"):
    """The URL of a server that answers a POST with `answer(body)`: a status and content, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(
                *(
                    (200, {"data": [{"id": model(), "owned_by": "headrace"}]})
                    if self.path == "/v1/models"
                    else (404, {})
                )
            )

        def do_POST(self):
            if reply := answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))):
                self.send(*reply)

        def send(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(512)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def dead_url():
    """The port is held, so that no other server can take it, but nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
