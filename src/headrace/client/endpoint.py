"""A server's address and key, requests to it, and their error messages."""

import asyncio
import os
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from aiohttp import ClientConnectorError, ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector
from yarl import URL

from headrace.client.printable import one_line
from headrace.errors import EngineError, RequestError, StartupError

CONNECT_SECONDS = 10.0
KEEPALIVE_SECONDS = 2.0  # less than uvicorn's usual 5, so that no request meets a connection as it is being closed
UNAVAILABLE = 503


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str | None = field(repr=False)
    failure: Callable[[], str | None] = lambda: None  # why it will never answer again, where that can be known
    login: str | None = field(default=None, repr=False)  # user:password, for a proxy's basic authentication
    follows_redirects: bool = False  # aiohttp sends neither key nor login on to another origin

    @classmethod
    def of(cls, url: str, key: str | None, follows_redirects: bool = False) -> Self:
        """From --url and --api-key, as people type them."""
        address, login = _parse_url(url), None
        if address.user or address.password:
            if key:
                raise StartupError("--api-key and a user in --url both need the Authorization header. Give one.")
            login = f"{address.user or ''}:{address.password or ''}"
        else:
            key = key or os.environ.get("OPENAI_API_KEY")
        if key and not key.isprintable():
            raise StartupError("The API key has a line break or another control character in it.")
        path = address.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        return cls(f"{address.origin()}{path}", key, login=login, follows_redirects=follows_redirects)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        elif self.login:
            headers["Authorization"] = f"Basic {b64encode(self.login.encode()).decode()}"
        return headers

    def session(self) -> ClientSession:
        """Only connecting has a time limit, since a reply may take hours."""
        return ClientSession(
            connector=TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=ClientTimeout(sock_connect=CONNECT_SECONDS),
            headers=self.headers,
        )

    @asynccontextmanager
    async def request(
        self, session: ClientSession, path: str, body: bytes | None = None
    ) -> AsyncIterator[ClientResponse]:
        """A connection that fails, also within the block, is a 503. What no retry can fix is no `RequestError`."""
        try:
            method, url = "GET" if body is None else "POST", self.url + path
            async with session.request(method, url, data=body, allow_redirects=self.follows_redirects) as response:
                if response.status == 401 and self.login:
                    raise StartupError(f"The server at {self.url} refused the user and password in --url.")
                if response.status == 401:
                    advice = "refused the API key. Check --api-key" if self.key else "needs a key. Give --api-key"
                    raise StartupError(f"The server at {self.url} {advice}.")
                if response.status == UNAVAILABLE and (failure := self.failure()):
                    raise EngineError(failure)
                yield response
        except ClientConnectorError as error:
            cause = "nothing listens there" if isinstance(error.os_error, ConnectionRefusedError) else error.os_error
            raise RequestError(
                one_line(f"Cannot reach {self.url}: {cause}. Is the server running?"), UNAVAILABLE
            ) from None
        except ClientError as error:
            raise RequestError(one_line(f"The connection to {self.url} broke: {error}"), UNAVAILABLE) from None

    async def get(self, path: str, session: ClientSession | None = None) -> Any:
        try:
            async with (
                asyncio.timeout(CONNECT_SECONDS),
                nullcontext(session) if session else self.session() as opened,
                self.request(opened, path) as reply,
            ):
                content = await read_json(reply)
        except TimeoutError:
            raise RequestError(f"{self.url} has not answered in {CONNECT_SECONDS:g} seconds.", UNAVAILABLE) from None
        if reply.status != 200:
            raise RequestError(f"{self.url}{path} answered {reply.status}: {error_message(content)}", reply.status)
        return content

    async def model_cards(self, session: ClientSession | None = None) -> list[dict[str, Any]]:
        """The first has an id. Asking also shows that the URL and the key are right."""
        match await self.get("/v1/models", session):
            case {"data": [{"id": str()}, *_] as cards}:
                return [card for card in cards if isinstance(card, dict)]
        raise StartupError(f"{self.url}/v1/models lists no model. Is --url that of an OpenAI-compatible server?")


def _parse_url(url: str) -> URL:
    with suppress(ValueError):
        address = URL(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.host:
            return address
    raise StartupError("--url must be like http://localhost:30000, with any key in --api-key.")


async def read_json(response: ClientResponse) -> Any:
    """A body that is not JSON, such as a proxy's page, comes as a string."""
    body = await response.read()
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")


def error_message(content: Any) -> str:
    match content:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return one_line(message)
    return one_line(str(content))
