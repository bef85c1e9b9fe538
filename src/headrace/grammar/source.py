"""Translates a request's constraint (JSON schema, regex, EBNF or Lark) and compiles it to an llguidance matcher."""

import json
import re
import uuid
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from headrace.contract.sampling import JSON_WHITESPACE, Constraint
from headrace.grammar.gbnf import parse_gbnf
from headrace.grammar.lexemes import to_lark

MOST_ITEMS_IN_ROW = 12_000  # of the Earley parser; an object's optional keys take four each


class GrammarError(Exception):
    """A grammar is invalid, or too costly to compile."""


class Vocabulary(NamedTuple):
    tokenizer_json: bytes  # not its path, since a trainer may delete the folder before the first grammar comes
    size: int  # the model's, which may be larger than the tokenizer's, or lack tokens that only prompts have
    eos_ids: list[int]

    def load(self) -> LLTokenizer:
        """Tags that are tokens of their own get other names, and grammars refer to them by id.

        Otherwise text that a grammar forces, and that reads like a tag, would be tokenised as the tag and then refused.
        """
        tokenizer = json.loads(self.tokenizer_json)
        tokenizer["added_tokens"] = [each for each in tokenizer["added_tokens"] if each["id"] < self.size]
        names: dict[str, str] = {}
        for token in tokenizer["added_tokens"]:
            if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
                token["content"] = names.setdefault(token["content"], f"<|{uuid.uuid4().hex}|>")
        vocab = tokenizer["model"]["vocab"]
        if isinstance(vocab, dict):
            tokenizer["model"]["vocab"] = {names.get(token, token): token_id for token, token_id in vocab.items()}
        else:
            tokenizer["model"]["vocab"] = [[names.get(token, token), score] for token, score in vocab]
        return LLTokenizer(json.dumps(tokenizer), self.size, self.eos_ids)


def translate(constraint: Constraint) -> str:
    """Returns llguidance's list of grammars, as JSON. The first is that of the whole output."""
    try:
        grammars = [{**_body(constraint), "name": "body"}]
    except (RecursionError, MemoryError):
        raise GrammarError("it is too large or too deeply nested to compile") from None
    except ValueError as error:
        raise GrammarError(str(error)) from error
    if constraint.preamble is not None:
        grammars.insert(0, {"name": "framed", "lark_grammar": constraint.preamble})
    if constraint.alternative is not None:
        either = {"lark_grammar": f"start: @{grammars[0]['name']} | @alternative"}
        grammars = [either, {"name": "alternative", "lark_grammar": constraint.alternative}, *grammars]
    return json.dumps({"grammars": grammars})


def compile_grammar(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    # The limit of items in a step stays as it is: with a higher one, an ambiguous grammar takes minutes for a mask.
    limits = LLParserLimits(max_items_in_row=MOST_ITEMS_IN_ROW, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only once a mask is built
    if matcher.is_error():
        raise GrammarError(explain(matcher.get_error()))
    return matcher


def explain(error: str) -> str:
    """Cleans an llguidance error of a panic's backtrace, and of quoted Lark, which is ours and not the caller's."""
    if error.startswith("NoExtension"):
        return "no text matches it"
    if "Too many items" in error:
        return "it is too ambiguous. End each run of free text with a character that the run cannot contain"
    error = error.partition("<backtrace>")[0]
    return re.sub(r"(?m)^at \d+\(\d+\): |^ *\d* \|.*$|<non-verbose/>", "", error).strip()


def _body(constraint: Constraint) -> dict[str, Any]:
    match constraint.kind:
        case "json_schema":
            options: Any = {"whitespace_pattern": JSON_WHITESPACE, "coerce_one_of": True}
            translated = LLMatcher.grammar_from_json_schema(constraint.source, options)
        case "regex":
            translated = grammar_from("regex", constraint.source)
        case "ebnf":
            return {"lark_grammar": to_lark(parse_gbnf(constraint.source))}
        case "lark":
            return {"lark_grammar": constraint.source}
    [grammar] = json.loads(translated)["grammars"]
    return dict(grammar)
