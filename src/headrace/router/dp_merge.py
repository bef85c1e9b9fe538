"""Merges the data-parallel replicas' `EngineInfo`s and control responses into one."""

from collections.abc import Collection, Mapping
from statistics import fmean

from msgspec.structs import replace

from headrace.contract.control import UpdateWeights
from headrace.contract.messages import ControlRequest, ControlResponse, EngineInfo, SchedulerStats, StatsRequest


def merge_engine_infos(infos: Collection[EngineInfo]) -> EngineInfo:
    """One replica's limits. Devices may differ in free memory, and a request must fit wherever it goes."""
    return replace(
        next(iter(infos)),
        context_length=min(each.context_length for each in infos),
        max_total_tokens=min(each.max_total_tokens for each in infos),
        max_running_requests=min(each.max_running_requests for each in infos),
        chunked_prefill_size=min(each.chunked_prefill_size for each in infos),
    )


def merge_responses(
    request: StatsRequest | ControlRequest, responses: Mapping[int, ControlResponse]
) -> ControlResponse:
    """`responses` are by replica. The result of a `StatsRequest` is each replica's load."""
    responses = dict(sorted(responses.items()))
    loads = {index: response.load for index, response in responses.items()}
    merged = ControlResponse(
        request.id,
        all(response.ok for response in responses.values()),
        SchedulerStats.total(loads.values(), usage=fmean),
    )
    if isinstance(request, StatsRequest):
        return replace(merged, expert_load=_expert_totals(responses.values()), result=loads)
    if not merged.ok:
        return replace(merged, error=_merge_errors(responses))
    results = [response.result for response in responses.values()]
    return replace(merged, result=sum(results) if isinstance(request.call, UpdateWeights) else results[0])


def _expert_totals(responses: Collection[ControlResponse]) -> dict[int, list[int]]:
    tables = [response.expert_load for response in responses]
    return {layer: list(map(sum, zip(*(each[layer] for each in tables), strict=True))) for layer in tables[0]}


def _merge_errors(responses: Mapping[int, ControlResponse]) -> str | None:
    index, error = next((index, response.error) for index, response in responses.items() if not response.ok)
    if succeeded := [index for index, response in responses.items() if response.ok]:
        return f"The replicas now differ: {succeeded} have applied this, but {index} has refused. {error}"
    return error
