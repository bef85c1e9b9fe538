"""Structured output (constrained decoding), through llguidance."""

from headrace.grammar.compiler import GrammarCompiler
from headrace.grammar.matcher import MaskBuilder, Matcher
from headrace.grammar.source import Vocabulary

__all__ = ["GrammarCompiler", "MaskBuilder", "Matcher", "Vocabulary"]
