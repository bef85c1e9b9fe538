"""The scheduler's stats, for the log, /metrics and load balancers."""

from collections.abc import Collection
from statistics import fmean

from msgspec import Struct


class SchedulerStats(Struct, frozen=True, kw_only=True):
    """Token counts are in whole pages, and are those of the fullest of the largest pools."""

    running: int
    waiting: int
    used_tokens: int
    cached_tokens: int  # held only by the radix tree, and so evictable
    usage: float  # the highest share of any pool that requests hold
    preemptions: int
    drafted_tokens: int
    accepted_drafts: int
    avg_spec_accept_length: float = 0.0  # tokens per request per step, if there is a drafter
    host_used_tokens: int = 0  # held for transfers
    host_cached_tokens: int = 0
    waiting_tokens: int = 0
    compiling: int = 0  # waiting requests whose grammar is compiling
    adapters: int = 0  # LoRAs that running requests use
    throughput: float = 0.0  # recent tokens per second
    recent_prompt_tokens: int = 0
    recent_cached_tokens: int = 0

    @property
    def cache_hit_rate(self) -> float:
        return self.recent_cached_tokens / max(1, self.recent_prompt_tokens)

    @classmethod
    def total(cls, loads: Collection["SchedulerStats"]) -> "SchedulerStats":
        """Of an engine's DP-attention ranks."""
        lengths = [each.avg_spec_accept_length for each in loads if each.avg_spec_accept_length]
        totals = {name: sum(getattr(each, name) for each in loads) for name in cls.__struct_fields__}
        totals["usage"] = max(each.usage for each in loads)
        totals["avg_spec_accept_length"] = fmean(lengths or [0.0])
        return cls(**totals)
