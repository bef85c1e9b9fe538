"""The grammar sandbox: compiles each new grammar in a subprocess first, since native code cannot be interrupted."""

from headrace.contract.sampling import Constraint
from headrace.grammar.source import GrammarError
from headrace.processes.sandbox import OutOfTimeError, SandboxPool, TooLargeError

DEADLINE_SECONDS = 10.0


def try_grammar(sandboxes: SandboxPool, constraint: Constraint) -> str:
    """Returns the grammar in llguidance's format. Only a `GrammarError` means that the grammar is at fault."""
    try:
        compiles, text = sandboxes.ask(constraint, DEADLINE_SECONDS)
    except OutOfTimeError:
        raise GrammarError(f"it did not compile within {DEADLINE_SECONDS:g} seconds") from None
    except TooLargeError:
        raise GrammarError("it is too large or too deeply nested to compile") from None
    if not compiles:
        raise GrammarError(text)
    return str(text)
