"""`headrace route`: runs the router."""

import asyncio
import logging
import socket

import uvloop

from headrace.launch.logs import start_logging
from headrace.launch.serve import listen, url_of
from headrace.launch.tls import Tls
from headrace.router.app import Router
from headrace.router.options import RouterOptions
from headrace.router.workers import open_session
from headrace.server.http import Server

logger = logging.getLogger(__name__)


def route(options: RouterOptions) -> None:
    start_logging(options.log_level, options.log_format)
    with listen(options.host, options.port) as listener:
        uvloop.run(run_router(options, listener))


async def run_router(options: RouterOptions, listener: socket.socket) -> None:
    """It listens at once, and answers 503 until a worker is up."""
    tls = Tls.of(options)
    async with open_session(options) as session, asyncio.TaskGroup() as tasks:
        router = Router(options, session)
        watching = tasks.create_task(router.watch())
        logger.info("Routing at %s, to %d workers.", url_of(listener, tls), len(router.workers))
        files_per_client = 3 if options.prefill_urls else 2  # its own connection, and those to its workers
        await Server(router, options.shutdown_grace_period_secs, tls._asdict(), files_per_client).serve([listener])
        watching.cancel()
