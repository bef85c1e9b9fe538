"""Multi-node and Ray flags: which are rejected, and which are node-local."""

import re
import subprocess
import sys

import pytest

from headrace import StartupError
from headrace.config.parallel import RankArgs
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.cluster.node import check_launch_config, node_local_flags
from headrace.launch.cluster.node_store import ClusterConfig
from headrace.launch.cluster.ray_placement import Bundle, assign
from tests.support.engines import SMALL, open_engine

TWO = {"model_path": "model", "tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:5000", "log_level": "warning"}
RAY = {"model_path": "model", "tp_size": 2, "ray_address": "127.0.0.1:6379", "log_level": "warning"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TWO | {"nnodes": 3}, "--nnodes 3 does not divide the 2 ranks. These do: 1, 2."),
        (TWO | {"node_rank": 2}, "--node-rank 2 needs an --nnodes above that"),
        (TWO | {"dist_init_addr": None}, "--nnodes needs --dist-init-addr"),
        (TWO | {"dist_init_addr": "first"}, "--dist-init-addr must be HOST:PORT, not first."),
        (TWO | {"dist_init_addr": "first:0"}, "--dist-init-addr must be HOST:PORT"),
        (TWO | {"dist_init_addr": "0.0.0.0:5000"}, "by which the others reach node 0, not 0.0.0.0"),
        (TWO | {"dp_size": 2}, "--dp cannot span --nnodes"),
        (TWO | {"dp_size": 2, "nnodes": 1}, "each replica of --dp needs its own"),
        (RAY | {"nnodes": 2}, "cannot go with --nnodes"),
        (RAY | {"dist_init_addr": "127.0.0.1:5000"}, "cannot go with --dist-init-addr"),
        (RAY | {"base_gpu_id": 1}, "cannot go with --base-gpu-id"),
        (RAY | {"device": "cuda:1"}, "cannot go with --device cuda:1"),
        (RAY | {"dp_size": 2}, "--dp cannot go with --ray-address"),
        (RAY | {"tp_size": 1}, "--ray-address has no effect with one rank"),
        (RAY | {"ray_address": "local"}, "must be HOST:PORT, not local."),
        (RAY | {"ray_address": "ray://127.0.0.1:10001"}, "must be HOST:PORT, not ray://"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        resolve_flags(flags)


def join(first, second):
    second = TWO | second | {"node_rank": 1}
    check_launch_config(ClusterConfig.of(resolve_flags(TWO | first)), flags := resolve_flags(second), second.keys())
    return node_local_flags(flags)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"tp_size": 4}, {}, "--tp-size is 2 here, but 4 on node 0"),
        ({"pp_size": 2}, {}, "--pp-size is 1 here, but 2 on node 0"),
        ({}, {"enable_dp_attention": True}, "--attn-dp-size is 2 here, but 1 on node 0"),
        ({}, {"quantization": "int8"}, "--quantization is int8 here, but None on node 0"),
        ({"dtype": "float32"}, {"dtype": "auto"}, "--dtype is auto here, but float32 on node 0"),
    ],
)
def test_a_flag_that_contradicts_node_0_is_refused(first, second, message):
    with pytest.raises(StartupError, match=message):
        join(first, second)


def test_another_version_is_refused():
    with pytest.raises(StartupError, match=r"but node 0 has 0\.0\.0"):
        check_launch_config(ClusterConfig("0.0.0", {}), resolve_flags(TWO), ())


def test_paths_and_devices_are_a_nodes_own_and_the_rest_may_be_left_out():
    drafting = {"speculative_algorithm": "STANDALONE"}
    first = drafting | {"speculative_draft_model_path": "/a/draft", "base_gpu_id": 4, "dtype": "float32", "port": 1}
    second = drafting | {"speculative_draft_model_path": "/b/draft", "model_path": "/b/model", "download_dir": "/b"}
    expected = {"model_path": "/b/model", "download_dir": "/b", "speculative_draft_model_path": "/b/draft"}
    assert join(first, second).items() >= (expected | {"base_gpu_id": 0}).items()


def test_keys_are_not_sent_to_other_nodes():
    assert "secret" not in str(ClusterConfig.of(resolve_flags(TWO | {"api_key": "secret", "admin_api_key": "secret"})))


def test_an_engine_can_only_be_node_0(model, closed_address):
    with pytest.raises(StartupError, match="run `headrace serve` with --node-rank 1"):
        open_engine(model, tp=2, nnodes=2, node_rank=1, dist_init_addr=closed_address)


def test_ray_must_be_installed(model, closed_address, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match=re.escape('pip install ".[ray]"')):
        open_engine(model, tp=2, ray_address=closed_address)


def test_an_unreachable_cluster_is_named(model, closed_address, tmp_path, monkeypatch):
    (tmp_path / "ray.py").touch()  # where there is no Ray, this stands for it
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=f"No Ray cluster answers at {closed_address}: Connection refused"):
        open_engine(model, tp=2, ray_address=closed_address)


def test_ranks_on_one_ray_node_are_consecutive_and_see_each_others_gpus():
    locations = [("here", "3"), ("there", "0"), ("here", "5"), ("there", "2")]
    bundles = [Bundle(index, node, node, gpu) for index, (node, gpu) in enumerate(locations)]
    assignments = assign(RankArgs(ranks=4), bundles)
    assert [(each.rank_args.rank, each.bundle, each.rank_args.local_rank, each.gpus) for each in assignments] == [
        (0, 0, 0, ["3", "5"]),
        (1, 2, 1, ["3", "5"]),
        (2, 1, 0, ["0", "2"]),
        (3, 3, 1, ["0", "2"]),
    ]


@pytest.mark.slow
def test_ranks_on_one_node_never_import_ray(model, tmp_path):
    (tmp_path / "ray.py").write_text("import os; os._exit(77)")
    script = f"import headrace; headrace.Engine(model_path={str(model)!r}, tp=2, **{SMALL}).shutdown()"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=300).returncode == 0
