"""Asynchronous host-to-device and device-to-host copies."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def stage(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """A host tensor that `device` can copy from asynchronously."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    return stage(values, dtype, device).to(device, non_blocking=device.type == "cuda")


class Download:
    """Starts copies to the host. They may be read once `ready`, or after `wait`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrived: torch.cuda.Event | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=self._device.type == "cuda")

    def seal(self) -> None:
        """Call this after the last copy has been started."""
        if self._device.type == "cuda":
            self._arrived = torch.cuda.current_stream(self._device).record_event()

    def ready(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def wait(self) -> None:
        if self._arrived is not None:
            self._arrived.synchronize()
