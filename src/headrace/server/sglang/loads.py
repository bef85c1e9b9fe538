"""/get_load and /v1/loads: each replica's load, for load balancers and autoscalers."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from headrace.contract.stats import SchedulerStats
from headrace.errors import RequestError
from headrace.frontend.protocol.fields import Fields, parse
from headrace.server.errors import frontend_of, json_response
from headrace.version import __version__

router = APIRouter()


class LoadsQuery(Fields):
    dp_rank: Annotated[int, Field(ge=0)] | None = None
    include: Literal["core", "all"] = "all"  # there is only SGLang's core section
    format: Literal["json"] = "json"


@router.get("/get_load")
async def get_load(request: Request) -> Response:
    loads = await frontend_of(request).control.loads()
    return json_response([_short_row(rank, load) for rank, load in loads.items()])


@router.get("/v1/loads")
async def list_loads(request: Request) -> Response:
    frontend, wanted = frontend_of(request), parse(LoadsQuery, dict(request.query_params)).dp_rank
    loads = await frontend.control.loads()
    if wanted is not None and wanted not in loads:
        raise RequestError(f"dp_rank: there is no replica {wanted}, only {list(loads)}")
    max_total_tokens = frontend.engine.max_total_tokens
    rows = [_row(rank, load, max_total_tokens) for rank, load in loads.items() if wanted in (None, rank)]
    return json_response({"timestamp": datetime.now(UTC).isoformat(), "version": __version__, "loads": rows})


def _short_row(dp_rank: int, load: SchedulerStats) -> dict[str, int]:
    requests = {"num_reqs": load.running + load.waiting, "num_waiting_reqs": load.waiting}
    return {"dp_rank": dp_rank, **requests, "num_tokens": load.used_tokens + load.waiting_tokens}


def _row(dp_rank: int, load: SchedulerStats, max_total_tokens: int) -> dict[str, Any]:
    return {
        "dp_rank": dp_rank,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.used_tokens + load.waiting_tokens,
        "max_total_num_tokens": max_total_tokens,
        "token_usage": load.usage,
        "gen_throughput": load.throughput,
        "cache_hit_rate": load.cache_hit_rate,
    }
