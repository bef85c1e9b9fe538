"""LoRA slots: which adapters are on the device. Those that no running request uses are evicted in LRU order."""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from headrace.config.lora import LoRAAdapter
from headrace.contract.messages import Finish
from headrace.scheduler.request import Request

NO_ADAPTER = 0


class LoRASlots:
    def __init__(self, count: int = 0) -> None:
        self.named: Mapping[str, LoRAAdapter] = {}  # the thread that loads adapters replaces it whole
        self.reserved: LoRAAdapter | None = None  # if set, no request with another unpinned adapter is admitted
        self._empty = list(range(count, NO_ADAPTER, -1))
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._users: Counter[str] = Counter()
        self._loads: dict[int, LoRAAdapter] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    def provide(self, request: Request) -> Finish | None:
        """Binds the request to the adapter that it names, for good. Returns an error if that is not loaded."""
        if request.adapter_name is None:
            return None
        if (adapter := self.named.get(request.adapter_name)) is None:
            return Finish("abort", f"The adapter {request.adapter_name} has been unloaded.", 400)
        request.set_adapter(adapter)
        return None

    def has_slot(self, adapter: LoRAAdapter | None) -> bool:
        if adapter is None:
            return True
        if self.reserved and adapter.digest != self.reserved.digest and not adapter.pinned:
            return False
        return adapter.digest in self._slots or bool(self._empty or self._evictable())

    def pinned(self) -> set[str]:
        return {each.digest for each in self.named.values() if each.pinned}

    def claim(self, adapter: LoRAAdapter | None) -> int:
        """Returns the adapter's slot. Steps run in order, so a slot can be reused once its last user has left."""
        if adapter is None:
            return NO_ADAPTER
        if adapter.digest not in self._slots:
            slot = self._empty.pop() if self._empty else self._slots.pop(self._evictable()[0])
            self._slots[adapter.digest], self._loads[slot] = slot, adapter
        self._users[adapter.digest] += 1
        return self._slots[adapter.digest]

    def release(self, adapter: LoRAAdapter | None) -> None:
        if adapter is not None:
            self._users[adapter.digest] -= 1
            self._slots.move_to_end(adapter.digest)
            if not self._users[adapter.digest]:
                del self._users[adapter.digest]

    def take_loads(self) -> dict[int, LoRAAdapter]:
        """By slot, the adapters that the next step must load."""
        loads, self._loads = self._loads, {}
        return loads

    def _evictable(self) -> list[str]:
        """The digests of unused, unpinned adapters. Those that have been unloaded come first."""
        unused = [digest for digest in self._slots if digest not in self._users]
        if not unused:
            return []
        known, pinned = {each.digest for each in self.named.values()}, self.pinned()
        return sorted((digest for digest in unused if digest not in pinned), key=known.__contains__)
