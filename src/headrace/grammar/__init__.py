"""Constrained output, through llguidance."""

from headrace.grammar.compiler import GrammarCompiler
from headrace.grammar.matcher import GrammarError, Matcher

__all__ = ["GrammarCompiler", "GrammarError", "Matcher"]
