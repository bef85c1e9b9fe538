"""Mock workers on the loopback interface, and a router in this process."""

import asyncio
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from headrace.cli.parser import Parser
from headrace.config.options import options_of
from headrace.launch.serve import listen
from headrace.router.app import Router
from headrace.router.options import RouterOptions, resolve_router_options
from headrace.router.workers import open_session
from headrace.server.http import Server
from tests.support.engines import wait_until
from tests.support.servers import Client


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or each body would wait 40 ms for the acknowledgement of its headers

    def do_GET(self):
        if self.path == "/health":
            return self.server.on_health(self)
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            return self.reply({"error": "Unauthorized"}, 401)
        return self.reply(self.server.info)

    def do_OPTIONS(self):
        self.vanish()

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])) or "{}")
        self.server.bodies.append(self.body)
        self.server.on_post(self)

    def reply(self, content, status=200):
        self.begin(status, {"content-type": "application/json", "content-length": len(body := json.dumps(content))})
        self.wfile.write(body.encode())

    def break_off(self, *chunks):
        """Begins a stream, and closes the connection within it."""
        self.begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.vanish()

    def vanish(self):
        self.close_connection = True

    def hang(self):
        """Until the router closes the connection."""
        self.rfile.read()
        self.server.abandoned.append(self.path)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class MockWorker(ThreadingHTTPServer):
    def __init__(self, on_post=None, **info):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.info, self.bodies, self.abandoned = info, [], []
        self.key = None
        self.on_post = on_post or (lambda exchange: exchange.reply({"from": self.url}))
        self.on_health = lambda exchange: exchange.reply(None)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


def router_options(*arguments):
    parser = Parser()
    parser.add_options(options_of(RouterOptions).values())
    return resolve_router_options(vars(parser.parse_args(list(map(str, arguments)))))


@contextmanager
def route_in_process(*arguments, key=None):
    options, servers = router_options("--health-check-interval-secs", 0.05, *arguments), []

    async def run():
        async with open_session(options) as session:
            router = Router(options, session)
            watching = asyncio.create_task(router.watch())
            servers.append(Server(router, 1))
            await servers[0].serve([listener])
            watching.cancel()

    with listen("127.0.0.1", 0) as listener, Client(listener.getsockname()[1], key) as client:
        (thread := threading.Thread(target=asyncio.run, args=(run(),))).start()
        try:
            wait_until(lambda: all(client.health()))
            yield client
        finally:
            servers[0].should_exit = True
            thread.join()
