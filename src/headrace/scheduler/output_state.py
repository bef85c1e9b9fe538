"""What a request's next `RequestOutput` is made from, besides its tokens."""

import time

from msgspec import Struct

from headrace.contract.extras import Extras
from headrace.contract.messages import RequestTimes


class OutputState(Struct, kw_only=True, gc=False):
    report_every: int  # in tokens; 0 reports only at the end
    num_reported: int  # leading tokens that the front end has, the prompt included
    extras: Extras | None = None  # not yet reported
    cached_tokens: int = 0
    host_tokens: int = 0
    restored: frozenset[int] = frozenset()  # the indices of the pages that were loaded from the host
    preemptions: int = 0
    admitted_at: float = 0.0
    first_token_at: float = 0.0

    def record_admission(self, cached_pages: int, page_size: int) -> None:
        self.cached_tokens = cached_pages * page_size
        self.host_tokens = sum(index < cached_pages for index in self.restored) * page_size
        self.admitted_at = time.monotonic()

    def add_extras(self, extras: Extras) -> None:
        if self.extras:
            self.extras.extend(extras)
        else:
            self.extras = extras

    def ages(self) -> RequestTimes:
        now = time.monotonic()
        return RequestTimes(admission=now - self.admitted_at, first_token=now - self.first_token_at)
