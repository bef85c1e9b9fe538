"""Retention policies: which of a request's pages each kind of KV cache group needs, and for how long.

These are for the groups that follow a request's tokens. That of cross-attention is in `cross_attention.py`.
"""

from typing import ClassVar, assert_never

from headrace.contract.kv_cache import RESUMING_PAGES, FullGroup, SlidingWindowGroup, StateGroup, TokenGroup


class RetentionPolicy:
    """That of full attention, which others amend: a request holds every page until it ends. Pages go by index."""

    readable_at_once: ClassVar[bool] = True  # another row may read a page in the step that writes it
    needs_checkpoints: ClassVar[bool] = False  # pages are skipped, so a prefix can be hit only where that was foreseen

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def first_read(self, position: int) -> int:
        """The first page that the token at `position` reads. No later token reads an earlier one."""
        return 0

    def first_allocated(self, length: int, resumes_at: int) -> int:
        """The first new page of a request that has `length` pages, and whose next row may start at `resumes_at`."""
        return length

    def peak_pages(self, new_pages: int, step_tokens: int) -> int:
        """How many of its `new_pages` a request holds at once."""
        return new_pages


class SlidingWindowRetention(RetentionPolicy):
    """A page is freed once it has left the window."""

    def __init__(self, page_size: int, window: int) -> None:
        super().__init__(page_size)
        self._window = window

    def first_read(self, position: int) -> int:
        return max(0, position - self._window + 1) // self._page_size

    def peak_pages(self, new_pages: int, step_tokens: int) -> int:
        return min(new_pages, -(-(self._window + step_tokens) // self._page_size) + 1)


class StateRetention(RetentionPolicy):
    """A row reads the page that it starts in and the one before. States are large, so it gets no pages in between."""

    readable_at_once = False
    needs_checkpoints = True

    def first_read(self, position: int) -> int:
        return max(0, position // self._page_size - 1)

    def first_allocated(self, length: int, resumes_at: int) -> int:
        return max(length, self.first_read(resumes_at))

    def peak_pages(self, new_pages: int, step_tokens: int) -> int:
        return min(new_pages, RESUMING_PAGES)


def retention_policy(group: TokenGroup, page_size: int) -> RetentionPolicy:
    match group:
        case FullGroup():
            return RetentionPolicy(page_size)
        case SlidingWindowGroup(window):
            return SlidingWindowRetention(page_size, window)
        case StateGroup():
            return StateRetention(page_size)
        case _:
            assert_never(group)
