"""The model runner: executes steps on a device, with its slot tables, KV cache tensors and CUDA graphs."""

from headrace.runner.build import build_runner, choose_ops
from headrace.runner.executor import Executor, ExecutorOffloader, WorkerRunner
from headrace.runner.model_runner import ModelRunner
from headrace.runner.offload.copier import KVCopier
from headrace.runner.offload.runner import OffloadRunner

__all__ = [
    "Executor",
    "ExecutorOffloader",
    "KVCopier",
    "ModelRunner",
    "OffloadRunner",
    "WorkerRunner",
    "build_runner",
    "choose_ops",
]
