"""--ray-address, on a real cluster of two nodes. Each has one CPU, and the second claims to have two GPUs."""

import importlib.util
import json
import sys

import pytest

from tests.launch.cluster.hosts import ADDRESSES, linked_hosts
from tests.support.engines import SMALL, greedy, wait_until
from tests.support.servers import command

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray, which `make test-all` installs"),
]

HEAD = f"{ADDRESSES[0]}:6379"
WORKER, DRIVER = "headrace.launch.worker_main", "headrace.launch.cluster.ray_driver"
HELD = f"""
import json, ray
ray.init("{HEAD}", logging_level="error")
groups = [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]
actors = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
print(json.dumps([len(groups), len(actors)]))
"""
ENGINES = f"""
import sys, headrace
for _ in range(2):
    with headrace.Engine(model_path=sys.argv[1], tp=2, ray_address="{HEAD}", dist_timeout=60, **{SMALL}) as engine:
        print(len(engine.generate(input_ids=[1, 2], sampling_params={greedy(3)})["output_ids"]), "ray" in sys.modules)
"""
GPUS = f"""
import contextlib, os, psutil
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.cluster.ranks import listen
from headrace.launch.cluster.ray_placement import RayPlacement
os.environ["CUDA_VISIBLE_DEVICES"] = "7,1,0"
flags = resolve_flags(dict(model_path="none", tp=2, ray_address="{HEAD}", device="cuda"))
with contextlib.closing(RayPlacement(flags)) as placement, listen(placement.reserve(), 0) as listener:
    first = placement.start(listener.getsockname()[1])
    listener.accept()
    (rank,) = [each for each in psutil.process_iter() if "{WORKER}" in each.cmdline()]
    print(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[first.local_rank], rank.environ()["CUDA_VISIBLE_DEVICES"])
    print(rank.cmdline()[-2])
"""


def start_node(hosts, node):
    role = [f"--address={HEAD}", "--num-gpus=2"] if node else ["--head", "--include-dashboard=false", "--num-gpus=0"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={ADDRESSES[node]}"]
    hosts[node].run(*start, *role, "--disable-usage-stats", "--num-cpus=1", "--object-store-memory=100000000")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with linked_hosts(tmp_path_factory.mktemp("cluster")) as hosts:
        start_node(hosts, 0)
        start_node(hosts, 1)
        yield hosts


def held(cluster):
    """Placement groups and actors."""
    return json.loads(cluster[0].run(sys.executable, "-c", HELD).splitlines()[-1])


def assert_nothing_is_left(cluster):
    wait_until(lambda: not any(host.processes(word) for host in cluster for word in (WORKER, DRIVER, "serve")))
    wait_until(lambda: held(cluster) == [0, 0], seconds=60)


@pytest.mark.parametrize(("node", "ending"), [(0, "terminate"), (1, "kill")])
def test_two_ray_nodes_give_the_logprobs_of_one_process_and_keep_nothing(
    cluster, model, assert_equals_one_process, node, ending
):
    own, other = cluster[node], cluster[1 - node]
    server = own.serve(command("serve", model, tp=2, ray_address="auto" if node else HEAD))
    server.wait_for("ready to roll")
    assert_equals_one_process(server)
    assert (len(own.processes(WORKER)), len(other.processes(WORKER))) == (0, 1)
    assert f"rank 0 on {ADDRESSES[node]}" in server.log and f"rank 1 on {ADDRESSES[1 - node]}" in server.log
    assert held(cluster) == [1, 2]

    getattr(server.own_process(), ending)()
    assert_nothing_is_left(cluster)


def test_an_engine_gives_the_cluster_back_for_the_next_and_keeps_ray_out_of_its_process(cluster, model):
    assert cluster[0].run(sys.executable, "-c", ENGINES, model).splitlines() == ["3 False", "3 False"]
    assert_nothing_is_left(cluster)


def test_each_rank_is_pointed_at_the_gpu_of_its_own_bundle(cluster):
    gpus, rank_args = cluster[1].run(sys.executable, "-c", GPUS).splitlines()
    first, visible = gpus.split()
    assert {first, visible.split(",")[json.loads(rank_args)["local_rank"]]} == {"0", "1"}
    assert_nothing_is_left(cluster)


def test_a_rank_that_is_killed_ends_the_server_and_frees_the_cluster(cluster, model):
    server = cluster[0].serve(command("serve", model, tp=2, ray_address=HEAD))
    server.wait_for("ready to roll")
    assert server.ask("/generate", input_ids=[1, 2], sampling_params=greedy(3))[0] == 200
    cluster[1].processes(WORKER)[0].kill()
    status, lines = server.exit_result()
    assert status == 1 and lines[-1].startswith("headrace: Rank 1 has ended")
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize(
    ("flags", "asked", "has"),
    [
        ({"tp": 4}, "4 CPUs", "2, of which 2 are free and 1"),
        ({"tp": 2, "device": "cuda"}, "2 GPUs", "2, of which 2 are free and 0"),
    ],
)
def test_a_shortage_says_what_is_asked_and_what_there_is(cluster, model, flags, asked, has):
    server = cluster[0].serve(command("serve", model, ray_address=HEAD, dist_timeout=2, **flags))
    status, lines = server.exit_result()
    assert status == 1 and lines[-1] == (
        f"headrace: The Ray cluster at {HEAD} did not provide {asked}, one of them on this node, within 2 seconds "
        f"(--dist-timeout). Its 2 node(s) have {has} are on this node."
    )
    assert_nothing_is_left(cluster)


def test_a_host_outside_the_cluster_is_refused_and_one_that_is_cut_off_keeps_no_rank(model, tmp_path):
    serve = command("serve", model, tp=2, ray_address=HEAD, watchdog_timeout=50)
    with linked_hosts(tmp_path) as hosts:
        start_node(hosts, 0)
        status, lines = hosts[1].serve(serve).exit_result()
        assert status == 1 and "Is this host one of its nodes?" in lines[-1]

        start_node(hosts, 1)
        server = hosts[0].serve(serve)
        server.wait_for("ready to roll")
        hosts[1].run("ip", "link", "set", "wire", "down")
        status, lines = server.exit_result()
        assert status == 1 and lines[-1].startswith("headrace: Rank 1 has ended")
        wait_until(lambda: not hosts[0].processes(DRIVER) + hosts[1].processes(WORKER))
