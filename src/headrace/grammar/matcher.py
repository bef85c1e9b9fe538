"""Grammar matchers: follow each request's output through its grammar, and fill the next-token bitmasks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens
from numpy.typing import NDArray

from headrace.grammar.source import Vocabulary, explain

THREADS = 4  # most masks take microseconds, and waking more threads costs more than they save


class Matcher:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, stop_ids: frozenset[int]) -> None:
        self.inner = matcher
        self.eos_id = vocabulary.eos_ids[0]
        self.other_stop_ids = stop_ids.difference(vocabulary.eos_ids)

    @property
    def error(self) -> str:
        """Empty unless the matcher has failed. A failure is permanent."""
        return explain(self.inner.get_error()) if self.inner.is_error() else ""

    def advance(self, tokens: list[int]) -> list[int]:
        """Consumes `tokens`, and returns the jump-forward tokens: those that the grammar forces next."""
        self.inner.consume_tokens(tokens)
        return self.inner.compute_ff_tokens()


class MaskBuilder:
    def __init__(self, space: NDArray[np.int32]) -> None:
        self._space = space  # each build overwrites the last

    def build(self, rows: Sequence[tuple[Matcher, list[int]]]) -> NDArray[np.int32]:
        """For each matcher and its drafts, a mask for the next position and one after each draft, on several threads.

        Masks after a draft that the grammar forbids are arbitrary: that draft cannot be accepted.
        """
        plain, drafted, with_stop_ids = [], [], []
        first = 0
        for matcher, drafts in rows:
            if drafts:
                drafted.append((matcher.inner, first, drafts))
            else:
                plain.append((matcher.inner, first))
            if matcher.other_stop_ids:
                with_stop_ids.append((matcher, slice(first, first + 1 + len(drafts))))
            first += 1 + len(drafts)

        bits = self._space[:first]
        if plain:
            fill_next_token_bitmask_par(self._threads, plain, bits)
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._threads, drafted, bits)
        for matcher, span in with_stop_ids:  # where the output may end, any of the request's stop ids may end it
            may_end = bits[span, matcher.eos_id // 32] >> matcher.eos_id % 32 & 1
            for token in matcher.other_stop_ids:
                bits[span, token // 32] |= may_end << token % 32
        return bits

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(THREADS)
