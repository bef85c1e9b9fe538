"""Reasoning parsers and tool-call parsers, and the grammars that enforce their formats."""

from headrace.frontend.parsers.chat_format import ChatFormat
from headrace.frontend.parsers.events import CallArguments, CallStart, Content, Event, Reasoning
from headrace.frontend.parsers.output_parser import OutputParser
from headrace.frontend.parsers.tools.schema import Tool

__all__ = ["CallArguments", "CallStart", "ChatFormat", "Content", "Event", "OutputParser", "Reasoning", "Tool"]
