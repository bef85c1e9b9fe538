"""Carries out steps on a device: slot tables, cache tensors, and recorded forward passes."""

from headrace.runner.build import build_runner, choose_ops
from headrace.runner.lanes import Follower, LaneRunner
from headrace.runner.runner import ModelRunner

__all__ = ["Follower", "LaneRunner", "ModelRunner", "build_runner", "choose_ops"]
