"""The helper process of `trial`. It ends when its input does, so it cannot outlive the engine."""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from llguidance import LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.grammar.source import GrammarError, Vocabulary, compile_grammar, translate

MEMORY_BYTES = 2 << 30
STACK_BYTES = 2 << 20  # no thread that compiles or follows the grammar later has less


def _try(constraint: Constraint, tokenizer: LLTokenizer) -> tuple[bool, str]:
    try:
        compile_grammar(grammar := translate(constraint), tokenizer)
    except GrammarError as error:
        return False, str(error)
    return True, grammar


def _serve(vocabulary: Vocabulary) -> None:
    tokenizer = vocabulary.load()
    for limit, size in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (size, size))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            constraint, seconds = msgspec.json.decode(line, type=tuple[Constraint, float])
            signal.setitimer(signal.ITIMER_REAL, seconds)
            verdict = thread.submit(_try, constraint, tokenizer).result()
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve(msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary))
