"""Copies between host and device that make neither wait for the other."""

from typing import Any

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
    """Tensors on their way to the host."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in tensors]
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def ready(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def wait(self) -> list[list[Any]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
