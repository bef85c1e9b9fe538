"""The memory saver: releases the memory of the weights and the KV cache, and allocates it again on resume."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from headrace.contract.control import Tag
from headrace.errors import RequestError
from headrace.ops import Ops
from headrace.ops.allocations import DeviceBlock, HostBlock

Block = DeviceBlock | HostBlock
TAGS_WITH_TENSORS: tuple[Tag, ...] = ("weights", "kv_cache")


class MemorySaver:
    """Only weights that a trainer will send again are dropped. Those of encoders, drafters and LoRAs are kept."""

    def __init__(self, ops: Ops, trained: Iterable[Tensor], others: Iterable[Tensor], backs_up: bool) -> None:
        """The kernels know of their own matrices and caches, so `others` need not list those."""
        self.released: dict[Tag, list[Block]] = {}
        self._ops = ops
        trained = list(trained)
        ops.weight_allocations.add(*trained, *others)
        self._dropped = set() if backs_up else set(map(id, trained))
        self._reserved = self._blocks("weights", {}) if backs_up else {}
        for block in self._reserved.values():
            block.reserve_backup()

    def release(self, tags: Collection[Tag]) -> None:
        self._synchronize()
        self._ops.drop_graphs()  # whatever the tags, since they hold addresses
        for tag in TAGS_WITH_TENSORS:
            if tag in tags and tag not in self.released:
                blocks = self._blocks(tag, self._reserved)
                for key, block in blocks.items():
                    block.release(keep=tag == "weights" and key not in self._dropped)
                self.released[tag] = list(blocks.values())
        self._empty_cache()

    def resume(self, tags: Collection[Tag]) -> None:
        """Takes all that is asked for, or none of it."""
        tags = [tag for tag in self.released if tag in tags]
        blocks = [block for tag in tags for block in self.released[tag]]
        self._empty_cache()  # or what a trainer in this process has freed would be cut up, and never given back
        try:
            for block in blocks:
                block.allocate()
        except torch.OutOfMemoryError:
            for block in blocks:
                block.release(keep=False)
            self._empty_cache()
            raise RequestError(
                f"{self._ops.device} has too little memory free for {' and '.join(tags)}. Free the trainer's, or "
                "start the engine with a lower --mem-fraction-static."
            ) from None
        for block in blocks:
            block.restore()
        for tag in tags:
            del self.released[tag]
        self._synchronize()

    def _blocks(self, tag: Tag, known: dict[int, Block]) -> dict[int, Block]:
        """By the id of a tensor. Tied tensors and views have one between them."""
        allocations = self._ops.weight_allocations if tag == "weights" else self._ops.cache_allocations
        on_host = self._ops.device.type == "cpu"
        tensors = {(each if on_host else each.untyped_storage()).data_ptr(): each for each in allocations}.values()
        return {id(each): known.get(id(each)) or (HostBlock if on_host else DeviceBlock)(each) for each in tensors}

    def _synchronize(self) -> None:
        torch.get_device_module(self._ops.device).synchronize(self._ops.device)

    def _empty_cache(self) -> None:
        if self._ops.device.type != "cpu":
            torch.get_device_module(self._ops.device).empty_cache()
