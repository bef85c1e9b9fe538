"""Carries out steps on a device: slot tables, cache tensors, and recorded forward passes."""

from headrace.runner.build import build_runner, choose_ops
from headrace.runner.conveyor import Conveyor
from headrace.runner.lanes import Follower, LaneDepot, LaneRunner
from headrace.runner.runner import ModelRunner
from headrace.runner.tiered import TieredRunner

__all__ = [
    "Conveyor",
    "Follower",
    "LaneDepot",
    "LaneRunner",
    "ModelRunner",
    "TieredRunner",
    "build_runner",
    "choose_ops",
]
