"""Follows one request's output through its grammar, and says which tokens may come next."""

from collections.abc import Sequence

from llguidance import LLMatcher


class GrammarError(Exception):
    """A grammar is invalid, or too complex to follow."""


class Matcher:
    def __init__(self, matcher: LLMatcher, eos_ids: Sequence[int], stop_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._ending_ids = stop_ids.union(eos_ids)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._check()

    def masks(self, drafts: Sequence[int]) -> list[bytearray]:
        """A mask for the next position, and one after each draft. They end at the first draft that cannot be taken."""
        masks = [self._mask()]
        taken = 0
        for draft in drafts:
            allowed = masks[-1][draft >> 3] >> (draft & 7) & 1
            if not allowed or draft in self._ending_ids:
                break
            self._matcher.consume_token(draft)
            taken += 1
            masks.append(self._mask())
        if taken:
            self._matcher.rollback(taken)
        return masks

    def _mask(self) -> bytearray:
        mask = bytearray(self._matcher.compute_bitmask())
        self._check()
        if self._matcher.is_accepting():  # the output may end here, and any of the request's stop ids may end it
            for token in self._stop_ids:
                mask[token >> 3] |= 1 << (token & 7)
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
