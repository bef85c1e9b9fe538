"""A private server for one command: on a free loopback port, behind an API key that never leaves the process."""

import asyncio
import secrets
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import msgspec
import uvloop

from headrace.client.endpoint import Endpoint
from headrace.config.options import option
from headrace.config.parallel import LOOPBACK
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.process_client import EngineProcess
from headrace.launch.replicas import connect
from headrace.launch.serve import HttpServer, listen, url_of
from headrace.launch.tls import Tls
from headrace.launch.tokenizer_bundle import open_tokenizer_bundle

# These concern a server that others reach.
SERVE_ONLY = frozenset({
    "host", "port", "api_key", "allow_admin_without_key", "allowed_origins", "enable_metrics", "node_rank",
    "allowed_hosts", "disaggregation_mode", *Tls._fields,
})  # fmt: skip


@contextmanager
def private_server(values: dict[str, Any]) -> Iterator[Endpoint]:
    flags = _private_flags(values)
    with ExitStack() as stack:
        processes = [stack.enter_context(closing(EngineProcess())) for _ in range(flags.dp_size)]
        listener = stack.enter_context(listen(LOOPBACK, 0))
        async_engine, replicas = connect(flags, open_tokenizer_bundle(flags, trusted=False), processes)
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        loop = runner.get_loop()
        for process, replica in zip(processes, replicas, strict=True):
            stack.callback(loop.create_task(process.run(*replica)).cancel)
        runner.run(async_engine.started())  # on this thread, so that Ctrl-C ends a long load
        server = HttpServer(async_engine)
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])], daemon=True)
        thread.start()
        try:
            yield Endpoint(url_of(listener), flags.api_key, lambda: async_engine.failure)
        finally:
            server.should_exit = True
            thread.join()


def _private_flags(values: dict[str, Any]) -> Flags:
    flags = resolve_flags({"decode_log_interval": 0} | values)  # those lines would cut through the command's own
    for field in msgspec.structs.fields(Flags):
        if field.name in SERVE_ONLY and getattr(flags, field.name) not in (field.default, []):
            raise StartupError(f"{option(field.name)} is for `headrace serve`. To use a running server, give --url.")
    return msgspec.structs.replace(flags, api_key=secrets.token_urlsafe())
