"""Profiles a range of engine steps with the PyTorch profiler, and exports a Chrome trace for Perfetto."""

import logging
import os
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from headrace.contract.control import StartProfile, StopProfile
from headrace.engine.control import Handler
from headrace.errors import RequestError

logger = logging.getLogger(__name__)


class Profiler:
    """Runs entirely on the engine loop's thread, which is the one that torch then profiles."""

    def __init__(self, device: torch.device) -> None:
        self.handlers: dict[type, Handler] = {StartProfile: self._start, StopProfile: self._stop}
        self._device = device
        self._steps = 0
        self._request: StartProfile | None = None
        self._profiler: profile | None = None
        self._first_step = 0
        self._auto_stopped = False  # the last profile ran all its steps, which other replicas' may not have

    def count_step(self) -> None:
        self._steps += 1
        if (request := self._request) is None:
            return
        try:
            if self._profiler is None:
                self._start_if_due(request)
            elif self._steps - self._first_step == request.num_steps:
                self._stop()
                self._auto_stopped = True
        except RequestError as error:  # nobody waits for an answer
            logger.warning("%s", error)

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()

    def _start(self, request: StartProfile) -> None:
        if self._request is not None:
            raise RequestError("A profile is under way. Call /stop_profile first.")
        folder = _output_dir(request)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            raise RequestError(f"output_dir: nothing can be written there: {error}") from None
        self._request, self._auto_stopped = request, False
        self._start_if_due(request)

    def _start_if_due(self, request: StartProfile) -> None:
        if self._steps < request.start_step:
            return
        if torch.autograd.profiler._is_profiler_enabled:  # a second one would crash the process
            self._request = None
            raise RequestError("Another profiler is running in this process.")
        on_gpu = "GPU" in request.activities and self._device.type == "cuda"
        activities = [ProfilerActivity.CUDA] if on_gpu else []
        if "CPU" in request.activities or not on_gpu:
            activities.append(ProfilerActivity.CPU)
        self._profiler = profile(
            activities=activities,
            with_stack=request.with_stack,
            record_shapes=request.record_shapes,
            profile_memory="MEM" in request.activities,
        )
        self._profiler.start()
        self._first_step = self._steps

    def _stop(self, _: StopProfile | None = None) -> None:
        request, profiler, self._request, self._profiler = self._request, self._profiler, None, None
        if request is None and not self._auto_stopped:
            raise RequestError("No profile is under way. Call /start_profile first.")
        if request is None or profiler is None:
            return
        profiler.stop()
        name = "-".join(filter(None, (request.profile_prefix, request.profile_id)))
        path = _output_dir(request) / f"{name}-{os.getpid()}.trace.json.gz"  # replicas share the folder
        try:
            profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            raise RequestError(f"The trace could not be written to {path}: {error}") from None
        logger.info("The trace of %d steps is in %s", self._steps - self._first_step, path)


def _output_dir(request: StartProfile) -> Path:
    return Path(request.output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir())
