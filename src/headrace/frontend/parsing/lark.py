"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping

from headrace.contract.sampling import JSON_WHITESPACE
from headrace.frontend.parsing.reader import TAG
from headrace.frontend.parsing.schema import Schema
from headrace.frontend.tokenizer import Tokenizer

ANYTHING = "/(?s:.*)/"


def grammar_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """What llguidance takes for special tokens, which includes ordinary added ones in angle brackets."""
    return {tag: token_id for tag, token_id in tokenizer.added_tokens.items() if token_id in tokenizer.tag_ids}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


class Lark:
    """Methods return expressions, and define the rules that those refer to."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the tags that llguidance takes for special tokens, which no text in a grammar matches."""
        self._token_ids = token_ids
        self._names: dict[tuple[str, str, str], str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (_, options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules, ""])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", options, body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", "", body)

    def literal(self, markup: str) -> str:
        return " ".join(self._piece(piece) for piece in self._pieces(markup))

    def json(self, schema: Schema, strict: bool) -> str:
        """Each schema is a grammar of its own, so that tools cannot see each other's definitions."""
        options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": not strict, "coerce_one_of": True}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def text_without(self, markers: Iterable[str]) -> str:
        """The parser sees only text, so a marker must not be spelled out with ordinary tokens either."""
        return self.terminal(" & ".join([ANYTHING, *(f"~({ANYTHING} {quoted(m)} {ANYTHING})" for m in markers)]))

    def up_to(self, text: str, markup: str) -> str:
        """The terminal `text`, and then `markup`."""
        first, *rest = self._pieces(markup)
        if first in self._token_ids:
            return f"{text} {self.literal(markup)}"
        # The lexer is greedy and never backs up. Unless it is told to stop, it takes the markup for more text.
        ending = self.rule(f"{text} {quoted(first)}", "" if rest else "[lazy]")
        return " ".join([ending, *map(self._piece, rest)])

    def _pieces(self, markup: str) -> list[str]:
        """Special tokens, and the runs of text between them."""
        pieces = [""]
        for part in TAG.split(markup):
            if part in self._token_ids:
                pieces += [part, ""]
            else:
                pieces[-1] += part
        return [piece for piece in pieces if piece]

    def _piece(self, piece: str) -> str:
        return f"<[{self._token_ids[piece]}]>" if piece in self._token_ids else quoted(piece)

    def _define(self, kind: str, options: str, body: str) -> str:
        return self._names.setdefault((kind, options, body), f"{kind}_{len(self._names)}")
