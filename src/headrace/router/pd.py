"""PD disaggregation routing: sends a request to a prefill and a decode server at once, with one `bootstrap_room`."""

import asyncio
import logging
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.responses import Response

from headrace.router.proxy import Proxy
from headrace.router.request import ProxyRequest
from headrace.router.workers import Pool, RemoteWorker, WorkerLost

PD_PATHS = frozenset({"/generate", "/v1/completions", "/v1/chat/completions"})
ROOM_BITS = 63

logger = logging.getLogger(__name__)


class PDProxy:
    def __init__(self, prefills: Pool, given_ports: dict[str, int | None]) -> None:
        self._prefills = prefills
        self._given_ports = given_ports

    async def attempt(self, proxy: Proxy, decode: RemoteWorker, request: ProxyRequest) -> Response | None:
        """As `Proxy.attempt`. Whatever goes wrong with the prefill server, the decode server then works alone."""
        if request.path in PD_PATHS and request.fields and (candidates := self._prefills.healthy()):
            async with asyncio.TaskGroup() as tasks:
                paired = asyncio.get_running_loop().create_future()
                prefilling = tasks.create_task(self._prefill(candidates, request, paired))
                await asyncio.wait([paired, prefilling], return_when=asyncio.FIRST_COMPLETED)
                if paired.done():
                    decoding = tasks.create_task(proxy.attempt(decode, paired.result()))
                    await asyncio.wait([decoding, prefilling], return_when=asyncio.FIRST_COMPLETED)
                    if decoding.done() or proxy.begun or prefilling.result():
                        outcome = await decoding
                        prefilling.cancel()
                        return outcome
                    decoding.cancel()  # or it might wait for the KV transfer until its timeout
        return await proxy.attempt(decode, request)

    async def _prefill(
        self, candidates: list[RemoteWorker], request: ProxyRequest, paired: asyncio.Future[ProxyRequest]
    ) -> bool:
        """Returns whether the prefill succeeded. Its response is otherwise discarded."""
        with self._prefills.acquire(request, candidates) as worker, suppress(WorkerLost):
            if (port := await self._bootstrap_port(worker, request)) is not None:
                paired.set_result(_with_bootstrap_info(request, urlsplit(worker.url).hostname, port))
                return (await worker.ask(paired.result())).status_code == 200
        return False

    async def _bootstrap_port(self, worker: RemoteWorker, request: ProxyRequest) -> int | None:
        """Queried with the client's API key, since the router has none."""
        if given := self._given_ports[worker.url]:
            return given
        if worker.bootstrap_port is None and (info := await worker.info(request)):
            is_prefill = info.get("disaggregation_mode") == "prefill"
            worker.bootstrap_port = info.get("disaggregation_bootstrap_port", 0) if is_prefill else 0
            if not worker.bootstrap_port:
                logger.warning("%s is not used, since it runs without --disaggregation-mode prefill.", worker.url)
        return worker.bootstrap_port or None


def _with_bootstrap_info(request: ProxyRequest, host: str | None, port: int) -> ProxyRequest:
    if (size := request.batch_size) is None:
        return request.with_fields(bootstrap_host=host, bootstrap_port=port, bootstrap_room=secrets.randbits(ROOM_BITS))
    rooms = [secrets.randbits(ROOM_BITS) for _ in range(size)]
    return request.with_fields(bootstrap_host=[host] * size, bootstrap_port=[port] * size, bootstrap_room=rooms)
