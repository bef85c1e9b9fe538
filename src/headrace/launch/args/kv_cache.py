"""Validates the flags of the hierarchical KV cache (HiCache) and of PD disaggregation."""

import ipaddress
from collections.abc import Collection

from headrace.config.server_args import Flags
from headrace.errors import StartupError

LOOPBACK_NETWORKS = ["127.0.0.0/8", "::1"]
PRIVATE_NETWORKS = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]


def uses_host_kv_cache(flags: Flags) -> bool:
    return flags.enable_hierarchical_cache or flags.disaggregation_mode != "null"


def check_kv_cache_args(flags: Flags, given: Collection[str]) -> None:
    mode = flags.disaggregation_mode
    if not uses_host_kv_cache(flags) and (flags.hicache_ratio or flags.hicache_size):
        unused = "--hicache-ratio" if flags.hicache_ratio else "--hicache-size"
        raise StartupError(f"{unused} has no effect without --enable-hierarchical-cache.")
    if uses_host_kv_cache(flags) and flags.disable_radix_cache:
        flag = "--enable-hierarchical-cache" if mode == "null" else "--disaggregation-mode"
        raise StartupError(f"{flag} works through the prefix cache, so it excludes --disable-radix-cache.")
    if mode == "null" and "disaggregation_timeout" in given:
        raise StartupError("--disaggregation-timeout has no effect without --disaggregation-mode.")
    if mode != "decode" and flags.disaggregation_prefill_networks:
        raise StartupError("--disaggregation-prefill-networks has no effect without --disaggregation-mode decode.")
    if mode == "prefill" and flags.dp_size > 1:
        raise StartupError("Replicas cannot share a bootstrap port. Start a prefill server for each, in place of --dp.")
    prefill_networks(flags)


def prefill_networks(flags: Flags) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    """The networks in which a request's `bootstrap_host` may lie."""
    is_loopback = flags.host in ("localhost", "::1") or flags.host.startswith("127.")
    names = flags.disaggregation_prefill_networks or LOOPBACK_NETWORKS + ([] if is_loopback else PRIVATE_NETWORKS)
    try:
        return list(map(ipaddress.ip_network, names))
    except ValueError as error:
        raise StartupError(f"--disaggregation-prefill-networks takes networks such as 10.1.0.0/16: {error}.") from None
