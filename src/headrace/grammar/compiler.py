"""The grammar compiler: compiles and caches on background threads, so that running requests never wait for it."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.grammar.matcher import Matcher
from headrace.grammar.sandbox import try_grammar
from headrace.grammar.source import GrammarError, Vocabulary, compile_grammar
from headrace.processes.sandbox import SandboxPool

THREADS = 4
CACHED_GRAMMARS = 64


class GrammarCompiler:
    """Only the loop's thread may call its methods."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="headrace-grammar")
        self._compiled: OrderedDict[Constraint, Future[LLMatcher]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._sandboxes = SandboxPool("headrace.grammar", vocabulary)

    def start(self, constraint: Constraint) -> Future[LLMatcher]:
        """Requests with the same grammar share one compilation, even one that ends in a `GrammarError`."""
        compiled = self._compiled.pop(constraint, None)
        if compiled is None or _should_retry(compiled):
            compiled = self._threads.submit(self._compile, constraint)
        self._compiled[constraint] = compiled
        if len(self._compiled) > CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        return compiled

    def matcher(self, compiled: LLMatcher, stop_ids: frozenset[int]) -> Matcher:
        return Matcher(compiled.deep_copy(), self._vocabulary, stop_ids)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sandboxes.close()

    def _compile(self, constraint: Constraint) -> LLMatcher:
        with self._lock:
            tokenizer = self._tokenizer
        return compile_grammar(try_grammar(self._sandboxes, constraint), tokenizer)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        self._sandboxes.prepare()  # the sandbox loads its own tokenizer meanwhile
        return self._vocabulary.load()


def _should_retry(compiled: Future[LLMatcher]) -> bool:
    """Whether compilation was cancelled, or failed for a reason that says nothing about the grammar."""
    return compiled.cancelled() or (compiled.done() and not isinstance(compiled.exception(), GrammarError | None))
