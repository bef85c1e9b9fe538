"""Validates the parallelism flags (TP, PP, EP, DP, multi-node, Ray). The model's own limits are checked at sharding."""

import os

from msgspec.structs import replace

from headrace.config.parallel import ParallelConfig
from headrace.config.server_args import Flags
from headrace.errors import StartupError


def resolve_parallel_args(flags: Flags) -> Flags:
    """Afterwards `dp_size` counts only whole replicas."""
    if flags.enable_dp_attention and flags.attn_dp_size == 1:
        flags = replace(flags, attn_dp_size=flags.dp_size if flags.dp_size > 1 else flags.tp_size, dp_size=1)
    for name, size in (("--ep", flags.ep_size), ("Data-parallel attention of", flags.attn_dp_size)):
        if flags.tp_size % size:
            raise StartupError(f"{name} {size} does not divide --tp {flags.tp_size}. {_divisors(flags.tp_size)}")
    parallel = ParallelConfig.of(flags)
    if flags.moe_dense_tp_size not in (None, 1, parallel.attn_tp_size):
        raise StartupError(
            f"--moe-dense-tp-size must be 1, or the {parallel.attn_tp_size} ranks of attention TP, not "
            f"{flags.moe_dense_tp_size}."
        )
    if flags.ray_address is not None:
        _check_ray(flags, flags.ray_address, parallel.ranks)
    _check_nodes(flags, parallel.ranks)
    return flags


def host_and_port(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise StartupError(f"{flag} must be HOST:PORT, not {address}.")
    return host.strip("[]"), int(port)


def _check_nodes(flags: Flags, ranks: int) -> None:
    if ranks % flags.nnodes:
        raise StartupError(f"--nnodes {flags.nnodes} does not divide the {ranks} ranks. {_divisors(ranks)}")
    if flags.node_rank >= flags.nnodes:
        raise StartupError(f"--node-rank {flags.node_rank} needs an --nnodes above that, not {flags.nnodes}.")
    if flags.nnodes > 1 and not flags.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr HOST:PORT, an address of node 0 that all can reach.")
    if flags.nnodes > 1 and flags.dp_size > 1:
        raise StartupError("--dp cannot span --nnodes. Start a server for each replica, behind `headrace route`.")
    if flags.dist_init_addr is None:
        return
    host, _ = host_and_port(flags.dist_init_addr, "--dist-init-addr")
    if flags.nnodes > 1 and host in ("0.0.0.0", "::"):
        raise StartupError(f"--dist-init-addr must name the address by which the others reach node 0, not {host}.")
    if flags.dp_size > 1 and ranks > 1:
        raise StartupError("--dist-init-addr is one port, but each replica of --dp needs its own. Leave it out.")


def _check_ray(flags: Flags, address: str, ranks: int) -> None:
    decided_by_ray = {
        "--nnodes": flags.nnodes > 1,
        "--node-rank": flags.node_rank > 0,
        "--dist-init-addr": flags.dist_init_addr is not None,
        "--base-gpu-id": flags.base_gpu_id > 0,
        "--gpu-id-step": flags.gpu_id_step != 1,
        f"--device {flags.device}": flags.device not in (None, "cpu", "cuda"),
    }
    if clashes := [name for name, is_given in decided_by_ray.items() if is_given]:
        raise StartupError(f"--ray-address lets Ray choose nodes and devices, so it cannot go with {clashes[0]}.")
    if flags.dp_size > 1:
        raise StartupError(
            "--dp cannot go with --ray-address. Start a server for each replica, behind `headrace route`."
        )
    if ranks == 1:
        raise StartupError("--ray-address has no effect with one rank, which runs here. Give a --tp or a --pp-size.")
    if address != "auto":
        host_and_port(address, "--ray-address, unless it is auto,")
    elif "://" in os.environ.get("RAY_ADDRESS", ""):
        raise StartupError("--ray-address auto reads $RAY_ADDRESS, which must be the head's HOST:PORT and not a URL.")


def _divisors(count: int) -> str:
    return f"These do: {', '.join(str(each) for each in range(1, count + 1) if count % each == 0)}."
