"""Prometheus /metrics, under SGLang's names. All is read at scrape time, so gauges fall to zero on an idle engine."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.contract.control import GetExpertLoad
from headrace.contract.stats import SchedulerStats
from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.stats import BOUNDS, Histogram, Metrics
from headrace.server.errors import frontend_of

REPLICA_LABELS = ("engine_type", "tp_rank", "pp_rank", "dp_rank")
UNROUTED = ("other", "other")  # a label's values must be few, and a client can make up any path or method

Series = Mapping[tuple[str, ...], float | Histogram]  # by the values of their labels

router = APIRouter()


class MetricSpec(NamedTuple):
    name: str
    about: str
    labels: tuple[str, ...]
    series: Series


class Scrape:
    def __init__(self, frontend: AsyncEngine, loads: dict[int, SchedulerStats], experts: dict[int, list[int]]) -> None:
        self._model = frontend.model_name
        self._rows = [*_replica_rows(frontend, loads), *_request_rows(frontend.metrics)]
        self._experts = experts

    def collect(self) -> Iterator[Metric]:
        """A name's ending tells its kind, as is Prometheus's custom."""
        experts: Series = {
            (str(layer), str(expert)): count
            for layer, counts in self._experts.items()
            for expert, count in enumerate(counts)
        }
        routed = MetricSpec(
            "expert_tokens_total", "Tokens that were routed to an expert.", ("layer", "expert"), experts
        )
        kinds = {"total": CounterMetricFamily, "seconds": HistogramMetricFamily}
        for name, about, labels, series in (*self._rows, routed):
            kind = kinds.get(name.rpartition("_")[2], GaugeMetricFamily)
            family = kind(f"sglang:{name}", about, labels=["model_name", *labels])
            for values, value in series.items():
                family.add_metric([self._model, *values], *_buckets(value) if isinstance(value, Histogram) else [value])
            yield family


class HttpMetricsMiddleware:
    def __init__(self, app: ASGIApp, stats: Metrics) -> None:
        self._app = app
        self._metrics = stats

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get("route")
                known = (route.path, scope["method"]) if route and scope["method"] in route.methods else UNROUTED
                self._metrics.http_requests[known] += 1
                self._metrics.http_responses[*known, str(message["status"])] += 1
            await send(message)

        await self._app(scope, receive, send_and_count)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    frontend = frontend_of(request)
    if not frontend.flags.enable_metrics:
        raise RequestError("There are no metrics without --enable-metrics.", 404)
    loads, experts = await asyncio.gather(frontend.control.loads(), frontend.control.run(GetExpertLoad()))
    scrape = Scrape(frontend, loads, experts)
    return Response(await asyncio.to_thread(generate_latest, scrape), media_type=CONTENT_TYPE_LATEST)


def _replica_rows(frontend: AsyncEngine, loads: dict[int, SchedulerStats]) -> Iterator[MetricSpec]:
    def figures(load: SchedulerStats) -> tuple[tuple[str, str, float], ...]:
        return (
            ("num_running_reqs", "Running requests.", load.running),
            ("num_queue_reqs", "Waiting requests.", load.waiting),
            ("num_grammar_queue_reqs", "Waiting requests whose grammar is being compiled.", load.compiling),
            ("num_used_tokens", "Tokens of the KV cache that requests hold.", load.used_tokens),
            ("max_total_num_tokens", "The KV cache's capacity in tokens.", frontend.engine.max_total_tokens),
            ("token_usage", "The share of the fullest KV pool that requests hold.", load.usage),
            ("cache_hit_rate", "The share of the latest prompts' tokens that were cached.", load.cache_hit_rate),
            ("gen_throughput", "Tokens a second, over the last few seconds.", load.throughput),
            ("lora_pool_utilization", "The share of LoRA slots in use.", load.adapters / lora_slots),
            ("spec_accept_length", "Mean tokens per speculative decoding step.", load.avg_spec_accept_length),
            ("spec_accept_rate", "The share of drafts accepted.", load.accepted_drafts / max(1, load.drafted_tokens)),
            ("num_retracted_requests_total", "Preemptions.", load.preemptions),
            ("spec_proposed_drafts_total", "Draft tokens that were verified.", load.drafted_tokens),
            ("spec_correct_drafts_total", "Draft tokens that were accepted.", load.accepted_drafts),
        )

    lora_slots, mode = frontend.flags.max_device_loras, frontend.flags.disaggregation_mode
    role = "unified" if mode == "null" else mode
    replicas = {(role, "0", "0", str(rank)): figures(load) for rank, load in loads.items()}
    for index, (name, about, _) in enumerate(next(iter(replicas.values()))):
        yield MetricSpec(name, about, REPLICA_LABELS, {labels: each[index][2] for labels, each in replicas.items()})


def _request_rows(stats: Metrics) -> Iterator[MetricSpec]:
    for name, about, field in (
        ("num_requests_total", "Finished requests.", "requests"),
        ("prompt_tokens_total", "Prompt tokens of finished requests.", "prompt_tokens"),
        ("generation_tokens_total", "Generated tokens of finished requests.", "generated_tokens"),
        ("time_to_first_token_seconds", "TTFT: from a request's arrival to its first token.", "first_token"),
        ("e2e_request_latency_seconds", "End-to-end latency of requests that were not aborted.", "latency"),
    ):
        series: Series = {(str(key).lower(),): getattr(counters, field) for key, counters in stats.by_streaming.items()}
        yield MetricSpec(name, about, ("is_streaming",), series)
    cached: Series = {(source,): count for source, count in stats.cached_tokens.items()}
    yield MetricSpec(
        "cached_tokens_total", "Prompts' tokens that came from the prefix cache.", ("cache_source",), cached
    )
    yield MetricSpec(
        "num_aborted_requests_total", "Requests that were aborted, or failed.", (), {(): stats.aborted_requests}
    )
    yield MetricSpec("queue_time_seconds", "From a request's arrival to its first step.", (), {(): stats.queue_time})
    yield MetricSpec("inter_token_latency_seconds", "ITL: from one token to the next.", (), {(): stats.between_tokens})
    http = ("endpoint", "method")
    yield MetricSpec("http_requests_total", "HTTP requests that were answered.", http, dict(stats.http_requests))
    yield MetricSpec(
        "http_responses_total", "HTTP responses, by status.", (*http, "status_code"), dict(stats.http_responses)
    )


def _buckets(histogram: Histogram) -> tuple[list[tuple[str, int]], float]:
    return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)), histogram.sum
