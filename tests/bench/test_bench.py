"""`headrace bench`: workloads, the roofline limit, and in-process and server targets."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from headrace.bench.limit import Ceilings, roofline_seconds
from headrace.bench.measure import measure
from headrace.bench.targets import EngineTarget
from headrace.bench.workloads import WORKLOADS
from headrace.cli.main import main
from headrace.config.hf_config import read_config
from headrace.models import declare_model
from headrace.ops import ReferenceOps, best_time
from headrace.runner.lora import LoRAManager
from tests.support.servers import serve_in_process

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def bench(tmp_path, *arguments):
    main(["bench", *map(str, arguments), "--runs", "1", "--json", str(tmp_path / "out.json")])
    return json.loads((tmp_path / "out.json").read_text())["results"]


@pytest.fixture
def given_ceilings(monkeypatch):
    """Measuring them takes seconds, so only one test does."""
    monkeypatch.setattr("headrace.cli.bench.measure_ceilings", lambda *_: Ceilings("any", 1e10, 1e11))


def test_the_mixed_workload_has_the_totals_of_the_benchmark_that_it_follows():
    assert [sum(column) for column in zip(*WORKLOADS["G1"].lengths(), strict=True)] == [142_827, 133_966]


def test_one_streams_limit_is_the_bandwidth_over_the_bytes_of_a_step():
    ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
    model = declare_model(read_config(SHAPES / "llama-3.1-8b"), ops)
    step_bytes = (8_030_261_248 - 128_256 * 4096) * 2 + 256 * 131_072  # all but the embedding, and the mean context
    seconds = roofline_seconds(WORKLOADS["G2"], model, ops, Ceilings("", 3e12, 700e12))
    assert 256 / seconds == pytest.approx(3e12 / step_bytes, rel=0.001)


def test_an_engine_in_process_is_reported_as_a_table_and_as_json(tiny_llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("headrace.bench.limit.STREAMED_BYTES", 1 << 24)
    monkeypatch.setattr("headrace.bench.limit.best_time", lambda work, device, *_: best_time(work, device, 1, 1))
    results = bench(tmp_path, tiny_llama, "--device", "cpu")
    table = capsys.readouterr().out
    assert [(each["workload"], each["counts"], each["tokens"]) for each in results] == [
        ("C1", "output", 128), ("C2", "prompt", 512), ("C3", "output", 2048), ("C4", "output", 512),
    ]  # fmt: skip
    for result in results:
        assert f"{result['tokens_per_second']:,.1f}" in table
        assert result["first_token_ms"].keys() == {"p50", "p90", "p99", "max"}
        assert bool(result["inter_token_ms"]) == (result["counts"] == "output")
        assert result["peak_host_bytes"] > 0 and result["share_of_limit"] > 0


def test_latencies_of_a_large_batch_in_process_come_from_the_requests_that_stream():
    def generate(prompt, sampling, input_ids, stream, lora_path):
        for tokens in range(1, 33):
            for index, each in enumerate(sampling):
                if tokens % each.get("stream_interval", 1) == 0:
                    clock.append(tokens)
                    yield {"index": index, "meta_info": {"completion_tokens": tokens}}

    clock = [0]
    with patch("headrace.bench.targets.NUM_STREAMED", 4), patch("headrace.bench.targets.time") as time:
        time.perf_counter = lambda: clock.pop() if clock else 0
        with patch.dict(WORKLOADS, {"C4": WORKLOADS["C4"]._replace(shared=0)}):
            (result,) = measure("C4", [EngineTarget(generate, None)], runs=1, vocab_size=100)
    assert result.tokens_per_second == 16
    assert result.first_token_ms["max"] == result.inter_token_ms["max"] == 1000


@pytest.mark.usefixtures("given_ceilings")
def test_a_schema_can_be_measured_beside_none(tiny_llama, tmp_path):
    results = bench(tmp_path, tiny_llama, "--device", "cpu", "--workload", "C1", "--with-schema")
    assert [result["target"] for result in results] == ["in process", "in process, schema"]


@pytest.mark.usefixtures("given_ceilings")
def test_servers_are_measured_interleaved_with_the_shared_prefix_cached(tiny_llama, tmp_path):
    with serve_in_process(tiny_llama, api_key="key") as first, serve_in_process(tiny_llama) as second:
        urls = [first.openai_url, str(second.base_url)]
        with pytest.raises(SystemExit, match="needs a key"):
            bench(tmp_path, "--url", *urls)
        with pytest.raises(SystemExit, match="outside the vocabulary"):  # without MODEL, ids go up to 10,000
            bench(tmp_path, "--url", urls[1])
        results = bench(tmp_path, tiny_llama, "--workload", "c4", "--api-key", "key", "--url", *urls)
        assert [result["target"] for result in results] == urls
        assert first.load()["cached_tokens"] == second.load()["cached_tokens"] == 2 * (512 + 16 * 48)


@pytest.mark.usefixtures("given_ceilings")
def test_random_loras_are_given_to_the_requests_round_robin(tiny_llama, tmp_path, monkeypatch):
    new_requests, write = [], LoRAManager.write
    monkeypatch.setattr(
        LoRAManager, "write", lambda own, step: (new_requests.extend(step.new_requests), write(own, step))
    )
    [result] = bench(tmp_path, tiny_llama, "--device", "cpu", "--workload", "C4", "--adapters", 3)
    assert result["target"] == "in process, 3 adapters"
    assert [(new.adapter, new.computed) for new in new_requests[-16:]] == [(1 + index % 3, 512) for index in range(16)]
