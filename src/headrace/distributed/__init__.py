"""Distributed communication: process groups, collectives, RPC to the workers, and KV transfer between engines."""

from headrace.distributed.bootstrap import StoreChannel
from headrace.distributed.collectives import Group
from headrace.distributed.kv_transfer import GlooKVTransport
from headrace.distributed.mesh import Mesh, Rendezvous
from headrace.distributed.rpc import RpcClient, RpcServer

ALONE = Mesh()

__all__ = ["ALONE", "GlooKVTransport", "Group", "Mesh", "Rendezvous", "RpcClient", "RpcServer", "StoreChannel"]
