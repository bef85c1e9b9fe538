"""The one loop that drives a scheduler and a runner."""

from headrace.engine.encoder import Encoder
from headrace.engine.exports import Exporter
from headrace.engine.handoff import Handoff
from headrace.engine.imports import Importer
from headrace.engine.loop import EngineLoop
from headrace.engine.meter import Meter

__all__ = ["Encoder", "EngineLoop", "Exporter", "Handoff", "Importer", "Meter"]
