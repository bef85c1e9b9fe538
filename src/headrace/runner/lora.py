"""Brings adapters to the device, and keeps there which of them each slot uses."""

import numpy as np
import torch

from headrace.contract.step import Step
from headrace.models import Runnable
from headrace.models.lora.buffers import ModelLoRABuffers
from headrace.ops.transfer import upload


class LoRAManager:
    def __init__(self, model: Runnable, room: ModelLoRABuffers, slots: int) -> None:
        self.room = room
        self._device = model.ops.device
        self._by_slot = model.selection.by_slot = model.ops.zeros((slots + 1,), torch.int32)  # padding has none
        for factors in room.factors:
            factors.allocate()

    def write(self, step: Step) -> None:
        for place, adapter in step.adapters.items():
            self.room.write(place, adapter.factors)
        if step.joins:
            slots, places = upload([(join.slot, join.adapter) for join in step.joins], np.int64, self._device).unbind(1)
            self._by_slot.index_copy_(0, slots, places.int())
