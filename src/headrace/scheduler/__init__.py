"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption."""

from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.dp_attention import DPScheduler
from headrace.scheduler.interface import SchedulerInterface
from headrace.scheduler.request import Request, RequestStatus
from headrace.scheduler.request_table import RequestTable
from headrace.scheduler.scheduler import Scheduler

__all__ = [
    "DPScheduler",
    "Request",
    "RequestStatus",
    "RequestTable",
    "ScheduledBatch",
    "Scheduler",
    "SchedulerInterface",
]
