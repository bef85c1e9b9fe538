"""Checks the flags on pages in other places."""

import ipaddress
from collections.abc import Collection

from headrace.config.server_args import Flags
from headrace.errors import StartupError

LOOPBACK_NETWORKS = ["127.0.0.0/8", "::1"]
PRIVATE_NETWORKS = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]


def has_host_pages(flags: Flags) -> bool:
    return flags.enable_hierarchical_cache or flags.disaggregation_mode != "null"


def check_page_flags(flags: Flags, given: Collection[str]) -> None:
    mode = flags.disaggregation_mode
    if not has_host_pages(flags) and (flags.hicache_ratio or flags.hicache_size):
        idle = "--hicache-ratio" if flags.hicache_ratio else "--hicache-size"
        raise StartupError(f"{idle} has no effect without --enable-hierarchical-cache.")
    if has_host_pages(flags) and flags.disable_radix_cache:
        needy = "--enable-hierarchical-cache" if mode == "null" else "--disaggregation-mode"
        raise StartupError(f"{needy} works through the prefix cache, so it excludes --disable-radix-cache.")
    if mode == "null" and "disaggregation_timeout" in given:
        raise StartupError("--disaggregation-timeout has no effect without --disaggregation-mode.")
    if mode != "decode" and flags.disaggregation_prefill_networks:
        raise StartupError("--disaggregation-prefill-networks has no effect without --disaggregation-mode decode.")
    if mode == "prefill" and flags.dp_size > 1:
        raise StartupError("Replicas cannot share a bootstrap port. Start a prefill server for each, in place of --dp.")
    prefill_networks(flags)


def prefill_networks(flags: Flags) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    """Where a request may send a decode server for its pages."""
    stays_local = flags.host in ("localhost", "::1") or flags.host.startswith("127.")
    names = flags.disaggregation_prefill_networks or LOOPBACK_NETWORKS + ([] if stays_local else PRIVATE_NETWORKS)
    try:
        return list(map(ipaddress.ip_network, names))
    except ValueError as error:
        raise StartupError(f"--disaggregation-prefill-networks takes the likes of 10.1.0.0/16: {error}.") from None
