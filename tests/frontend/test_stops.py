"""Stop strings and `stop_regex` on streamed text."""

import re
from itertools import accumulate

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from headrace.errors import RequestError
from headrace.frontend.stops import StopScanner, compile_stop_regex
from tests.frontend.examples import examples

LETTERS = "ab \n界"
tokens = st.lists(st.text(LETTERS, max_size=5), max_size=10)
stop_lists = st.lists(st.text(LETTERS, max_size=4), max_size=3)

atoms = st.sampled_from(["a", "b", " ", "ab", ".", r"\n", r"\s", r"\w", "[^a]"])
ANCHORS = r"^ $ \b \B \Z (?m:^) (?<=a) (?<!b\s) (?<=a\b) (?=b) (?=\sa) (?!a) (?!$) (?!ab$) (?=(b+)\b) (?!a(?!b))"
anchors = st.just("") | st.sampled_from(ANCHORS.split())
repeats = st.sampled_from(["", "", "+", "*", "?", "{2}", "+?", "*?", "++"])
terms = st.lists(st.builds("(?:{}){}{}".format, atoms, repeats, anchors), min_size=1, max_size=3).map("".join)
branches = st.builds("{}{}".format, anchors, terms)
patterns = st.lists(branches, min_size=1, max_size=2).map("|".join)


def scan(pieces, stops=(), compiled=(), keep=False):
    """The text that is passed on, and what has matched."""
    scanner, passed = StopScanner(stops, compiled, keep), ""
    for piece in pieces:
        foreseen = scanner.would_match(piece)
        passed += scanner.push(piece)
        assert foreseen == (scanner.matched is not None)
        if foreseen:
            break
    return passed + scanner.flush(), scanner.matched


@examples(300)
@given(tokens, stop_lists, st.booleans())
def test_text_ends_at_the_first_stop_to_be_complete_wherever_it_is_cut(pieces, stops, keep):
    text = "".join(pieces)
    expected = text, None
    if found := [stop for stop in stops if stop and stop in text]:
        first = min(found, key=lambda stop: (text.find(stop) + len(stop), -len(stop)))
        expected = text[: text.find(first)] + first * keep, first
    assert [scan(cut, stops, keep=keep) for cut in (pieces, [text], text)] == [expected] * 3


def test_a_stop_inside_another_ends_the_text_even_if_one_token_holds_both():
    assert scan(["a\n\nb"], ["a\n\nb", "\n"]) == ("a", "\n")


@examples(100)
@given(tokens, stop_lists)
def test_only_what_could_begin_a_stop_is_held_back(pieces, stops):
    scanner, passed = StopScanner(stops, [], keep_stop=False), ""
    for piece, text in zip(pieces, accumulate(pieces), strict=True):
        passed += scanner.push(piece)
        if scanner.matched:
            break
        ends = [text[start:] for start in range(len(text))]
        assert passed + next((end for end in ends if any(stop.startswith(end) for stop in stops)), "") == text


@examples(300)
@given(tokens, patterns, st.booleans())
@example(["\n", "a"], r"\n\b", False)
@example(["aa", "a"], r"aa\B", False)
@example(["aa", "a"], r"\B.\B", False)
@example(["ba", "\n", "a"], "ba(?!$)", False)
@example(["abc", "d"], "a(?!bc$)", False)
@example([" ", " b", "\n"], "[^a]+?(?m:^)", False)
@example(["a", "bb", "a"], r"(a)(?=(b)\2\1)", False)
@example(["x", *"a" * 300, "b"], "(?<=xa{300})b", False)
def test_a_pattern_stops_where_python_first_finds_it_in_the_text_so_far(pieces, source, keep):
    try:
        compiled = compile_stop_regex(source)
    except RequestError:
        assert re.search(source.replace(r"\B", r"(?!\b)"), "")  # before Python 3.14, \B fails in empty text
        return
    expected = "".join(pieces), None
    if match := next(filter(None, (re.search(source, text) for text in accumulate(pieces))), None):
        expected = match.string[: match.end() if keep else match.start()], source
    assert scan(pieces, compiled=[compiled], keep=keep) == expected


@pytest.mark.parametrize(("source", "cause"), [("a" + "$" * 1000, "too many anchors"), ("a(?<=a(?!b))", "look-behind")])
def test_a_pattern_that_cannot_be_followed_across_tokens_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause):
        compile_stop_regex(source)
