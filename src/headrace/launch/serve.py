"""`headrace serve`: HTTP and text in this process, and the engine in a child."""

import asyncio
import gc
import logging
import socket
from collections.abc import Coroutine
from typing import Any

import uvicorn
import uvloop

from headrace.contract.errors import EngineError, StartupError
from headrace.contract.flags import Flags
from headrace.frontend import Frontend, ModelText
from headrace.launch.download import locate
from headrace.launch.process import EngineProcess
from headrace.launch.worker import Start
from headrace.server import create_app

LINGER_SECONDS = 2.0  # after the engine dies, so that clients and health checks hear why

logger = logging.getLogger(__name__)


def serve(flags: Flags, process: EngineProcess) -> None:
    with listen(flags.host, flags.port) as listener:  # first, so that a busy port is not found after a long load
        model_folder, tokenizer_folder = locate(flags)
        text = ModelText(flags, model_folder, tokenizer_folder)
        frontend = Frontend(flags, text, process.send)
        start = Start(flags, str(model_folder), str(tokenizer_folder), sorted(text.eos_ids))
        uvloop.run(_run(frontend, process.run(start, frontend.deliver), listener))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host.") from None


def http_server(frontend: Frontend) -> uvicorn.Server:
    app = create_app(frontend)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", backlog=4096))


async def _run(frontend: Frontend, engine: Coroutine[Any, Any, None], listener: socket.socket) -> None:
    server = http_server(frontend)
    reading = asyncio.create_task(engine)
    watching = asyncio.create_task(_supervise(frontend, listener))
    watching.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])  # on SIGTERM or SIGINT, this lets running requests finish
    finally:
        reading.cancel()
    if watching.done():
        watching.result()


async def _supervise(frontend: Frontend, listener: socket.socket) -> None:
    await frontend.started()
    gc.freeze()
    host, port = listener.getsockname()[:2]
    logger.info("Serving %s at http://%s:%d", frontend.model_name, f"[{host}]" if ":" in host else host, port)
    logger.info("The server is fired up and ready to roll!")  # scripts written for SGLang wait for these words
    await frontend.failed.wait()
    await asyncio.sleep(LINGER_SECONDS)
    raise EngineError(frontend.failure)
