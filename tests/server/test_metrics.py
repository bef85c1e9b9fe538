"""Prometheus /metrics and the load routes."""

import json
import math
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.launch.serve import listen
from tests.support.engines import greedy, wait_until
from tests.support.servers import Client, running, serve_in_process
from tests.support.tiny import random_ids

DASHBOARD = json.loads((Path(__file__).parents[2] / "docs/grafana.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
BODY = {"input_ids": random_ids(40), "sampling_params": greedy(7)}


@pytest.fixture
def server(tiny_llama):
    flags = {"enable_metrics": True, "served_model_name": "tiny", "max_running_requests": 1, "skip_server_warmup": True}
    with serve_in_process(tiny_llama, **flags) as client:
        yield client


def samples(server):
    return [each for family in text_string_to_metric_families(server.get("/metrics").text) for each in family.samples]


def scrape(server, **labels):
    sums = Counter()
    for each in samples(server):
        assert each.labels["model_name"] == "tiny"
        if each.labels.items() >= labels.items():
            sums[each.name.removeprefix("sglang:")] += each.value
    return dict(sums)


def test_the_counters_follow_the_requests_and_the_gauges_fall_to_zero(server):
    server.ask("/generate", **BODY)
    server.events("/generate", **BODY)
    wait_until(lambda: scrape(server)["num_requests_total"] == 2)
    assert scrape(server)["cache_hit_rate"] == 32 / 80
    server.get("/health").raise_for_status()  # its probe is no request
    server.ask("/generate", **BODY, log_metrics=False)
    wait_until(lambda: not scrape(server)["num_running_reqs"])
    expected = {
        **dict.fromkeys(["num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage"], 0),
        **dict.fromkeys(["num_aborted_requests_total", "num_retracted_requests_total", "num_grammar_queue_reqs"], 0),
        **dict.fromkeys(["spec_accept_length", "spec_accept_rate", "lora_pool_utilization"], 0),
        **dict.fromkeys(["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"], 2),
        "queue_time_seconds_count": 2,
        "inter_token_latency_seconds_count": 12,
        "max_total_num_tokens": 4096,
        "num_requests_total": 2,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "generation_tokens_total": 14,
    }
    assert scrape(server).items() >= expected.items()
    assert scrape(server, is_streaming="true")["generation_tokens_total"] == 7
    assert scrape(server, cache_source="host") == {"cached_tokens_total": 0}
    assert "token_usage" in scrape(server, engine_type="unified", tp_rank="0", pp_rank="0", dp_rank="0")
    wait_until(lambda: scrape(server)["gen_throughput"] == 0)


def test_a_busy_server_tells_its_load_alike_on_all_three_routes(server, forward_hook):
    forward_hook.delay = 0.02
    endless = BODY | {"sampling_params": greedy(900), "stream": True}
    with ThreadPoolExecutor() as pool:
        with server.stream("POST", "/generate", json=endless) as stream:
            next(lines := stream.iter_lines())
            pool.submit(server.ask, "/generate", **BODY)
            wait_until(lambda: scrape(server)["num_queue_reqs"] == 1 and forward_hook.steps > 20)
            busy, (short,), loads = scrape(server), server.get("/get_load").json(), server.get("/v1/loads").json()
            assert next(lines) == ""
        wait_until(lambda: scrape(server)["num_aborted_requests_total"] == 1)
    assert busy["num_running_reqs"] == 1 and busy["token_usage"] == busy["num_used_tokens"] / 4096 > 0
    assert 0 < busy["gen_throughput"] <= 1 / forward_hook.delay
    assert (short["num_reqs"], short["num_waiting_reqs"]) == (2, 1)
    (row,) = loads["loads"]
    assert (row["dp_rank"], row["num_running_reqs"], row["num_waiting_reqs"]) == (0, 1, 1)
    assert row["num_total_tokens"] - row["num_used_tokens"] == 40
    assert row["token_usage"] == row["num_used_tokens"] / row["max_total_num_tokens"]
    for query in ("dp_rank=1", "format=xml", "include=memory"):
        assert server.get(f"/v1/loads?{query}").status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_times_add_up_whether_or_not_it_streams(server, forward_hook, stream):
    forward_hook.delay = 0.05
    server.post("/generate", json=BODY | {"stream": stream, "sampling_params": greedy(7, n=2)}).raise_for_status()
    wait_until(lambda: scrape(server)["num_requests_total"] == 2)
    queue, first, between, whole = (
        scrape(server)[f"{name}_seconds_sum"]
        for name in ("queue_time", "time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert queue >= 7 * forward_hook.delay  # the second sample waits for the only slot
    assert first >= queue + 2 * forward_hook.delay
    assert between >= 10 * forward_hook.delay
    assert first + between <= whole


def test_each_prompt_of_a_batch_is_timed_to_its_own_end(server, forward_hook):
    forward_hook.delay = 0.02
    short, long = server.ask("/generate", input_ids=[[1], [2]], sampling_params=[greedy(1), greedy(20)])
    seconds = [each["meta_info"]["e2e_latency"] for each in (short, long)]
    assert seconds[1] - seconds[0] >= 10 * forward_hook.delay
    wait_until(lambda: scrape(server)["e2e_request_latency_seconds_sum"] == pytest.approx(sum(seconds)))


def test_made_up_paths_and_methods_add_no_series(server):
    for index in range(3):
        server.get(f"/nowhere/{index}")
        server.get(f"/v1/models/{index}")
    server.delete("/generate")
    counts = {
        (each.labels["endpoint"], each.labels["status_code"]): each.value
        for each in samples(server)
        if each.name == "sglang:http_responses_total"
    }
    assert counts == {("other", "404"): 3, ("other", "405"): 1, ("/v1/models/{name:path}", "404"): 3}


def test_there_are_no_metrics_without_the_flag(tiny_llama):
    with serve_in_process(tiny_llama) as server:
        reply = server.get("/metrics")
    assert reply.status_code == 404 and "--enable-metrics" in reply.text


def test_the_server_has_each_metric_that_the_dashboard_queries(server):
    server.ask("/generate", **BODY)
    wait_until(lambda: scrape(server)["num_requests_total"])
    queried = set(re.findall(r"\b[a-z]+:\w+", " ".join(QUERIES)))
    assert queried and queried - set(re.findall(r"(?m)^[\w:]+", server.get("/metrics").text)) == set()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_prometheus_finds_numbers_for_each_query_of_the_dashboard(server, tmp_path):
    job = {"job_name": "headrace", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def answers(query):
        reply = prometheus.get("/api/v1/query", params={"query": query.replace("$__rate_interval", "1m")})
        assert reply.status_code == 200, reply.text
        values = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
        return bool(values) and all(map(math.isfinite, values))

    def all_answer():
        server.ask("/generate", **BODY)
        unanswered[:] = [query for query in unanswered if not answers(query.replace("$model", "tiny"))]
        return not unanswered

    unanswered = [*QUERIES, *re.findall(r"label_values\((.+?),", json.dumps(DASHBOARD))]
    with (
        (log := tmp_path / "log").open("w") as file,
        running([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path, stderr=file),
        Client(port) as prometheus,
    ):
        try:
            wait_until(lambda: "ready to receive web requests" in log.read_text())
            wait_until(all_answer, seconds=60)
        finally:
            assert unanswered == []
