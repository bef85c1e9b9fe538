"""The built-in logits processors. They use nothing but the public interface."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from torch import Tensor

from headrace.ops.transfer import upload
from headrace.sampling.logits_processor import LogitsProcessor
from headrace.sampling.penalties import SUPPRESSED, Ids

Count = Annotated[int, Meta(ge=0)]
Word = Annotated[str, Meta(min_length=1, max_length=64)]


def suppress(logits: Tensor, token_ids: Collection[int]) -> Tensor:
    """Unless a grammar leaves nothing else, these tokens will not be sampled."""
    if token_ids:
        ids = upload(list(token_ids), np.int64, logits.device)
        logits[ids] = logits[ids].clamp(max=SUPPRESSED)
    return logits


def _check_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    if max(token_ids, default=0) >= vocab_size:
        raise ValueError(f"{name} has {max(token_ids)}, which is outside the vocabulary")


class BannedTokens(LogitsProcessor[list[int]]):
    class Params(Struct):
        token_ids: list[Count]

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> list[int]:
        token_ids = msgspec.convert(params, self.Params).token_ids
        _check_ids("token_ids", token_ids, self._vocab_size)
        return token_ids

    def apply(self, state: list[int], logits: Tensor) -> Tensor:
        return suppress(logits, state)


class AllowedTokens(LogitsProcessor[Ids]):
    """Unless a grammar leaves none of these tokens, no other is sampled: not even EOS."""

    class Params(Struct):
        allowed_token_ids: Annotated[set[Count], Meta(min_length=1)]

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> Ids:
        token_ids = msgspec.convert(params, self.Params).allowed_token_ids
        _check_ids("allowed_token_ids", token_ids, self._vocab_size)
        return np.fromiter(token_ids, np.int64)

    def apply(self, state: Ids, logits: Tensor) -> Tensor:
        ids = upload(state, np.int64, logits.device)
        masked = logits.clamp(max=2 * SUPPRESSED)  # below an allowed token that another rule suppresses
        masked[ids] = logits[ids]
        return masked


class BadWordsState(NamedTuple):
    endings: dict[tuple[int, ...], list[int]]  # the last tokens of the sequences, by what comes before
    lengths: frozenset[int]  # of those keys
    tail: tuple[int, ...]  # the end of the output, as far back as a key could reach


class BadWords(LogitsProcessor[BadWordsState]):
    """As in vLLM, the output completes none of some sequences of tokens. The same text in other tokens may occur."""

    class Params(Struct):
        bad_words_ids: list[Annotated[list[Count], Meta(min_length=1)]]

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> BadWordsState:
        endings: dict[tuple[int, ...], list[int]] = {}
        for *before, last in msgspec.convert(params, self.Params).bad_words_ids:
            if last < self._vocab_size:  # a tokenizer may have tokens that the model cannot write
                endings.setdefault(tuple(before), []).append(last)
        return BadWordsState(endings, frozenset(map(len, endings)), ())

    def advance(self, state: BadWordsState, token_id: int) -> BadWordsState:
        return state._replace(tail=(*state.tail, token_id)[-max({1, *state.lengths}) :])

    def apply(self, state: BadWordsState, logits: Tensor) -> Tensor:
        tail = state.tail
        starts = (len(tail) - length for length in state.lengths if length <= len(tail))
        return suppress(logits, [last for start in starts for last in state.endings.get(tail[start:], ())])


class BannedWordsState(NamedTuple):
    words: list[bytes]
    containing: frozenset[int]  # the tokens that hold a whole word
    tail: bytes  # the end of the output, as far back as a word could reach


class BannedWords(LogitsProcessor[BannedWordsState]):
    """Works on the output's bytes, so a word is kept out however it is split into tokens, and inside longer words."""

    class Params(Struct):
        words: Annotated[list[Word], Meta(min_length=1, max_length=64)]

    def __init__(self, read_vocabulary: Callable[[], Sequence[bytes]]) -> None:
        self._read_vocabulary = read_vocabulary
        self._containing = lru_cache(4096)(self._find_containing)
        self._starting = lru_cache(4096)(self._find_starting)

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> BannedWordsState:
        words = [word.encode() for word in msgspec.convert(params, self.Params).words]
        return BannedWordsState(words, frozenset[int]().union(*map(self._containing, words)), b"")

    def advance(self, state: BannedWordsState, token_id: int) -> BannedWordsState:
        token_bytes = self._vocabulary[token_id] if token_id < len(self._vocabulary) else b""
        return state._replace(tail=(state.tail + token_bytes)[-max(map(len, state.words)) :])

    def apply(self, state: BannedWordsState, logits: Tensor) -> Tensor:
        rests = (word[cut:] for word in state.words for cut in range(1, len(word)) if state.tail.endswith(word[:cut]))
        return suppress(logits, state.containing.union(*map(self._starting, rests)))

    @cached_property
    def _vocabulary(self) -> Sequence[bytes]:
        return self._read_vocabulary()

    @cached_property
    def _ordered(self) -> list[int]:
        return sorted(range(len(self._vocabulary)), key=self._vocabulary.__getitem__)

    def _find_containing(self, word: bytes) -> list[int]:
        return [token_id for token_id, token_bytes in enumerate(self._vocabulary) if word in token_bytes]

    def _find_starting(self, prefix: bytes) -> list[int]:
        bytes_of = self._vocabulary.__getitem__
        # UTF-8 has no byte 0xFF, so this bound is past every token that could continue the prefix as text.
        first, end = (bisect_left(self._ordered, bound, key=bytes_of) for bound in (prefix, prefix + b"\xff\xff"))
        return self._ordered[first:end]


class NgramState(NamedTuple):
    size: int
    tokens: bytes  # int32, so that a search runs at the speed of memory


class NoRepeatNgram(LogitsProcessor[NgramState]):
    """No run of `ngram_size` tokens occurs twice. As in transformers, the prompt counts."""

    class Params(Struct):
        ngram_size: Annotated[int, Meta(ge=1, le=256)]

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> NgramState:
        return NgramState(msgspec.convert(params, self.Params).ngram_size, array("i", prompt_ids).tobytes())

    def advance(self, state: NgramState, token_id: int) -> NgramState:
        return state._replace(tokens=state.tokens + array("i", [token_id]).tobytes())

    def apply(self, state: NgramState, logits: Tensor) -> Tensor:
        tokens = np.frombuffer(state.tokens, np.int32)
        ends = np.arange(state.size - 1, len(tokens))  # where an earlier n-gram ends
        for back in range(1, state.size if len(ends) else 0):
            ends = ends[tokens[ends - back] == tokens[-back]]
        return suppress(logits, np.unique(tokens[ends]).tolist())


class ThinkingState(NamedTuple):
    budget: int
    spent: int | None  # None outside reasoning
    recent: tuple[int, ...]


class ThinkingBudget(LogitsProcessor[ThinkingState]):
    """Closes the model's reasoning once it has `thinking_budget` tokens."""

    class Params(Struct):
        thinking_budget: Count

    def __init__(self, markers: tuple[Sequence[int], Sequence[int]] | None, turn_ends: Collection[int]) -> None:
        """`markers` open and close reasoning. A model without them has none to limit."""
        opening, closing = markers or ((), ())
        self._opening, self._closing = tuple(opening), tuple(closing)
        self._turn_ends = turn_ends

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> ThinkingState:
        state = ThinkingState(msgspec.convert(params, self.Params).thinking_budget, None, ())
        ends = (index for index in reversed(range(len(prompt_ids))) if prompt_ids[index] in self._turn_ends)
        for token_id in prompt_ids[next(ends, 0) :]:  # the template may have opened the reasoning itself
            state = self.advance(state, token_id)
        return state if state.spent is None else state._replace(spent=0)

    def advance(self, state: ThinkingState, token_id: int) -> ThinkingState:
        if not self._opening:
            return state
        recent = (*state.recent, token_id)[-max(len(self._opening), len(self._closing)) :]
        if state.spent is None:
            spent = 0 if recent[-len(self._opening) :] == self._opening else None
        else:
            spent = None if recent[-len(self._closing) :] == self._closing else state.spent + 1
        return ThinkingState(state.budget, spent, recent)

    def apply(self, state: ThinkingState, logits: Tensor) -> Tensor:
        if state.spent is None or state.spent < state.budget:
            return logits
        begun = (count for count in range(1, len(self._closing)) if state.recent[-count:] == self._closing[:count])
        wanted = self._closing[max(begun, default=0)]
        forced = logits.clamp(max=SUPPRESSED)
        own = logits[wanted : wanted + 1]
        forced[wanted : wanted + 1] = own.masked_fill(own.isfinite(), 0)  # only a grammar's mask outranks the budget
        return forced
