"""Merges the data-parallel replicas' `EngineInfo`s and control responses into one."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from headrace.contract.messages import ControlRequest, ControlResponse, EngineInfo


def merge_engine_infos(infos: Collection[EngineInfo]) -> EngineInfo:
    """One replica's limits. Devices may differ in free memory, and a request must fit wherever it goes."""
    return replace(
        next(iter(infos)),
        context_length=min(each.context_length for each in infos),
        max_total_tokens=min(each.max_total_tokens for each in infos),
        max_running_requests=min(each.max_running_requests for each in infos),
        chunked_prefill_size=min(each.chunked_prefill_size for each in infos),
    )


def merge_responses(request: ControlRequest, responses: Mapping[int, ControlResponse]) -> ControlResponse:
    """`responses` are by replica."""
    results = {index: response.result for index, response in responses.items() if response.error is None}
    errors = {index: response.error for index, response in responses.items() if response.error is not None}
    if not errors:
        return ControlResponse(request.id, request.call.merge(results))
    index, error = next(iter(errors.items()))
    if results:
        error = f"The replicas now differ: {list(results)} have applied this, but {index} has refused. {error}"
    return ControlResponse(request.id, error=error)
