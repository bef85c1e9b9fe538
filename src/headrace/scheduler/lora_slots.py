"""Which adapters are on the device. One that no running request uses gives way, the least recently used first."""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from headrace.config.lora import LoRAAdapter
from headrace.contract.messages import Finish
from headrace.scheduler.request import Request

NO_ADAPTER = 0


class LoRASlots:
    def __init__(self, count: int = 0) -> None:
        self.named: Mapping[str, LoRAAdapter] = {}  # the thread that loads adapters replaces it whole
        self.awaited: LoRAAdapter | None = None  # if set, no newcomer may keep another unpinned one on the device
        self._empty = list(range(count, NO_ADAPTER, -1))
        self._places: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._users: Counter[str] = Counter()
        self._arrivals: dict[int, LoRAAdapter] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    def provide(self, request: Request) -> Finish | None:
        """Gives it the adapter that it names, for good. Returns a refusal if there is none."""
        if request.adapter_name is None:
            return None
        if (adapter := self.named.get(request.adapter_name)) is None:
            return Finish("abort", f"The adapter {request.adapter_name} has been unloaded.", 400)
        request.adopt(adapter)
        return None

    def has_room(self, adapter: LoRAAdapter | None) -> bool:
        if adapter is None:
            return True
        if self.awaited and adapter.digest != self.awaited.digest and not adapter.pinned:
            return False
        return adapter.digest in self._places or bool(self._empty or self._evictable())

    def pinned(self) -> set[str]:
        return {each.digest for each in self.named.values() if each.pinned}

    def claim(self, adapter: LoRAAdapter | None) -> int:
        """The device does steps in order, so a place can be overwritten as soon as its last user has left."""
        if adapter is None:
            return NO_ADAPTER
        if adapter.digest not in self._places:
            place = self._empty.pop() if self._empty else self._places.pop(self._evictable()[0])
            self._places[adapter.digest], self._arrivals[place] = place, adapter
        self._users[adapter.digest] += 1
        return self._places[adapter.digest]

    def release(self, adapter: LoRAAdapter | None) -> None:
        if adapter is not None:
            self._users[adapter.digest] -= 1
            self._places.move_to_end(adapter.digest)
            if not self._users[adapter.digest]:
                del self._users[adapter.digest]

    def take_arrivals(self) -> dict[int, LoRAAdapter]:
        """By place, those that the next step must bring to the device."""
        arrivals, self._arrivals = self._arrivals, {}
        return arrivals

    def _evictable(self) -> list[str]:
        """Those that have lost their names come first."""
        unused = [digest for digest in self._places if digest not in self._users]
        if not unused:
            return []
        known, pinned = {each.digest for each in self.named.values()}, self.pinned()
        return sorted((digest for digest in unused if digest not in pinned), key=known.__contains__)
