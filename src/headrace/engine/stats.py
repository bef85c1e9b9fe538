"""Engine stats: recent throughput, and the periodic log line."""

import logging
import time
from collections import deque

from headrace.contract.stats import SchedulerStats

WINDOW_SECONDS = 3.0
MARK_SECONDS = 0.1
LINE_SECONDS = 5.0  # a time and not a number of steps, since a GPU can run a thousand a second

logger = logging.getLogger(__name__)


class StatsLogger:
    def __init__(self, line_steps: int | None = 0) -> None:
        """Logs every `line_steps` steps: never for 0, and every few seconds for None."""
        self._line_steps = line_steps
        self._tokens = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=round(WINDOW_SECONDS / MARK_SECONDS) + 1)  # time, tokens
        self._steps = 0  # since the last log line or idle period
        self._first_step_at = 0.0  # when the first of those ran

    @property
    def throughput(self) -> float:
        now = time.monotonic()
        since, tokens = next((mark for mark in self._marks if now - mark[0] <= WINDOW_SECONDS), (now, self._tokens))
        return (self._tokens - tokens) / (now - since) if now > since else 0.0

    @property
    def line_due(self) -> bool:
        if self._line_steps is None:
            return time.monotonic() - self._first_step_at >= LINE_SECONDS
        return 0 < self._line_steps <= self._steps

    def mark_idle(self) -> None:
        self._steps = 0

    def count_step(self, tokens: int) -> None:
        self._tokens += tokens
        now = time.monotonic()
        if not self._steps:
            self._first_step_at = now
        self._steps += 1
        if not self._marks or now - self._marks[-1][0] >= MARK_SECONDS:
            self._marks.append((now, self._tokens))

    def log(self, load: SchedulerStats) -> None:
        self._steps = 0
        figures = {
            "running": load.running,
            "waiting": load.waiting,
            "tokens_per_second": round(load.throughput, 1),
            "token_usage": round(load.usage, 3),
            "cache_hit_rate": round(load.cache_hit_rate, 3),
        }
        line = (
            f"{load.running} running, {load.waiting} waiting, {load.throughput:,.0f} tokens/s, "
            f"KV cache {load.usage:.0%} used, {load.cache_hit_rate:.0%} of prompts cached"
        )
        if length := load.avg_spec_accept_length:
            figures["accept_length"] = round(length, 2)
            line += f", {length:.2f} tokens a step"
        logger.info("%s.", line, extra={"fields": figures})
