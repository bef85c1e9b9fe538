"""Checks the `Host` header (--allowed-hosts).

A web page can point its own name at 127.0.0.1 (DNS rebinding). The browser then takes the server for the page's own
site, and only `Host` gives it away.
"""

import logging
import socket
from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from headrace.errors import RequestError

logger = logging.getLogger(__name__)


class Hosts:
    def __init__(self, host: str, allowed: Collection[str], origins: Collection[str], is_https: bool) -> None:
        """`host` is where the server listens. Pages of the `origins` may call it anyway."""
        self._is_listed = bool(allowed)
        # Over HTTPS the page would need the certificate to bear its name.
        self._takes_any = "*" in allowed or (not allowed and (is_https or "*" in origins))
        own = ["localhost", socket.gethostname(), host]
        self._names = {_name_in(each) for each in (*own, *allowed, *(each.partition("://")[2] for each in origins))}
        self._has_warned = False

    def refusal(self, scope: Scope, needs_key: bool) -> RequestError | None:
        """Unless names were listed, this guards only what nothing else does: calls on loopback that need no key."""
        if self._takes_any or (not self._is_listed and (needs_key or not _came_by_loopback(scope))):
            return None
        headers = Headers(scope=scope)
        if not (host := headers.get("host")) or self._knows(_name_in(host), from_page="origin" in headers):
            return None
        message = f"This server does not answer to the name {host[:255]!r}. If that is its own, add --allowed-hosts."
        if not self._has_warned:  # a proxy may hide the reply from the operator
            self._has_warned = True
            logger.warning("%s", message)
        return RequestError(message, 403)

    def _knows(self, name: str | None, from_page: bool) -> bool:
        if name is None:
            return False
        if name in self._names or name.endswith(".localhost") or _is_address(name):
            return True
        # No site can own these, which are what a proxy's upstream or a container calls this host.
        return not from_page and ("." not in name or name.endswith((".internal", ".local")))


def _name_in(authority: str) -> str | None:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".") or None
    except ValueError:
        return None


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _came_by_loopback(scope: Scope) -> bool:
    local = scope.get("server")
    return local is not None and ip_address(local[0]).is_loopback
