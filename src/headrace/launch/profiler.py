"""Records a stretch of the engine's steps with torch's profiler, as a trace that Perfetto opens."""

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
    """All of it runs on the loop's thread, which is the one that torch then records."""

    def __init__(self, device: torch.device) -> None:
        self.handlers: dict[type, Handler] = {StartProfile: self._accept, StopProfile: self._stop}
        self._device = device
        self._steps = 0
        self._order: StartProfile | None = None
        self._recording: profile | None = None
        self._first_step = 0
        self._ran_out = False  # the last one stopped by itself, which other replicas' may not have

    def count_step(self) -> None:
        self._steps += 1
        if (order := self._order) is None:
            return
        try:
            if self._recording is None:
                self._start_if_due(order)
            elif self._steps - self._first_step == order.steps:
                self._stop()
                self._ran_out = True
        except RequestError as error:  # nobody waits for an answer
            logger.warning("%s", error)

    def close(self) -> None:
        if self._recording is not None:
            self._recording.stop()

    def _accept(self, order: StartProfile) -> None:
        if self._order is not None:
            raise RequestError("A profile is under way. Call /stop_profile first.")
        try:
            Path(order.folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=order.folder).close()
        except (OSError, ValueError) as error:
            raise RequestError(f"output_dir: nothing can be written there: {error}") from None
        self._order, self._ran_out = order, False
        self._start_if_due(order)

    def _start_if_due(self, order: StartProfile) -> None:
        if self._steps < order.first_step:
            return
        if torch.autograd.profiler._is_profiler_enabled:  # a second one would crash the process
            self._order = None
            raise RequestError("Another profiler is running in this process.")
        on_gpu = "GPU" in order.activities and self._device.type == "cuda"
        activities = [ProfilerActivity.CUDA] * on_gpu + [ProfilerActivity.CPU] * (
            "CPU" in order.activities or not on_gpu
        )
        self._recording = profile(
            activities=activities,
            with_stack=order.with_stack,
            record_shapes=order.record_shapes,
            profile_memory="MEM" in order.activities,
        )
        self._recording.start()
        self._first_step = self._steps

    def _stop(self, _: StopProfile | None = None) -> None:
        order, recording, self._order, self._recording = self._order, self._recording, None, None
        if order is None and not self._ran_out:
            raise RequestError("No profile is under way. Call /start_profile first.")
        if order is None or recording is None:
            return
        recording.stop()
        path = Path(order.folder, f"{order.name}-{os.getpid()}.trace.json.gz")  # replicas share the folder
        try:
            recording.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            raise RequestError(f"The trace could not be written to {path}: {error}") from None
        logger.info("The trace of %d steps is in %s", self._steps - self._first_step, path)
