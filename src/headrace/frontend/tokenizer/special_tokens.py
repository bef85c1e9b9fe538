"""Puts special tokens around a text or a pair, and cuts them to fit, as the tokenizers library would.

That library keeps every combination of what it cuts off, which for a pair takes memory in the square of its length.
"""

from typing import NamedTuple


class WithSpecialTokens(NamedTuple):
    token_ids: list[int]
    num_type1_tokens: int = 0  # this many trailing tokens have token type 1


class SpecialTokens(NamedTuple):
    specials: list[list[int]]  # before, between and after the texts
    typed: bool  # the second text, and what closes it, have token type 1

    def closed_by(self, token_id: int) -> "SpecialTokens":
        before, *closings = self.specials
        closed = [each if each[-1:] == [token_id] else [*each, token_id] for each in closings]
        return self._replace(specials=[before, *closed])

    def around(self, texts: tuple[list[int], ...], limit: int | None) -> WithSpecialTokens:
        if limit is not None:
            budget = max(0, limit - sum(map(len, self.specials)))
            kept = [budget] if len(texts) == 1 else _share(budget, *map(len, texts))
            texts = tuple(text[:length] for text, length in zip(texts, kept, strict=True))
        token_ids = self.specials[0].copy()
        for text, closing in zip(texts, self.specials[1:], strict=True):
            token_ids += text + closing
        return WithSpecialTokens(token_ids, len(texts[-1]) + len(self.specials[-1]) if self.typed else 0)


def _share(budget: int, first: int, second: int) -> list[int]:
    """The longer text loses first. Once they are level, it keeps the odd token."""
    shorter = min(first, second, budget // 2)
    return [budget - shorter, shorter] if first > second else [shorter, budget - shorter]
