"""The Ray driver process of `RayPlacement`: reserves a placement group and starts each worker from an actor."""

import logging
import os
import signal
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import ray
from msgspec import json
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from headrace import version
from headrace.errors import StartupError
from headrace.launch.cluster.ranks import WorkerProcesses
from headrace.launch.cluster.ray_placement import (
    Assignment,
    Bundle,
    PlacementRequest,
    Reserved,
    ReserveFailed,
    WorkerExited,
)
from headrace.processes.child import ParentProcess

POLL_SECONDS = 0.5


class RankActor:
    """One for each bundle. Its worker is an ordinary child process, which exits with it."""

    def describe(self, index: int) -> tuple[str, bytes]:
        node, gpus = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
        bundle = Bundle(index, node, ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)
        return version.__version__, json.encode(bundle)

    def run(self, packed: bytes) -> str:
        assignment = json.decode(packed, type=Assignment)
        if assignment.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assignment.gpus)
        with closing(WorkerProcesses([assignment.rank_args])) as child:
            while not (ended := child.ended()):
                time.sleep(POLL_SECONDS)
        return ended[assignment.rank_args.rank]


def _reserve(request: PlacementRequest) -> tuple[list[Any], list[Bundle]]:
    """Returns the actors and their bundles, both by bundle index."""
    try:
        ray.init(request.address, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(
            f"could not be joined. Is this host one of its nodes? Ray says: {_last_line(error)}"
        ) from None
    here = ray.get_runtime_context().get_node_id()
    shapes = [{request.resource: 1} for _ in range(request.ranks)]
    selectors = [{"ray.io/node-id": here}, *({} for _ in shapes[1:])]
    group = ray.util.placement_group(shapes, "PACK", bundle_label_selector=selectors)
    if not group.wait(request.timeout):
        raise StartupError(_shortage_message(request, here))
    needs = {"num_cpus": 0, f"num_{request.resource.lower()}s": 1}
    actor_class = ray.remote(**needs)(RankActor)
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(request.ranks)]
    actors = [actor_class.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    try:
        answers = ray.get([each.describe.remote(index) for index, each in enumerate(actors)])
    except ray.exceptions.RayError as error:
        raise StartupError(f"could not run Headrace, which every node must have: {_last_line(error)}") from None
    if others := {theirs for theirs, _ in answers} - {version.__version__}:
        raise StartupError(f"has a node with Headrace {min(others)}, but this node has {version.__version__}.")
    return actors, [json.decode(packed, type=Bundle) for _, packed in answers]


def _shortage_message(request: PlacementRequest, here: str) -> str:
    name, nodes = request.resource, [node for node in ray.nodes() if node["Alive"]]
    counts = {node["NodeID"]: node["Resources"].get(name, 0) for node in nodes}
    return (
        f"did not provide {request.ranks} {name}s, one of them on this node, within {request.timeout:g} seconds "
        f"(--dist-timeout). Its {len(nodes)} node(s) have {sum(counts.values()):g}, of which "
        f"{ray.available_resources().get(name, 0):g} are free and {counts[here]:g} are on this node."
    )


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def _drive(parent: ParentProcess, request: PlacementRequest, assigned: Future[list[Assignment]]) -> None:
    try:
        actors, bundles = _reserve(request)
    except StartupError as error:
        parent.send(ReserveFailed(str(error)))
        return
    parent.send(Reserved(bundles))
    assignments = assigned.result()
    running = {actors[each.bundle].run.remote(json.encode(each)): each.rank_args.rank for each in assignments}
    while running:
        (outcome,), _ = ray.wait(list(running))
        try:
            how = ray.get(outcome)
        except ray.exceptions.RayError as error:
            how = f"with its Ray actor ({_last_line(error)})"
        parent.send(WorkerExited(running.pop(outcome), how))


def main() -> None:
    parent, assigned = ParentProcess(), Future[list[Assignment]]()
    listener = parent.watch(lambda: assigned.set_result(parent.receive(list[Assignment])))
    _drive(parent, json.decode(sys.argv[1], type=PlacementRequest), assigned)
    listener.join()  # rank 0 needs its bundle until then


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # to ignore it is not enough: Ray sets a handler
    main()
