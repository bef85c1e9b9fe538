"""Compiles grammars on other threads, so that running requests never wait for one."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.contract.sandbox import SandboxPool
from headrace.grammar.matcher import Matcher
from headrace.grammar.sandbox import try_grammar
from headrace.grammar.source import GrammarError, Vocabulary, compile_grammar

THREADS = 4
CACHED_GRAMMARS = 64


class GrammarCompiler:
    """Its methods are for the loop's thread alone."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="headrace-grammar")
        self._compiled: OrderedDict[Constraint, Future[LLMatcher]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._helpers = SandboxPool("headrace.grammar", vocabulary)

    def start(self, constraint: Constraint) -> Future[LLMatcher]:
        """Requests with one grammar share one compile, and a verdict that it cannot be compiled too."""
        compiled = self._compiled.pop(constraint, None)
        if compiled is None or _has_no_verdict(compiled):
            compiled = self._threads.submit(self._compile, constraint)
        self._compiled[constraint] = compiled
        if len(self._compiled) > CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        return compiled

    def matcher(self, compiled: LLMatcher, stop_ids: frozenset[int]) -> Matcher:
        return Matcher(compiled.deep_copy(), self._vocabulary, stop_ids)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._helpers.close()

    def _compile(self, constraint: Constraint) -> LLMatcher:
        with self._lock:
            tokenizer = self._tokenizer
        return compile_grammar(try_grammar(self._helpers, constraint), tokenizer)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        self._helpers.prepare()  # it loads its own meanwhile
        return self._vocabulary.load()


def _has_no_verdict(compiled: Future[LLMatcher]) -> bool:
    """It has ended, for a reason that says nothing of the grammar."""
    return compiled.cancelled() or (compiled.done() and not isinstance(compiled.exception(), GrammarError | None))
