"""Reads reasoning and tool calls out of a model's text, and writes the grammars that enforce them."""

from headrace.frontend.parsing.chat_format import ChatFormat
from headrace.frontend.parsing.events import CallArguments, CallStart, Content, Event, Reasoning
from headrace.frontend.parsing.parser import OutputParser
from headrace.frontend.parsing.schema import Tool

__all__ = ["CallArguments", "CallStart", "ChatFormat", "Content", "Event", "OutputParser", "Reasoning", "Tool"]
