"""The router's command-line options (`headrace route`), named as in sglang-router."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from headrace.config.server_args import MAX_BUFFERED_BYTES, LogFormat, LogLevel, check_allowed_hosts
from headrace.errors import StartupError
from headrace.router.policy import Balance

POLICIES = ("cache_aware", "round_robin")


class RouterOptions(NamedTuple):
    worker_urls: list[str]  # those that answer clients: whole servers, or decode servers
    prefill_urls: dict[str, int | None]  # each with its bootstrap port, if that was given
    policy: str = POLICIES[0]
    balance_abs_threshold: int = Balance().requests
    balance_rel_threshold: float = Balance().factor
    retry_max_retries: int = 3
    health_check_interval_secs: float = 1.0
    health_check_timeout_secs: float = 3.0
    health_failure_threshold: int = 2
    shutdown_grace_period_secs: float = 300.0
    host: str = "127.0.0.1"
    port: int = 30000
    allowed_hosts: Sequence[str] = ()
    max_buffered_bytes: int = MAX_BUFFERED_BYTES
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_ca_certs: str | None = None
    log_level: str = "info"
    log_format: LogFormat = "text"


def add_router_options(parser: argparse.ArgumentParser) -> None:
    def add(name: str, description: str, **details: Any) -> None:
        if (default := RouterOptions._field_defaults[name[2:].replace("-", "_")]) not in (None, ()):
            description += f" (default: {default})"
        metavar = None if "choices" in details else "VALUE"
        parser.add_argument(name, help=description, default=argparse.SUPPRESS, metavar=metavar, **details)

    urls: dict[str, Any] = {"default": [], "metavar": "URL"}
    parser.add_argument("urls", nargs="*", help="servers of one model", **urls)
    parser.add_argument("--worker-urls", nargs="+", action="extend", help="the same", **urls)
    parser.add_argument(
        "--prefill", nargs="+", action="append", help="a prefill server, then any bootstrap port", **urls
    )
    parser.add_argument("--decode", nargs="+", action="extend", help="a decode server", **urls)
    parser.add_argument("--pd-disaggregation", action="store_true", help="implied by --prefill and --decode")
    add("--policy", "the load balancing policy", choices=POLICIES)
    add("--balance-abs-threshold", "requests by which a worker may exceed the least loaded", type=_within(int, 0))
    add("--balance-rel-threshold", "or the factor by which it may", type=_within(float, 1))
    add("--retry-max-retries", "other workers to try, before a reply has begun", type=_within(int, 0))
    add("--health-check-interval-secs", "between a worker's health checks", type=_within(float, 0.01))
    add("--health-check-timeout-secs", "for a health check, or for connecting", type=_within(float, 0.01))
    add("--health-failure-threshold", "unanswered checks after which its requests are given up", type=_within(int, 1))
    add("--shutdown-grace-period-secs", "for running requests, after SIGTERM", type=_within(float, 0))
    add("--host", "the address to listen on")
    add("--port", "the port to listen on; 0 takes a free one", type=_within(int, 0, 65535))
    add(
        "--allowed-hosts",
        "this router's names in the Host header, such as a proxy passes on, or *",
        nargs="+",
        action="extend",
    )
    add("--max-buffered-bytes", "of all calls' bodies together; more calls get a 503", type=_within(int, 1, 1e15))
    for name in ("--ssl-certfile", "--ssl-keyfile", "--ssl-keyfile-password", "--ssl-ca-certs"):
        add(name, "as for `headrace serve`")
    add("--log-level", "the least severe messages to show", choices=get_args(LogLevel))
    add("--log-format", "json writes one object on each line", choices=get_args(LogFormat))


def resolve_router_options(given: dict[str, Any]) -> RouterOptions:
    values = dict(given)
    regular = values.pop("urls") + values.pop("worker_urls")
    prefills, decodes = values.pop("prefill"), values.pop("decode")
    if values.pop("pd_disaggregation") or prefills or decodes:
        if regular or not (prefills and decodes):
            raise StartupError("Splitting prefill and decode needs both --prefill and --decode, and no other workers.")
    elif not regular:
        raise StartupError("Name at least one worker, as in `headrace route http://127.0.0.1:30001`.")
    if values.get("policy") == "round_robin" and any(name.startswith("balance") for name in values):
        raise StartupError("The --balance thresholds have no effect with --policy round_robin.")
    check_allowed_hosts(values.get("allowed_hosts", ()))
    workers, pairs = list(map(_url, regular or decodes)), [_prefill(*words) for words in prefills]
    named = workers + [url for url, _ in pairs]
    if twice := next((url for url in named if named.count(url) > 1), None):
        raise StartupError(f"The worker {twice} is named twice.")
    return RouterOptions(workers, dict(pairs), **values)


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        if plain and parts.scheme in ("http", "https"):
            return text.rstrip("/")
    except ValueError:
        pass
    raise StartupError(f"{text} is not a worker's URL, which looks like http://127.0.0.1:30001.")


def _prefill(url: str, *rest: str) -> tuple[str, int | None]:
    match [word.lower() for word in rest]:
        case [] | ["none"]:
            return _url(url), None
        case [port] if port.isdecimal() and 0 < int(port) <= 65535:
            return _url(url), int(port)
    raise StartupError(f"--prefill takes one URL and perhaps a bootstrap port, but {' '.join(rest)} follows {url}.")


def _within(kind: Callable[[str], float], low: float, high: float = 1e9) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high:.0f}")
        return value

    return number
