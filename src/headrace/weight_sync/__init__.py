"""What a trainer needs of the device: new weights written in place, and the engine's memory while it trains."""

from headrace.weight_sync.distributed import DistributedWeightUpdater, WorkerWeightUpdater
from headrace.weight_sync.groups import WeightUpdateGroups
from headrace.weight_sync.updater import LocalWeightUpdater

__all__ = ["DistributedWeightUpdater", "LocalWeightUpdater", "WeightUpdateGroups", "WorkerWeightUpdater"]
