"""Soak test: `headrace serve` with too few KV pages, slots and queue entries, under ill-behaved clients.

Run with -s to see the counts and the memory.
"""

import asyncio
from random import Random

import psutil
import pytest

from tests.kv_cache.support import holds_nothing
from tests.soak.clients import Clients, open_session
from tests.soak.questions import ADAPTER, GENERATE, POOL, make_questions
from tests.support.engines import greedy, wait_until
from tests.support.lora import save_full_adapter
from tests.support.servers import command, serve_as_users_do

CLIENTS = 12
MOST_GROWTH_MIB = 6
FLAGS = {
    "max_total_tokens": POOL,
    "max_running_requests": 8,
    "max_queued_requests": 10,
    "chunked_prefill_size": 48,
    "speculative_algorithm": "NGRAM",
}
SWITCHES = ["--enable-deterministic-inference", "--enable-hierarchical-cache"]
# The usual description of tools would fill the pool by itself.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}</tool_call>{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}assistant: "
)
PAGE_COUNTS = ["used_tokens", "cached_tokens", "host_used_tokens", "host_cached_tokens"]
MUST_OCCUR = {
    "answered whole",
    "answered in a stream",
    "answered to a slow reader",
    "left a stream",
    "left a whole reply",
    "left after the first event",
    "left while sending",
    "aborted",
    "refused",
    "found the queue full, and tried again",
}


async def soak(server, processes, questions, visits, rounds):
    """Returns how the visits ended, and each process's MiB after each round."""
    memory = {name: [] for name in processes}
    async with open_session(server.url) as session:
        clients = Clients(session, questions)
        alone = await clients.ask_each_alone()
        assert {choice.finish for answer in alone for choice in answer} >= {"stop", "length", "tool_calls"}
        for first in range(rounds):
            await clients.visit(range(first, visits, rounds), CLIENTS)
            wait_until(lambda: holds_nothing(server.load()))
            for name, process in processes.items():
                memory[name].append(round(process.memory_info().rss / 2**20, 1))
            print(f"Round {first + 1} of {rounds}, in MiB:", {name: sizes[-1] for name, sizes in memory.items()})
    return clients.outcomes, memory


@pytest.mark.parametrize(
    ("device", "distinct", "visits", "rounds"),
    [
        pytest.param("cpu", 40, 240, 3, id="short", marks=pytest.mark.slow),
        pytest.param("cpu", 600, 20_000, 20, id="long", marks=[pytest.mark.slow, pytest.mark.timeout(7200)]),
        pytest.param("cuda", 150, 2_000, 6, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_under_load_answers_equal_solo_runs_and_no_page_or_memory_is_lost(
    tiny_llama, tmp_path, monkeypatch, device, distinct, visits, rounds
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the front end and the clients need the other cores
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    adapter = save_full_adapter(tiny_llama, tmp_path / ADAPTER, seed=0)
    flags = FLAGS | {"device": device, "lora_paths": f"{ADAPTER}={adapter}", "chat_template": tmp_path / "chat.jinja"}
    arguments = command("serve", tiny_llama, *SWITCHES, **flags)
    with serve_as_users_do(arguments, tmp_path / "log", fork=False) as (process, server):
        front = psutil.Process(process.pid)
        [engine] = front.children()
        questions = make_questions(Random(0), distinct)
        outcomes, memory = asyncio.run(soak(server, {"front end": front, "engine": engine}, questions, visits, rounds))
        load = server.load()
        seconds = [round(sum(each.cpu_times()[:2])) for each in (front, engine)]
        print(dict(outcomes.most_common()), f"CPU seconds: {seconds}", load, sep="\n")

        assert outcomes.keys() >= MUST_OCCUR
        assert load["preemptions"] > 0 and 0 < load["accepted_drafts"] < load["drafted_tokens"]
        # Only if every page is back can one request take them all.
        filling = server.ask(GENERATE, input_ids=[1] * (POOL - 8), sampling_params=greedy(8))
        assert len(filling["output_ids"]) == 8
        assert server.post("/flush_cache?timeout=30").status_code == 200
        assert server.load().items() >= dict.fromkeys(PAGE_COUNTS, 0).items()
        for name, sizes in memory.items():
            warm = sizes[rounds // 3 - 1]  # by then the caches of grammars, graphs and host pages have filled
            assert sizes[-1] - warm < MOST_GROWTH_MIB, f"the {name} grows: {sizes}"
    assert "Traceback" not in (tmp_path / "log").read_text()
