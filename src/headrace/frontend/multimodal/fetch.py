"""Fetches images and audio from URLs, data URIs and files, but nothing that the sender should not reach (SSRF)."""

import asyncio
import base64
import ipaddress
import socket
import stat
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from headrace.config.server_args import Flags
from headrace.errors import RequestError
from headrace.frontend.limits import MAX_MEDIA_BYTES
from headrace.version import __version__

SCHEMES = ("http://", "https://")
MAX_CONCURRENT_DOWNLOADS = 16  # downloads of one call
MAX_BUFFERED_BYTES = 4 << 30
MOST_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
LONGEST_PATH = 4096
HEADERS = {"User-Agent": f"headrace/{__version__}", "Accept-Encoding": "identity"}
EMBEDDING_IPV4 = tuple(map(ipaddress.ip_network, ("::ffff:0:0/96", "64:ff9b::/96")))

Source = str | Path


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        embeds = any(parsed in network for network in EMBEDDING_IPV4)
        parsed = ipaddress.IPv4Address(int(parsed) & 0xFFFFFFFF) if embeds else parsed.sixtofour or parsed
    return parsed.is_global and not (
        parsed.is_multicast or parsed.is_reserved or getattr(parsed, "is_site_local", False)
    )


class PinnedResolver(AbstractResolver):
    """Answers with the addresses that were checked, since a second look-up could give others."""

    def __init__(self, addresses: list[ResolveResult]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        return self._addresses

    async def close(self) -> None:
        pass


class BufferedBytes:
    """Counts the bytes of the files that all unfinished calls hold."""

    def __init__(self) -> None:
        self._count = 0
        self._lock = threading.RLock()  # a finaliser may run while its own thread holds this

    def add(self, nbytes: int) -> int:
        with self._lock:
            self._count += nbytes
            return self._count


class Reservation:
    """One call's share of `BufferedBytes`, released when this object is garbage collected."""

    def __init__(self, buffered: BufferedBytes, bounded: bool) -> None:
        self._buffered = buffered
        self._bounded = bounded
        self._nbytes = 0

    def grow(self, nbytes: int) -> None:
        self._nbytes += nbytes
        total = self._buffered.add(nbytes)
        if self._bounded and self._nbytes > MAX_MEDIA_BYTES:
            raise RequestError(f"with it the call's files exceed {MAX_MEDIA_BYTES >> 20} MiB", 413)
        if self._bounded and total > MAX_BUFFERED_BYTES:
            raise RequestError(
                f"the files of unfinished calls fill {MAX_BUFFERED_BYTES >> 20} MiB. Try again later", 503
            )

    def release(self) -> None:
        self._buffered.add(-self._nbytes)
        self._nbytes = 0

    __del__ = release


class Fetcher:
    def __init__(self, flags: Flags, trusted: bool) -> None:
        """A `trusted` caller is this process itself, which can read any file and reach any address anyway."""
        self._flags = flags
        self._trusted = trusted
        self._buffered = BufferedBytes()
        allowed = flags.allowed_local_media_path
        self._folder = None if allowed is None else Path(allowed).expanduser().resolve()
        self._hosts = {host.lower() for host in flags.allowed_media_domains}

    def fetch(self, sources: Mapping[Source, str]) -> tuple[dict[Source, bytes], Reservation]:
        """Blocks until all have come, or one has failed. Each has the name by which an error calls it."""
        reservation = Reservation(self._buffered, bounded=not self._trusted)
        try:
            return self._fetch(sources, reservation), reservation
        except BaseException:
            reservation.release()  # its traceback may live on
            raise

    def _fetch(self, sources: Mapping[Source, str], reservation: Reservation) -> dict[Source, bytes]:
        urls = {source: name for source, name in sources.items() if str(source)[:8].lower().startswith(SCHEMES)}
        files = {}
        for source in sources.keys() - urls.keys():
            with self._naming(sources[source]):
                files[source] = self._read(source) if isinstance(source, Path) else self._decode(source)
                self._check_size(len(files[source]))
                reservation.grow(len(files[source]))
        if urls:  # on a loop of its own: the caller's thread may run one, and `asyncio.run` would wait for a slow DNS
            with ThreadPoolExecutor(1) as thread, closing(asyncio.new_event_loop()) as loop:
                thread.submit(loop.run_until_complete, self._download_all(urls, files, reservation)).result()
        return files

    async def _download_all(
        self, urls: Mapping[Source, str], files: dict[Source, bytes], reservation: Reservation
    ) -> None:
        """Over HTTP all share one deadline. A trusted caller's batch may be of any size, so there each has its own."""
        turns, seconds = asyncio.Semaphore(MAX_CONCURRENT_DOWNLOADS), self._flags.media_fetch_timeout

        async def download(url: Source) -> None:
            with self._naming(urls[url]):
                async with asyncio.timeout(None if self._trusted else seconds), turns, asyncio.timeout(seconds):
                    files[url] = await self._download(URL(str(url)), reservation)

        try:
            async with asyncio.TaskGroup() as downloads:
                for url in urls:
                    downloads.create_task(download(url))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
            return
        except RequestError as error:
            cause, status = str(error), error.status
        except TimeoutError:
            cause, status = f"it did not come within {self._flags.media_fetch_timeout:g} s (--media-fetch-timeout)", 400
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause, status = f"it cannot be fetched ({error})", 400
        raise RequestError(f"{name} cannot be used: {cause}.", status)

    def _decode(self, source: str) -> bytes:
        scheme = source[:7].lower()
        if scheme == "file://":
            return self._read(Path(unquote(source[7:].removeprefix("localhost"))))
        if scheme.startswith("data:"):
            header, _, payload = source.partition(",")
            if not header.lower().endswith(";base64"):
                return unquote_to_bytes(payload)
            if (data := _from_base64(unquote(payload))) is None:
                raise RequestError("its data URI is not valid base64")
            return data
        if "://" in source[:32]:
            raise RequestError("a URL must begin with http://, https://, file:// or data:")
        # A JPEG's base64 begins with a slash, but none has a dot, as the name of nearly every file does.
        if (data := _from_base64(source)) is not None and not self._names_file(source):
            return data
        if len(source) > LONGEST_PATH:
            raise RequestError("it is not valid base64")
        return self._read(Path(source))

    def _names_file(self, source: str) -> bool:
        with suppress(OSError):
            return len(source) <= LONGEST_PATH and self._may_read(Path(source)) and Path(source).is_file()
        return False

    def _may_read(self, path: Path) -> bool:
        return self._trusted or (self._folder is not None and path.resolve().is_relative_to(self._folder))

    def _read(self, path: Path) -> bytes:
        path = path.expanduser() if self._trusted else path
        if not self._may_read(path):
            raise RequestError("a local file must lie in the folder that --allowed-local-media-path names")
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise RequestError("it is not a regular file")
        self._check_size(status.st_size)
        return path.read_bytes()

    async def _download(self, url: URL, reservation: Reservation) -> bytes:
        for _ in range(MOST_REDIRECTS + 1):
            connector = aiohttp.TCPConnector(resolver=PinnedResolver(await self._resolve(url)))
            async with (
                aiohttp.ClientSession(connector=connector, headers=HEADERS, auto_decompress=False) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise RequestError(f"{url.host} answered with the status {response.status}")
                self._check_size(response.content_length or 0)
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    self._check_size(len(data))
                    reservation.grow(len(chunk))
                return bytes(data)
        raise RequestError(f"it is redirected more than {MOST_REDIRECTS} times")

    async def _resolve(self, url: URL) -> list[ResolveResult]:
        host, port = url.raw_host, url.port
        if url.scheme not in ("http", "https") or not host or port is None:
            raise RequestError("it leads to a URL that is not http or https")
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        allowed = self._trusted or not self._hosts.isdisjoint((host, f"{host}:{port}"))
        if not (allowed or all(is_public(str(address[0])) for *_, address in found)):
            raise RequestError(f"{host}:{port} is not a public address, and --allowed-media-domains does not list it")
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=family, proto=proto, flags=0)
            for family, _, proto, _, address in found
        ]

    def _check_size(self, size: int) -> None:
        if size > self._flags.max_media_bytes:
            raise RequestError(f"it is larger than {self._flags.max_media_bytes} bytes (--max-media-bytes)", 413)


def _from_base64(text: str) -> bytes | None:
    """In either alphabet, with or without padding and line breaks."""
    compact = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), validate=True)
    except ValueError:
        return None
