"""What a trainer needs of the device: new weights written in place, and the engine's memory while it trains."""

from headrace.rollouts.groups import Groups
from headrace.rollouts.spread import FollowingTrainee, SpreadTrainee
from headrace.rollouts.trainee import DeviceTrainee

__all__ = ["DeviceTrainee", "FollowingTrainee", "Groups", "SpreadTrainee"]
