"""Makes one message of what each replica has said."""

from collections.abc import Collection, Mapping
from statistics import fmean

from msgspec.structs import replace

from headrace.contract.control import UpdateWeights
from headrace.contract.messages import ControlRequest, ControlResponse, EngineInfo, SchedulerStats, StatsRequest


def merge_ready(readies: Collection[EngineInfo]) -> EngineInfo:
    """One replica's limits. Devices may differ in free memory, and a request must fit wherever it goes."""
    return replace(
        next(iter(readies)),
        context_length=min(each.context_length for each in readies),
        max_total_tokens=min(each.max_total_tokens for each in readies),
        max_running_requests=min(each.max_running_requests for each in readies),
        chunked_prefill_size=min(each.chunked_prefill_size for each in readies),
    )


def merge_replies(question: StatsRequest | ControlRequest, replies: Mapping[int, ControlResponse]) -> ControlResponse:
    """`replies` are by replica. The result of a call is the load of each."""
    replies = dict(sorted(replies.items()))
    loads = {index: reply.load for index, reply in replies.items()}
    merged = ControlResponse(
        question.id, all(reply.ok for reply in replies.values()), SchedulerStats.total(loads.values(), usage=fmean)
    )
    if isinstance(question, StatsRequest):
        return replace(merged, expert_load=_expert_totals(replies.values()), result=loads)
    if not merged.ok:
        return replace(merged, refusal=_refusal(replies))
    results = [reply.result for reply in replies.values()]
    return replace(merged, result=sum(results) if isinstance(question.order, UpdateWeights) else results[0])


def _expert_totals(replies: Collection[ControlResponse]) -> dict[int, list[int]]:
    tables = [reply.expert_load for reply in replies]
    return {layer: list(map(sum, zip(*(each[layer] for each in tables), strict=True))) for layer in tables[0]}


def _refusal(replies: Mapping[int, ControlResponse]) -> str | None:
    index, refusal = next((index, reply.refusal) for index, reply in replies.items() if not reply.ok)
    if obedient := [index for index, reply in replies.items() if reply.ok]:
        return f"The replicas now differ: {obedient} have carried this out, but {index} has refused. {refusal}"
    return refusal
