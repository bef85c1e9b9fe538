"""The entry point of the grammar sandbox: test-compiles each grammar that `sandbox.try_grammar` sends."""

import sys
from functools import partial

import msgspec
from llguidance import LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.contract.sandbox import serve
from headrace.grammar.source import GrammarError, Vocabulary, compile_grammar, translate

MEMORY_BYTES = 2 << 30


def _try(tokenizer: LLTokenizer, constraint: Constraint) -> tuple[bool, str]:
    try:
        compile_grammar(grammar := translate(constraint), tokenizer)
    except GrammarError as error:
        return False, str(error)
    return True, grammar


if __name__ == "__main__":
    vocabulary = msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary)
    serve(partial(_try, vocabulary.load()), Constraint, MEMORY_BYTES)
