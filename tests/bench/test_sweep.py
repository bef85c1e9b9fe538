"""`headrace bench --sweep`: Poisson arrivals, latencies against queueing theory, and the plot."""

import json
import sys
import time
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import pytest

from headrace.bench.plot import plot
from headrace.bench.sweep import Curve, Point, arrivals, sweep
from headrace.bench.targets import PacedEngineTarget
from headrace.bench.workloads import WORKLOADS, Workload
from headrace.cli.main import main
from tests.support.servers import serve_in_process

SVG = "{http://www.w3.org/2000/svg}"


class SimulatedQueue:
    """A queue before `count` servers, in simulated time. Each has a TTFT of `first` and an ITL of `gap`."""

    caches, process = 1, None

    def __init__(self, count, first, gap):
        self.name = f"{count} servers"
        self.count, self.first, self.gap = count, first, gap

    def run(self, prompts, temperature):
        free, traces = [0.0] * self.count, []
        for prompt in prompts:
            first = max(free.pop(0), prompt.arrival) + self.first
            traces.append([(first + index * self.gap, index + 1) for index in range(prompt.output_tokens)])
            free = sorted([*free, traces[-1][-1][0]])
        return traces


@pytest.fixture(autouse=True)
def short_workload(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "C3", Workload("short", lambda: [(8, 6)] * 4))


def bench(tmp_path, *arguments):
    main(["bench", *map(str, arguments), "--json", str(tmp_path / "out.json")])
    return json.loads((tmp_path / "out.json").read_text())["results"]


def test_arrivals_are_the_same_each_time_and_have_exponential_gaps():
    times, seconds = arrivals(50, 400)
    assert (len(times), seconds) == (20_000, 400) and arrivals(50, 400)[0] == times
    shares = np.array([0.25, 0.5, 0.9, 0.99])
    assert np.quantile(np.diff(times), shares) == pytest.approx(-np.log(1 - shares) / 50, rel=0.05)


def test_latencies_are_those_that_queueing_theory_gives_for_one_server():
    (curve,) = sweep("C3", [SimulatedQueue(1, first=0.05, gap=0.01)], [20, 4], seconds=1000, vocab_size=100)
    light, overloaded = curve.points
    # Erlang's M/D/1, at 4 a second and 0.1 s each: up to 0.1 s, a share of 0.6 exp(4 t) wait no longer than t.
    assert light.first_token_ms["p50"] == pytest.approx(50)
    assert light.first_token_ms["p90"] == pytest.approx(50 + 1000 * np.log(0.9 / 0.6) / 4, rel=0.05)
    assert (light.served_per_second, light.tokens_per_second) == pytest.approx((4, 24), rel=0.001)
    # At twice what the server can do, a request that arrives at t waits until 2 t.
    assert (overloaded.offered_per_second, overloaded.served_per_second) == pytest.approx((20, 10), rel=0.001)
    assert overloaded.first_token_ms["p50"] == pytest.approx(500_000, rel=0.03)
    assert [point.per_output_token_ms["p99"] for point in curve.points] == pytest.approx([10, 10])


def test_without_rates_each_target_is_swept_past_its_own_saturation():
    curves = sweep("C3", [SimulatedQueue(1, 0.05, 0.01), SimulatedQueue(32, 0.05, 0.01)], [], seconds=2, vocab_size=100)
    for curve, capacity in zip(curves, (10, 320), strict=True):
        assert curve.saturation_per_second == pytest.approx(capacity)
        shares = [point.offered_per_second / capacity for point in curve.points]
        assert shares == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1.2])


@pytest.mark.parametrize(("seconds", "warns"), [(10, True), (100, False)])
def test_a_sweep_that_is_short_beside_its_requests_warns(seconds, warns):
    with patch("headrace.bench.sweep.logger") as logger:
        sweep("C3", [SimulatedQueue(100, first=5, gap=1)], [1], seconds, vocab_size=100)
    assert logger.warning.called == warns


def test_a_client_that_falls_behind_counts_the_delay_as_latency():
    async def generate(prompt, sampling, input_ids, stream, lora_path):
        time.sleep(0.02)  # blocks the client's loop, so that later requests are sent late

        async def replies():
            for tokens in range(1, 7):
                yield {"meta_info": {"completion_tokens": tokens}}

        return replies()

    (curve,) = sweep("C3", [PacedEngineTarget(generate, None)], [1000], seconds=0.02, vocab_size=100)
    assert curve.points[0].first_token_ms["max"] >= 20 * 20 - 20


def test_a_sweep_in_process_gives_a_table_json_and_a_plot(tiny_llama, tmp_path, capsys):
    options = ["--device", "cpu", "--seconds", 0.5, "--plot", tmp_path / "out.svg", "--adapters", 2]
    (curve,) = bench(tmp_path, tiny_llama, "--sweep", 40, 10, *options)
    table = capsys.readouterr().out
    assert [(point["requests"], point["refused"]) for point in curve["points"]] == [(5, 0), (20, 0)]
    for point in curve["points"]:
        assert point["served_per_second"] <= point["offered_per_second"]
        assert point["tokens_per_second"] == pytest.approx(6 * point["served_per_second"])
        assert "{p50:,.1f} / {p99:,.1f}".format(**point["first_token_ms"]) in table
    assert "in process, 2 adapters" in [
        text.text for text in ElementTree.parse(tmp_path / "out.svg").iter(f"{SVG}text")
    ]


def test_without_matplotlib_a_sweep_warns_and_gives_its_other_results(tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "headrace.bench.plot")
    options = ["--device", "cpu", "--sweep", 40, "--seconds", 0.1, "--plot", tmp_path / "out.svg"]
    (curve,) = bench(tmp_path, tiny_llama, *options)
    assert curve["points"][0]["requests"] == 4
    assert 'pip install ".[bench]"' in caplog.text and not (tmp_path / "out.svg").exists()


def test_a_server_gets_each_request_once_and_no_sooner_than_planned(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "C3", Workload("short", lambda: [(8, 1)] * 4))  # one token is always timed
    with serve_in_process(tiny_llama, enable_metrics=True) as server:
        (curve,) = bench(tmp_path, tiny_llama, "--url", server.url, "--sweep", 10, "--seconds", 1)
        lines = [line.split() for line in server.get("/metrics").text.splitlines()]
    assert sum(float(line[-1]) for line in lines if line[0].startswith("sglang:prompt_tokens_total")) == (4 + 10) * 8
    (point,) = curve["points"]
    assert (curve["counts"], point["timed"], point["per_output_token_ms"]) == ("prompt", 10, {})
    assert point["first_token_ms"]["p50"] > 0  # one that was sent early would be answered before its time


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.slow
def test_requests_that_find_the_queue_full_are_counted_and_end_nothing(tiny_llama, tmp_path, forward_hook, over_http):
    forward_hook.delay = 0.05
    options = ["--sweep", 3000, "--seconds", 0.01]
    if over_http:
        with serve_in_process(tiny_llama, max_running_requests=1, max_queued_requests=1) as server:
            (curve,) = bench(tmp_path, tiny_llama, *options, "--url", server.url)
    else:
        limits = ["--device", "cpu", "--max-running-requests", 1, "--max-queued-requests", 1]
        (curve,) = bench(tmp_path, tiny_llama, *options, *limits)
    (point,) = curve["points"]
    assert point["requests"] == 30 and 0 < point["refused"] <= 30 - point["timed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plot out.svg", "--plot has no effect without --sweep"),
        ("--seconds 5", "--seconds has no effect without --sweep"),
        ("--sweep --runs 2", "--runs has no effect with --sweep"),
        ("--sweep 0", "0 is not a number above 0"),
        ("--sweep nan", "nan is not a number above 0"),
        ("--sweep 1 --seconds inf", "inf is not a number above 0"),
        ("--sweep 1 5000", "makes 150,000 requests"),
        ("--sweep 0.01", "makes 0.3 requests"),
        ("--sweep --plot out.txt", "must end in .svg, .png or .pdf"),
        ("--sweep --plot missing/out.svg", "a folder that exists"),
        ("--json .", "a folder that exists"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(options, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as refusal:
        main(["bench", str(tmp_path / "no model"), *options.split()])
    assert message in f"{refusal.value} {capsys.readouterr().err}"


def test_the_plot_has_each_percentile_against_throughput_and_names_the_rates():
    points = [Point(rate, 1, 0, 1, 1, 10 * rate, {"p50": rate**4, "p99": 2 * rate**4}, {}) for rate in (1, 2, 5)]
    first_token, per_token = plot("a model", [Curve("C2", "a server", "prompt", None, points)]).axes
    median, tail = (line.get_xydata().tolist() for line in first_token.lines)
    assert median == [[10, 1], [20, 16], [50, 625]] and tail == [[10, 2], [20, 32], [50, 1250]]
    assert [(text.get_text(), list(text.xy)) for text in first_token.texts] == list(zip("125", median, strict=True))
    assert (first_token.get_xlabel(), first_token.get_yscale()) == ("Prompt tokens a second", "log")
    assert not per_token.get_visible()  # a prefill has only a first token
