"""The LoRA manager: copies adapters into their LoRA slots, and keeps each request's LoRA slot on the device."""

import numpy as np
import torch

from headrace.contract.step import Step
from headrace.models import Runnable
from headrace.models.lora.buffers import ModelLoRABuffers
from headrace.ops.transfer import upload


class LoRAManager:
    def __init__(self, model: Runnable, buffers: ModelLoRABuffers, slots: int) -> None:
        self.room = buffers
        self._device = model.ops.device
        self._by_slot = model.selection.by_slot = model.ops.zeros((slots + 1,), torch.int32)  # padding has none
        for layer_buffers in buffers.layers:
            layer_buffers.allocate()

    def write(self, step: Step) -> None:
        for lora_slot, adapter in step.adapters.items():
            self.room.write(lora_slot, adapter.factors)
        if step.new_requests:
            slots, lora_slots = upload(
                [(new.slot, new.adapter) for new in step.new_requests], np.int64, self._device
            ).unbind(1)
            self._by_slot.index_copy_(0, slots, lora_slots.int())
