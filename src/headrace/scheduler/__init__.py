"""Decides who runs in each step, and keeps the tokens that have been committed."""

from headrace.scheduler.lanes import Lanes
from headrace.scheduler.plan import Plan
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Scheduler

__all__ = ["Lanes", "Plan", "Request", "Scheduler"]
