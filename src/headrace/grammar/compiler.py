"""Compiles grammars on other threads, so that running requests never wait for one."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from headrace.contract.sampling import Constraint
from headrace.grammar.matcher import GrammarError, Matcher

THREADS = 2
CACHED_GRAMMARS = 64
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"  # bounded, or a model can fill its whole budget with blanks


class GrammarCompiler:
    def __init__(self, read_tokenizer: Callable[[], str], vocab_size: int, eos_ids: Sequence[int]) -> None:
        """`read_tokenizer` gives the text of tokenizer.json. It is first called when a grammar needs it."""
        self._read_tokenizer = read_tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = list(eos_ids)
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="headrace-grammar")
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(self, constraint: Constraint, stop_ids: frozenset[int]) -> Future[Matcher]:
        return self._threads.submit(lambda: Matcher(self._compiled(constraint).deep_copy(), self._eos_ids, stop_ids))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, constraint: Constraint) -> LLMatcher:
        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary(), _translate(constraint), log_level=0, limits=limits)
        except Exception as error:  # the GBNF converter raises plain Exceptions
            raise GrammarError(str(error)) from error
        matcher.compute_bitmask()  # some faults show only once a mask is built
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(self._read_tokenizer(), self._vocab_size, self._eos_ids)
            return self._tokenizer


def _translate(constraint: Constraint) -> str:
    match constraint.kind:
        case "regex":
            return LLMatcher.grammar_from_regex(constraint.source)
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(constraint.source, {"whitespace_pattern": JSON_WHITESPACE})
        case "ebnf":
            return grammar_from("gbnf", constraint.source)
