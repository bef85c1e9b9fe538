"""Worker failure: when a rank dies, every client gets an error, and no process is left behind."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from headrace import EngineError
from tests.support.engines import greedy, load_of, wait_until
from tests.support.ranks import open_ranks
from tests.support.servers import command, has_ended, serve_as_users_do

LONG = {"input_ids": [1, 2, 3], "sampling_params": greedy(1000)}


@pytest.mark.parametrize("victim", ["a rank", "the server"])
def test_a_kill_under_load_ends_all_requests_and_processes(tiny_llama, tmp_path, victim):
    arguments = command("serve", tiny_llama, "--tp", "2", max_running_requests=2)
    with serve_as_users_do(arguments, tmp_path / "log") as (process, client), ThreadPoolExecutor(12) as threads:
        [engine] = psutil.Process(process.pid).children()
        [worker] = engine.children()
        descendants = [engine, worker]
        listening = {each.laddr.ip for one in descendants for each in one.net_connections() if each.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        replies = [threads.submit(client.post, "/generate", json=LONG) for _ in range(12)]
        wait_until(lambda: client.load()["waiting"] > 5)
        (worker if victim == "a rank" else process).kill()
        deadline = time.monotonic() + 10
        failures = [each.exception(deadline - time.monotonic()) or each.result() for each in replies]
        if victim == "a rank":
            assert sum("Rank 1 has ended" in each.text for each in failures) > 5
            assert all(each.status_code == 200 or "Rank 1 has ended" in each.text for each in failures)
            assert process.wait(10) == 1
            assert "Traceback" not in (tmp_path / "log").read_text()
        else:
            assert any(isinstance(each, httpx.TransportError) for each in failures)
        wait_until(lambda: all(map(has_ended, descendants)), seconds=10)


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("layout", [{"pp_size": 3}, {"tp": 2, "enable_dp_attention": True}], ids=str)
def test_an_engine_that_loses_a_rank_raises_and_ends_the_others(tiny_llama, forked_workers, layout, busy):
    with open_ranks(tiny_llama, **layout) as engine, ThreadPoolExecutor() as threads:
        if busy:
            running = threads.submit(engine.generate, None, greedy(1000), 8 * [[1, 2, 3]])
            wait_until(lambda: load_of(engine)["running"])
        forked_workers[0].kill()
        wait_until(lambda: engine._frontend.failure, seconds=10)
        with pytest.raises(EngineError, match=r"Rank \d has ended"):
            running.result(10) if busy else engine.generate(**LONG)
    assert all(each.poll() is not None for each in forked_workers)
