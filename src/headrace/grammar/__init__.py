"""Constrained output, through llguidance."""

from headrace.grammar.compiler import GrammarCompiler
from headrace.grammar.matcher import Matcher, MatcherPool
from headrace.grammar.source import Vocabulary

__all__ = ["GrammarCompiler", "Matcher", "MatcherPool", "Vocabulary"]
