"""The entry point of the grammar sandbox: test-compiles each grammar that `sandbox.try_grammar` sends."""

from functools import partial

from llguidance import LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.grammar.source import GrammarError, Vocabulary, compile_grammar, translate
from headrace.processes.child import ParentProcess
from headrace.processes.sandbox import serve

MEMORY_BYTES = 2 << 30


def _try(tokenizer: LLTokenizer, constraint: Constraint) -> tuple[bool, str]:
    try:
        compile_grammar(grammar := translate(constraint), tokenizer)
    except GrammarError as error:
        return False, str(error)
    return True, grammar


if __name__ == "__main__":
    parent = ParentProcess()
    serve(parent, partial(_try, parent.receive(Vocabulary).load()), Constraint, MEMORY_BYTES)
