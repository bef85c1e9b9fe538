from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import Valve, greedy, wait_until
from tests.support.servers import serve_in_process
from tests.support.tiny import random_ids


def scrape(server):
    samples = [
        each for family in text_string_to_metric_families(server.get("/metrics").text) for each in family.samples
    ]
    assert all(each.labels == {"model_name": "tiny"} for each in samples)
    return {each.name.removeprefix("sglang:"): each.value for each in samples}


def test_the_metrics_follow_the_requests_and_need_no_key(tiny_llama, monkeypatch):
    key, body = {"Authorization": "Bearer k"}, {"input_ids": random_ids(40), "sampling_params": greedy(7)}
    with serve_in_process(tiny_llama, enable_metrics=True, served_model_name="tiny", api_key="k") as server:
        for _ in range(2):
            server.post("/generate", json=body, headers=key).raise_for_status()
        server.get("/health").raise_for_status()
        wait_until(lambda: not scrape(server)["num_running_reqs"])
        assert scrape(server) == {
            **dict.fromkeys(["num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage"], 0),
            **dict.fromkeys(["num_aborted_requests_total", "num_retracted_requests_total"], 0),
            **dict.fromkeys(["spec_accept_length", "spec_accept_rate"], 0),
            **dict.fromkeys(["spec_proposed_drafts_total", "spec_correct_drafts_total"], 0),
            "max_total_num_tokens": 4096,
            "num_requests_total": 2,
            "prompt_tokens_total": 80,
            "cached_tokens_total": 32,
            "generation_tokens_total": 14,
        }
        Valve(monkeypatch).delay = 0.01
        endless = body | {"sampling_params": greedy(900), "stream": True}
        with server.stream("POST", "/generate", json=endless, headers=key) as stream:
            lines = stream.iter_lines()
            next(lines)
            busy = scrape(server)
            assert busy["num_running_reqs"] == 1 and busy["token_usage"] == busy["num_used_tokens"] / 4096 > 0
        wait_until(lambda: scrape(server)["num_aborted_requests_total"] == 1)


def test_there_are_no_metrics_without_the_flag(server):
    reply = server.get("/metrics")
    assert reply.status_code == 404 and "--enable-metrics" in reply.text
