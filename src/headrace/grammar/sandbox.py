"""Tries each new grammar in a helper process first, since compiling is native code that cannot be interrupted."""

from headrace.contract.sampling import Constraint
from headrace.contract.sandbox import OutOfTimeError, SandboxPool, TooLargeError
from headrace.grammar.source import GrammarError

DEADLINE_SECONDS = 10.0


def try_grammar(helpers: SandboxPool, constraint: Constraint) -> str:
    """Returns it in llguidance's own format. Only a `GrammarError` is a verdict on the grammar."""
    try:
        compiles, text = helpers.ask(constraint, DEADLINE_SECONDS)
    except OutOfTimeError:
        raise GrammarError(f"it did not compile within {DEADLINE_SECONDS:g} seconds") from None
    except TooLargeError:
        raise GrammarError("it is too large or too deeply nested to compile") from None
    if not compiles:
        raise GrammarError(text)
    return str(text)
