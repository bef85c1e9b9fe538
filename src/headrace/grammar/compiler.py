"""Compiles grammars on other threads, so that running requests never wait for one."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.grammar.matcher import Matcher
from headrace.grammar.source import Vocabulary, compile_grammar
from headrace.grammar.trial import Helper

THREADS = 4
CACHED_GRAMMARS = 64


class GrammarCompiler:
    """Its methods are for the loop's thread alone."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="headrace-grammar")
        self._compiled: OrderedDict[Constraint, Future[LLMatcher]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._helpers: set[Helper] = set()
        self._idle_helpers: list[Helper] = []
        self._closed = False

    def start(self, constraint: Constraint) -> Future[LLMatcher]:
        """Requests with one grammar share one compile, and its failure too."""
        compiled = self._compiled.pop(constraint, None)
        if compiled is None or compiled.cancelled():
            compiled = self._threads.submit(self._compile, constraint)
        self._compiled[constraint] = compiled
        if len(self._compiled) > CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        return compiled

    def matcher(self, compiled: LLMatcher, stop_ids: frozenset[int]) -> Matcher:
        return Matcher(compiled.deep_copy(), self._vocabulary, stop_ids)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for helper in self._helpers:
                helper.close()

    def _compile(self, constraint: Constraint) -> LLMatcher:
        helper = self._take_helper()
        try:
            with self._lock:
                tokenizer = self._tokenizer  # the first time, the helper loads its own meanwhile
            return compile_grammar(helper.check(constraint), tokenizer)
        finally:
            with self._lock:
                self._idle_helpers.append(helper)

    def _take_helper(self) -> Helper:
        with self._lock:
            assert not self._closed
            while self._idle_helpers:
                if (helper := self._idle_helpers.pop()).alive:
                    return helper
                helper.close()
                self._helpers.remove(helper)
            self._helpers.add(helper := Helper(self._vocabulary))
            return helper

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return self._vocabulary.load()
