"""The scheduler: continuous batching with chunked prefill, prefix caching and preemption."""

from headrace.scheduler.batch import ScheduledBatch
from headrace.scheduler.dp_attention import DPScheduler
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Scheduler

__all__ = ["DPScheduler", "Request", "ScheduledBatch", "Scheduler"]
