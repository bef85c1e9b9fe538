"""Helpers that compile grammars over a byte tokenizer."""

import json

from llguidance import LLTokenizer

from headrace.contract.sampling import Constraint
from headrace.grammar.source import compile_grammar, translate

BYTES = LLTokenizer("byte")


def compiled(kind, source):
    source = source if isinstance(source, str) else json.dumps(source)
    return compile_grammar(translate(Constraint(kind, source, kind)), BYTES)


def accepts(matcher, text):
    """As in generating, each byte must be in the mask."""
    matcher = matcher.deep_copy()
    for token in [*text.encode(), BYTES.eos_token]:
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1 or matcher.is_error():
            return False
        matcher.consume_token(token)
    return True
