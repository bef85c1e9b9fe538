"""/metrics, under SGLang's names. All is read at the scrape, so gauges fall to zero when the engine idles."""

import asyncio
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from headrace.contract.errors import RequestError
from headrace.contract.messages import Reply
from headrace.frontend import Frontend
from headrace.server.wire import frontend_of

router = APIRouter()


class Scrape:
    def __init__(self, frontend: Frontend, reply: Reply) -> None:
        self._frontend = frontend
        self._reply = reply

    def collect(self) -> Iterator[Metric]:
        totals, load, model = self._frontend.totals, self._reply.load, self._frontend.model_name
        room = self._frontend.engine.max_total_tokens * len(self._frontend.loads_in(self._reply))
        gauges = (
            ("num_running_reqs", "Requests that run.", load.running),
            ("num_queue_reqs", "Requests that wait.", load.waiting),
            ("num_used_tokens", "Tokens of the KV cache that requests hold.", load.used_tokens),
            ("max_total_num_tokens", "Tokens that the KV cache has room for.", room),
            ("token_usage", "The share of its fullest pool that requests hold.", load.usage),
            ("spec_accept_length", "Tokens from one step of a request, with a drafter.", load.avg_spec_accept_length),
            ("spec_accept_rate", "The share of drafts accepted.", load.accepted_drafts / max(1, load.drafted_tokens)),
        )
        counters = (
            ("num_requests", "Requests that have ended.", totals.requests),
            ("num_aborted_requests", "Those that were aborted, or failed.", totals.aborted_requests),
            ("prompt_tokens", "Their prompts' tokens.", totals.prompt_tokens),
            ("cached_tokens", "Those of them that came from the prefix cache.", totals.cached_tokens),
            ("generation_tokens", "The tokens that they generated.", totals.generated_tokens),
            ("num_retracted_requests", "Preemptions.", load.preemptions),
            ("spec_proposed_drafts", "Drafts that were verified.", load.drafted_tokens),
            ("spec_correct_drafts", "Those of them that were accepted.", load.accepted_drafts),
        )
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, about, value in rows:
                family = kind(f"sglang:{name}", about, labels=["model_name"])
                family.add_metric([model], value)
                yield family
        experts = CounterMetricFamily(
            "sglang:expert_tokens", "Tokens that were routed to an expert.", labels=["model_name", "layer", "expert"]
        )
        for layer, counts in self._reply.expert_load.items():
            for expert, count in enumerate(counts):
                experts.add_metric([model, str(layer), str(expert)], count)
        yield experts


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    frontend = frontend_of(request)
    if not frontend.flags.enable_metrics:
        raise RequestError("There are no metrics without --enable-metrics.", 404)
    scrape = Scrape(frontend, await frontend.measure())
    return Response(await asyncio.to_thread(generate_latest, scrape), media_type=CONTENT_TYPE_LATEST)
