"""The router's command-line options (`headrace route`), named as in sglang-router."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from headrace.config.options import About, Count, Parse, Positive, convert_options
from headrace.config.server_args import MAX_BUFFERED_BYTES, HostName, LogFormat, LogLevel, Port
from headrace.errors import StartupError
from headrace.router.policy import Balance

BALANCE = Balance()


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        if plain and parts.scheme in ("http", "https"):
            return text.rstrip("/")
    except ValueError:
        pass
    raise StartupError(f"{text} is not a worker's URL, which looks like http://127.0.0.1:30001.")


def _prefill(words: list[str]) -> tuple[str, int | None]:
    url, *rest = words
    match [word.lower() for word in rest]:
        case [] | ["none"]:
            return _url(url), None
        case [port] if port.isdecimal() and 0 < int(port) <= 65535:
            return _url(url), int(port)
    raise StartupError(f"--prefill takes one URL and perhaps a bootstrap port, but {' '.join(rest)} follows {url}.")


Url = Annotated[str, Parse(_url)]
Prefill = Annotated[tuple[str, int | None], Parse(_prefill, list)]
Seconds = Annotated[float, Meta(ge=0.01, le=1e9)]
AS_FOR_SERVE = About("as for `headrace serve`")


class RouterOptions(Struct, frozen=True, kw_only=True):
    urls: Annotated[list[Url], About("servers of one model", positional=True, nargs="*", metavar="URL")] = []
    worker_urls: Annotated[list[Url], About("the same", metavar="URL")] = []
    prefill: Annotated[
        list[Prefill], About("a prefill server, then any bootstrap port", action="append", metavar="URL")
    ] = []
    decode: Annotated[list[Url], About("a decode server", metavar="URL")] = []
    pd_disaggregation: Annotated[bool, About("implied by --prefill and --decode")] = False
    policy: Annotated[Literal["cache_aware", "round_robin"], About("the load balancing policy")] = "cache_aware"
    balance_abs_threshold: Annotated[
        int, Meta(ge=0), About("requests by which a worker may exceed the least loaded")
    ] = BALANCE.requests
    balance_rel_threshold: Annotated[float, Meta(ge=1, le=1e9), About("or the factor by which it may")] = BALANCE.factor
    retry_max_retries: Annotated[int, Meta(ge=0), About("other workers to try, before a reply has begun")] = 3
    health_check_interval_secs: Annotated[Seconds, About("between a worker's health checks")] = 1.0
    health_check_timeout_secs: Annotated[Seconds, About("for a health check, or for connecting")] = 3.0
    health_failure_threshold: Annotated[Positive, About("unanswered checks after which its requests are given up")] = 2
    shutdown_grace_period_secs: Annotated[float, Meta(ge=0, le=1e9), About("for running requests, after SIGTERM")] = 300
    host: Annotated[str, About("the address to listen on")] = "127.0.0.1"
    port: Annotated[Port, About("the port to listen on; 0 takes a free one")] = 30000
    allowed_hosts: Annotated[
        list[HostName], About("this router's names in the Host header, such as a proxy passes on, or *")
    ] = []
    max_buffered_bytes: Annotated[Count, About("of all calls' bodies together; more get a 503")] = MAX_BUFFERED_BYTES
    ssl_certfile: Annotated[str | None, AS_FOR_SERVE] = None
    ssl_keyfile: Annotated[str | None, AS_FOR_SERVE] = None
    ssl_keyfile_password: Annotated[str | None, AS_FOR_SERVE] = None
    ssl_ca_certs: Annotated[str | None, AS_FOR_SERVE] = None
    log_level: Annotated[LogLevel, About("the least severe messages to show")] = "info"
    log_format: Annotated[LogFormat, About("json writes one object on each line")] = "text"

    @property
    def workers(self) -> list[str]:
        """Those that answer clients: whole servers, or decode servers."""
        return self.urls + self.worker_urls + self.decode

    @property
    def prefill_urls(self) -> dict[str, int | None]:
        """Each with its bootstrap port, if that was given."""
        return dict(self.prefill)


def resolve_router_options(given: dict[str, Any]) -> RouterOptions:
    options = convert_options(RouterOptions, given)
    if options.pd_disaggregation or options.prefill or options.decode:
        if options.urls or options.worker_urls or not (options.prefill and options.decode):
            raise StartupError("Splitting prefill and decode needs both --prefill and --decode, and no other workers.")
    elif not options.workers:
        raise StartupError("Name at least one worker, as in `headrace route http://127.0.0.1:30001`.")
    if options.policy == "round_robin" and given.keys() & {"balance_abs_threshold", "balance_rel_threshold"}:
        raise StartupError("The --balance thresholds have no effect with --policy round_robin.")
    named = options.workers + [url for url, _ in options.prefill]
    if twice := next((url for url in named if named.count(url) > 1), None):
        raise StartupError(f"The worker {twice} is named twice.")
    return options
