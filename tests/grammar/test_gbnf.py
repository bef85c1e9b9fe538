"""A GBNF grammar has its own language, whatever llguidance's lexer would make of it."""

import itertools
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace.grammar.gbnf import parse_gbnf
from headrace.grammar.lexemes import to_lark
from headrace.grammar.source import GrammarError
from tests.frontend.examples import examples
from tests.grammar.support import accepts, compiled

LETTERS = "aéè"  # the last two begin with the same byte
LONGEST = 4
TEXTS = ["".join(each) for length in range(LONGEST + 1) for each in itertools.product(LETTERS, repeat=length)]
RULES = ("root", "other", "word")
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2)}

strings = st.tuples(st.just("string"), st.text(LETTERS, max_size=3))
classes = st.tuples(st.just("class"), st.text(LETTERS, min_size=1, max_size=2))


def expressions(*rules):
    def grow(inner):
        several = st.lists(inner, min_size=2, max_size=3)
        return st.tuples(st.sampled_from([" ", " | "]), several) | st.tuples(st.sampled_from(list(COUNTS)), inner)

    leaves = st.one_of(strings, classes, *(st.just(("rule", name)) for name in rules))
    return st.recursive(leaves, grow, max_leaves=5)


def written(expression):
    kind, value = expression
    if kind in COUNTS:
        return f"({written(value)}){kind}"
    if kind in (" ", " | "):
        return f"({kind.join(map(written, value))})"
    return {"string": '"{}"', "class": "[{}]", "rule": "{}"}[kind].format(value)


def joined(languages):
    texts = {""}
    for language in languages:
        texts = {one + other for one in texts for other in language if len(one + other) <= LONGEST}
    return texts


def language(expression, of_rules):
    """Its short sentences, by the definition of each operator."""
    kind, value = expression
    if kind in COUNTS:
        fewest, most = COUNTS[kind]
        return set().union(*(joined([language(value, of_rules)] * count) for count in range(fewest, most + 1)))
    if kind in (" ", " | "):
        languages = [language(each, of_rules) for each in value]
        return joined(languages) if kind == " " else set().union(*languages)
    return of_rules[value] if kind == "rule" else set(value) if kind == "class" else {value}


@examples(100)
@given(st.tuples(expressions(*RULES), expressions(*RULES), expressions()), strings)
def test_a_grammar_accepts_exactly_its_sentences(bodies, way_out):
    rules = {name: (" | ", [body, way_out]) for name, body in zip(RULES, bodies, strict=True)}
    sentences, before = dict.fromkeys(RULES, frozenset()), None
    while sentences != before:
        sentences, before = {name: language(body, sentences) for name, body in rules.items()}, sentences

    try:
        matcher = compiled("ebnf", "\n".join(f"{name} ::= {written(body)}" for name, body in rules.items()))
    except GrammarError as error:
        assume("panic" not in str(error))  # llguidance refuses some options that repeat each other, as in `aè|a(è)`
        raise
    assert {text for text in TEXTS if accepts(matcher, text)} == sentences["root"]


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats"),
        ('root ::= word tail\nword ::= [a-z]+\ntail ::= "s" | "(" tail ")"', "cats"),
        ('root ::= ("a" | "ab") tail\ntail ::= "bc" | "(" tail ")"', "abc"),
        ('root ::= "é"+ tail\ntail ::= "è" | "(" tail ")"', "éè"),
        ("root ::= . .", "\n界"),
        (r'root ::= "\u0041\x42\U0001F600\[\"#" [\x01-\x1f] [a&&b] [+--] [^\]]', 'AB😀["#\t&,^'),
        ('root ::= start fooBar foo-bar # all differ\n  | "x"\nstart ::= "1"\nfooBar ::= "2"\nfoo-bar ::= "3"', "123"),
    ],
)
def test_a_sentence_is_accepted_and_no_more(grammar, text):
    matcher = compiled("ebnf", grammar)
    assert accepts(matcher, text) and not accepts(matcher, text + "!")


def splits_a_wide_class(grammar):
    """Then the parser would have to run for every token of the vocabulary."""
    return any("10ffff" in line for line in to_lark(parse_gbnf(grammar)).splitlines() if line.startswith("rule"))


def test_a_quoted_string_in_a_recursive_grammar_stays_one_lexeme():
    grammar = r"""
    root ::= (map | list | text | "-"? [0-9]+ | "null") gap
    map ::= "{" gap (text ":" gap root ("," gap text ":" gap root)*)? "}"
    list ::= "[" gap (root ("," gap root)*)? "]" gap
    text ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" gap
    gap ::= [ \n]{0,8}
    """
    assert accepts(compiled("ebnf", grammar), json.dumps({"a b": [1, 'c"\n', None, {}]}, indent=1))
    assert not splits_a_wide_class(grammar)


@pytest.mark.parametrize("repeat", ["+", "{1,9}"])
def test_free_text_between_nested_tags_stays_one_lexeme(repeat):
    grammar = f'root ::= item{repeat}\nitem ::= "(" root ")" | text\ntext ::= [^()]{repeat}'
    assert accepts(compiled("ebnf", grammar), "a (b (c)) d") and not splits_a_wide_class(grammar)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start ::= "a"', "the rule root is not defined"),
        ("root ::= a", "the rule a is not defined"),
        ('root ::= "a"\nb ::= ("b"', r"`\)` was expected in line 2"),
        ('root ::= "a', "in line 1"),
        ('"a"', "a rule"),
        (r"root ::= [\d]", "not an escape"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= " + "(" * 2000, "too deeply nested"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_fault(grammar, message):
    with pytest.raises(GrammarError, match=message):
        compiled("ebnf", grammar)
