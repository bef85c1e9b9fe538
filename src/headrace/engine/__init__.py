"""The one loop that drives a scheduler and a runner."""

from headrace.engine.encoder import Encoder
from headrace.engine.loop import EngineLoop

__all__ = ["Encoder", "EngineLoop"]
