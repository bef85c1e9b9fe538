"""The engine core: the loop that drives the scheduler and the runners."""

from headrace.engine.disaggregation.base import KVConnector
from headrace.engine.disaggregation.decode import KVReceiver
from headrace.engine.disaggregation.prefill import KVSender
from headrace.engine.dp_attention import DPExecutor
from headrace.engine.loop import EngineLoop
from headrace.engine.mm_encoder import MultiModalEncoderThread
from headrace.engine.stats import StatsLogger
from headrace.engine.weight_version import WeightVersion

__all__ = [
    "DPExecutor",
    "EngineLoop",
    "KVConnector",
    "KVReceiver",
    "KVSender",
    "MultiModalEncoderThread",
    "StatsLogger",
    "WeightVersion",
]
