"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from headrace.contract.sampling import JSON_WHITESPACE
from headrace.errors import RequestError
from headrace.frontend.limits import MAX_TOOL_COPIES
from headrace.frontend.parsers.reader import TAG
from headrace.frontend.parsers.tools.schema import Schema, standalone
from headrace.frontend.schemas import enforceable
from headrace.frontend.tokenizer.tokenizer import Tokenizer

ANYTHING = "/(?s:.*)/"
MOST_COUNTED = 64  # the bits in a rule's parameter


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
        self._orders: dict[tuple[object, ...], int] = {}
        self._lines: list[str] = []
        self._bytes = 0
        self._parts: dict[tuple[str, int], tuple[str, Schema]] = {}  # a root is kept, so that its id stays its own

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", options, body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", "", body)

    def in_any_order(self, counted: Sequence[str], required: int, repeatable: Sequence[str], separator: str) -> str:
        """Each of `counted` at most once, the first `required` of them without fail, and any of `repeatable`."""
        if not counted:
            return f"({either(repeatable)} ({separator} {either(repeatable)})*)?" if repeatable else quoted("")
        key = (*counted, required, *repeatable, separator)
        is_new = key not in self._orders
        number = self._orders.setdefault(key, len(self._orders))
        item, more = f"item_{number}", f"more_{number}"
        if is_new:
            # Both rules have a parameter, whose bits say which of `counted` have been written.
            options = [f"{each} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(counted)]
            if repeatable:
                options.append(f"{self.rule(either(repeatable))} {more}::_")
            may_end = f" %if is_ones([0:{required}])" if required else ""
            may_go_on = "" if repeatable else f" %if not(is_ones([0:{len(counted)}]))"
            self._add(f"{item}::_ : {' | '.join(options)}")
            self._add(f'{more}::_ : ""{may_end} | {separator} {item}::_{may_go_on}')
        return f"{item}::0x0" if required else f"({item}::0x0)?"

    def literal(self, markup: str) -> str:
        return " ".join(self._piece(piece) for piece in self._pieces(markup))

    def json(self, schema: Schema, strict: bool) -> str:
        plain = enforceable(schema, strict).schema
        return self.json_part(plain, plain)

    def json_part(self, schema: Any, root: Schema) -> str:
        """For a part of a schema that is enforceable. Each is a grammar of its own, with its own definitions."""
        key = (json.dumps(schema), id(root))
        if key not in self._parts:
            options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
            self._parts[key] = self.rule(f"%json {json.dumps(standalone(schema, root) | options)}"), root
        return self._parts[key][0]

    def text_without(self, markers: Iterable[str]) -> str:
        """The parser sees only text, so a marker must not be written with ordinary tokens either."""
        if not (listed := [*map(quoted, markers)]):
            return self.terminal(ANYTHING)
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} {either(listed)} {ANYTHING})")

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
        if (kind, options, body) not in self._names:
            name = self._names[kind, options, body] = f"{kind}_{len(self._names)}"
            self._add(f"{name}{options}: {body}")
        return self._names[kind, options, body]

    def _add(self, line: str) -> None:
        self._bytes += len(line)
        if self._bytes > MAX_TOOL_COPIES:
            raise RequestError(
                f"The grammar would have over {MAX_TOOL_COPIES} bytes: each argument needs a copy of the definitions "
                "that it refers to."
            )
        self._lines.append(line)
