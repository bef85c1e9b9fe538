"""Checks that the flags on ranks and machines fit each other. Whether they fit the model shows when it is declared."""

from msgspec.structs import replace

from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags
from headrace.contract.layout import Layout


def settle_layout(flags: Flags) -> Flags:
    """Afterwards `dp_size` counts only whole replicas."""
    if flags.enable_dp_attention and flags.attn_dp_size == 1:
        flags = replace(flags, attn_dp_size=flags.dp_size if flags.dp_size > 1 else flags.tp_size, dp_size=1)
    for name, size in (("--ep", flags.ep_size), ("Data-parallel attention of", flags.attn_dp_size)):
        if flags.tp_size % size:
            raise StartupError(f"{name} {size} does not divide --tp {flags.tp_size}. {_divisors(flags.tp_size)}")
    layout = Layout.of(flags)
    if flags.moe_dense_tp_size not in (None, 1, layout.shards):
        raise StartupError(
            f"--moe-dense-tp-size must be 1, or the {layout.shards} ranks that attend together, not "
            f"{flags.moe_dense_tp_size}."
        )
    _check_machines(flags, layout.ranks)
    return flags


def _check_machines(flags: Flags, ranks: int) -> None:
    if ranks % flags.nnodes:
        raise StartupError(f"--nnodes {flags.nnodes} does not divide the {ranks} ranks. {_divisors(ranks)}")
    if flags.node_rank >= flags.nnodes:
        raise StartupError(f"--node-rank {flags.node_rank} needs an --nnodes above that, not {flags.nnodes}.")
    if flags.nnodes > 1 and not flags.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr HOST:PORT, an address of machine 0 that all can reach.")
    if flags.nnodes > 1 and flags.dp_size > 1:
        raise StartupError("--dp cannot span --nnodes. Start a server for each replica, behind `headrace route`.")


def _divisors(count: int) -> str:
    return f"These do: {', '.join(str(each) for each in range(1, count + 1) if count % each == 0)}."
