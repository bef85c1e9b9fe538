"""Decides who runs in each step, and keeps the tokens that have been committed."""

from headrace.scheduler.queue import WaitingQueue
from headrace.scheduler.request import Request
from headrace.scheduler.scheduler import Plan, Scheduler

__all__ = ["Plan", "Request", "Scheduler", "WaitingQueue"]
