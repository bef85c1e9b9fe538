"""The ranks that run one model together, and what passes between them."""

from headrace.distributed.bootstrap import StoreChannel
from headrace.distributed.collectives import Group
from headrace.distributed.kv_transfer import GlooKVTransport
from headrace.distributed.mesh import Mesh, Rendezvous
from headrace.distributed.rpc import RpcClient, RpcServer

ALONE = Mesh()

__all__ = ["ALONE", "GlooKVTransport", "Group", "Mesh", "Rendezvous", "RpcClient", "RpcServer", "StoreChannel"]
