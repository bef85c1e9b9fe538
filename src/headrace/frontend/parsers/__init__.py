"""Reads reasoning and tool calls out of a model's text, and writes the grammars that enforce them."""

from headrace.frontend.parsers.chat_format import ChatFormat
from headrace.frontend.parsers.events import CallArguments, CallStart, Content, Event, Reasoning
from headrace.frontend.parsers.output_parser import OutputParser
from headrace.frontend.parsers.tools.schema import Tool

__all__ = ["CallArguments", "CallStart", "ChatFormat", "Content", "Event", "OutputParser", "Reasoning", "Tool"]
