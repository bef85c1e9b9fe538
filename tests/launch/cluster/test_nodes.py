"""Multi-node serving (--nnodes), with real `headrace serve` processes."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from headrace import EngineError, StartupError
from tests.launch.cluster.hosts import ADDRESSES, linked_hosts
from tests.support.engines import SMALL, greedy, open_engine, wait_until
from tests.support.servers import command, has_ended

WORKER = "headrace.launch.worker_main"


def node_command(model, node_rank, address, **flags):
    return command("serve", model, **{"tp": 2, "nnodes": 2, "node_rank": node_rank, "dist_init_addr": address} | flags)


def test_two_nodes_give_the_logprobs_of_one_process(model, here, closed_address, assert_equals_one_process, tmp_path):
    elsewhere = shutil.copytree(model, tmp_path / "elsewhere")
    second = here.serve(node_command(elsewhere, 1, closed_address))
    second.wait_for("Looking for node 0")
    assert second.ask("/health")[0] == 503
    first = here.serve(node_command(model, 0, closed_address))
    first.wait_for("ready to roll")
    second.wait_for("ranks are ready")
    assert_equals_one_process(first)
    assert [second.ask(path)[0] for path in ("/health", "/health_generate", "/v1/models")] == [200, 200, 404]

    (rank,) = psutil.Process(second.process.pid).children()
    second.process.terminate()
    assert second.exit_result() == (0, []) and has_ended(rank)
    status, (line,) = first.exit_result()
    assert status == 1 and line.startswith("headrace: Rank 1 has ended")


def test_a_node_that_finds_no_node_0_says_so(model, here, closed_address):
    line = f"headrace: Node 0 did not answer at {closed_address} within 1 seconds (--dist-timeout): "
    assert here.serve(node_command(model, 1, closed_address, dist_timeout=1)).exit_result() == (
        1,
        [line + "Connection refused."],
    )


def test_node_0_names_the_ranks_that_do_not_come(model, closed_address):
    with pytest.raises(StartupError, match=r"within 0.2 seconds \(--dist-timeout\): 1\."):
        open_engine(model, tp=2, nnodes=2, dist_init_addr=closed_address, dist_timeout=0.2)


@pytest.mark.slow
def test_a_node_is_refused_until_its_flags_agree_and_shuts_down_cleanly(model, here, closed_address):
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(open_engine, model, tp=4, nnodes=2, dist_init_addr=closed_address, dist_timeout=200)
        refusal = "headrace: --dtype is bfloat16 here, but float32 on node 0. They must agree."
        assert here.serve(node_command(model, 1, closed_address, tp=4, dtype="bfloat16")).exit_result() == (
            1,
            [refusal],
        )
        second = here.serve(node_command(model, 1, closed_address, tp=4))
    with opening.result() as engine:
        status, (line,) = here.serve(node_command(model, 1, closed_address, tp=4)).exit_result()
        assert status == 1 and "--node-rank 1 has joined already" in line
        assert len(engine.generate(input_ids=[1, 2], sampling_params=greedy(3))["output_ids"]) == 3
        ranks = psutil.Process(second.process.pid).children()
    assert second.exit_result() == (0, [])
    assert len(ranks) == 2 and all(map(has_ended, ranks))


@pytest.mark.slow
def test_a_node_reads_its_own_path_and_all_hear_why_it_cannot(model, here, closed_address, tmp_path):
    second = here.serve(node_command(tmp_path / "absent", 1, closed_address))
    cause = f"Rank 1: There is no folder {tmp_path / 'absent'}."
    with pytest.raises((StartupError, EngineError), match=cause):
        open_engine(model, tp=2, nnodes=2, dist_init_addr=closed_address)
    assert second.exit_result() == (1, [f"headrace: Node 0 has stopped: {cause}"])


@pytest.mark.slow
def test_all_nodes_exit_with_0_when_node_0_is_terminated(model, here, closed_address):
    first, second = (here.serve(node_command(model, node_rank, closed_address)) for node_rank in range(2))
    first.wait_for("ready to roll")
    first.process.terminate()
    assert first.exit_result() == second.exit_result() == (0, [])


@pytest.mark.slow
def test_a_node_ends_with_an_error_when_node_0_is_killed(model, here, closed_address):
    first = here.serve(node_command(model, 0, closed_address))
    second = here.serve(node_command(model, 1, closed_address))
    second.wait_for("ranks are ready")
    (rank,) = psutil.Process(second.process.pid).children()
    first.process.send_signal(signal.SIGKILL)
    assert second.exit_result() == (1, [f"headrace: Node 0 has ended, or {closed_address} is out of reach."])
    assert has_ended(rank)


@pytest.mark.slow
@pytest.mark.parametrize("asks", [False, True], ids=["idle", "busy"])
def test_nodes_in_two_networks_serve_and_both_end_once_the_link_is_down(
    model, assert_equals_one_process, tmp_path, asks
):
    address = f"{ADDRESSES[0]}:5000"
    with linked_hosts(tmp_path) as hosts:
        first, second = (
            host.serve(node_command(model, k, address, watchdog_timeout=50)) for k, host in enumerate(hosts)
        )
        first.wait_for("ready to roll")
        assert_equals_one_process(first)
        assert [len(host.processes(WORKER)) for host in hosts] == [0, 1]
        for host, own in zip(hosts, ADDRESSES, strict=True):
            listening = {line.split()[3].rpartition(":")[0] for line in host.run("ss", "-Hltn").splitlines()}
            assert listening == {"127.0.0.1", own}

        hosts[1].run("ip", "link", "set", "wire", "down")
        if asks:
            status, text = first.ask("/generate", input_ids=[1, 2], sampling_params=greedy(3))
            assert status == 503 and "out of reach" in text
        status, (line,) = first.exit_result()
        assert status == 1 and line.startswith("headrace: Rank 1 has ended")
        assert second.exit_result() == (1, [f"headrace: Node 0 has ended, or {address} is out of reach."])
        wait_until(lambda: not hosts[0].processes("headrace.launch.process_client") + hosts[1].processes(WORKER))


ENGINE = """
import subprocess, sys, headrace, psutil
with headrace.Engine(model_path=sys.argv[1], tp=4, nnodes=2, dist_init_addr=sys.argv[2], **{flags}) as engine:
    subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
    try:
        engine.generate(input_ids=[1, 2])
    except headrace.EngineError as error:
        print(error)
print(len(psutil.Process().children()), "children")
"""


@pytest.mark.slow
def test_an_engine_that_loses_a_node_in_a_step_raises_and_keeps_no_rank(model, tmp_path):
    address, script = f"{ADDRESSES[0]}:5000", ENGINE.format(flags=SMALL | {"watchdog_timeout": 50})
    with linked_hosts(tmp_path) as hosts:
        second = hosts[1].serve(node_command(model, 1, address, tp=4, watchdog_timeout=50))
        error, children = hosts[0].run(sys.executable, "-c", script, model, address).splitlines()
        assert "out of reach" in error and children == "0 children"
        assert second.exit_result()[0] == 1 and not hosts[1].processes(WORKER)
