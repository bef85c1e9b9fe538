"""Priority scheduling: which requests to preempt. `running` is ordered by priority, then oldest first."""

from collections.abc import Reversible

from headrace.scheduler.lora_slots import LoRASlots
from headrace.scheduler.queue import WaitingQueue, may_be_passed
from headrace.scheduler.request import Request


def outranks_last(priority: int, running: Reversible[Request]) -> bool:
    return bool(running) and priority > next(reversed(running)).priority


def outranked_users(priority: int, running: Reversible[Request], adapters: LoRASlots) -> list[Request]:
    """All users of one unpinned LoRA slot, last first, if `priority` outranks each. Picks the lowest and fewest."""
    if not outranks_last(priority, running):
        return []
    users: dict[str, list[Request]] = {}
    for request in reversed(running):
        if request.adapter:
            users.setdefault(request.adapter.digest, []).append(request)
    pinned = adapters.pinned()
    outranked = (group for digest, group in users.items() if digest not in pinned and group[-1].priority < priority)
    return min(outranked, key=lambda group: (group[-1].priority, len(group)), default=[])


def choose_victims(waiting: WaitingQueue, running: Reversible[Request], adapters: LoRASlots) -> list[Request]:
    """The requests to preempt once admission has stopped: none, unless that helps one of higher priority."""
    if not (waiting and outranks_last(waiting.top_priority, running)):
        return []
    waiting_for_lora = {request for request in waiting.front() if not adapters.has_slot(request.adapter)}
    if waiting_for_lora and (users := outranked_users(waiting.top_priority, running, adapters)):
        return users
    for request in waiting.front():
        if request not in waiting_for_lora:
            return [next(reversed(running))]
        if not may_be_passed(request):
            break
    return []
