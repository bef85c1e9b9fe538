"""Weight sync for RL training: updates weights in place, and releases the engine's memory to the trainer."""

from headrace.weight_sync.distributed import DistributedWeightUpdater, WorkerWeightUpdater
from headrace.weight_sync.groups import WeightUpdateGroups
from headrace.weight_sync.updater import LocalWeightUpdater

__all__ = ["DistributedWeightUpdater", "LocalWeightUpdater", "WeightUpdateGroups", "WorkerWeightUpdater"]
