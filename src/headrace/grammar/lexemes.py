"""Translates GBNF to Lark, choosing which parts of the grammar are lexemes.

llguidance is fast inside a lexeme and slow between them. But its lexer is greedy and never backs up: while any lexeme
can take the next byte, none ends. So each part that does not recurse begins as one lexeme, and is split only if it
could hide the end of a lexeme in that way. Single characters hide nothing, so the language is the grammar's own.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import or_

from headrace.grammar.gbnf import Expression

FIRST_NON_ASCII = 0x80
MOST_STATES = 20_000  # beyond one for each position; a lexer with more has all its lexemes split


def to_lark(root: Expression) -> str:
    lexemes = _regular(root)  # those that are reached from no other lexeme are the lexer's
    if root not in lexemes:
        _join_runs(root, lexemes)
        alphabet = Alphabet(_reached(root, set()))
        while hiding := Lexer(root, lexemes, alphabet).hiding():
            for lexeme in hiding:
                _split(lexeme, lexemes)
    return Writer(lexemes).source(root)


def _reached(root: Expression, ends: set[Expression]) -> list[Expression]:
    """The expressions reachable from `root`, without descending into `ends`."""
    found, seen = [root], {root}
    for expression in found:
        for child in () if expression in ends else expression.children:
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _regular(root: Expression) -> set[Expression]:
    """The expressions that lead to no cycle, and so are regular."""
    known: dict[Expression, bool] = {}

    def visit(expression: Expression) -> bool:
        if expression not in known:
            known[expression] = False
            known[expression] = sum(map(visit, expression.children)) == len(expression.children)
        return known[expression]

    visit(root)
    return {expression for expression, is_regular in known.items() if is_regular}


def _join_runs(root: Expression, lexemes: set[Expression]) -> None:
    for expression in _reached(root, lexemes):
        if expression.kind == "sequence" and expression not in lexemes:
            runs = [(is_lexeme, list(run)) for is_lexeme, run in groupby(expression.children, lexemes.__contains__)]
            expression.children = []
            for is_lexeme, run in runs:
                if is_lexeme and len(run) > 1:
                    run = [Expression("sequence", run)]
                    lexemes.update(run)
                expression.children += run


def _split(lexeme: Expression, lexemes: set[Expression]) -> None:
    """A sequence splits off only its last item, so that a quoted string stays whole though blanks follow it."""
    lexemes.remove(lexeme)
    if lexeme.kind == "sequence" and len(lexeme.children) > 2 and any(each.children for each in lexeme.children):
        lexemes.add(start := Expression("sequence", lexeme.children[:-1]))
        lexeme.children = [start, lexeme.children[-1]]


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


class Alphabet:
    """A set of characters is an integer, with a bit for each range that the grammar never splits."""

    def __init__(self, expressions: list[Expression]) -> None:
        edges = {edge for each in expressions for low, high in each.ranges for edge in (low, high + 1)}
        self._edges = sorted(edges | {FIRST_NON_ASCII})
        self._non_ascii = -1 << bisect_left(self._edges, FIRST_NON_ASCII)

    def characters(self, expression: Expression) -> int:
        edges = self._edges
        return _union(
            (1 << bisect_left(edges, high + 1)) - (1 << bisect_left(edges, low)) for low, high in expression.ranges
        )

    def may_begin_alike(self, one: int, other: int) -> bool:
        """The lexer decides on a character's first byte."""
        return bool(one & other or (one & self._non_ascii and other & self._non_ascii))


class Lexer:
    """Glushkov's automaton of all lexemes at once. A position is one character of one lexeme."""

    def __init__(self, root: Expression, lexemes: set[Expression], alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        self._characters: list[int] = []  # by position
        self._owners: list[Expression] = []
        self._next: list[set[int]] = []
        self._start: set[int] = set()
        self._endings: set[int] = set()
        reached = _reached(root, lexemes)
        nullable: set[Expression] = set()
        first = dict.fromkeys(reached, 0)
        for lexeme in filter(lexemes.__contains__, reached):
            is_nullable, starts, ends = self._add(lexeme, lexeme)
            self._start |= starts
            self._endings |= ends
            first[lexeme] = _union(self._characters[position] for position in starts)
            if is_nullable:
                nullable.add(lexeme)
        self._follow = _follow_sets(reached, lexemes, nullable, first)

    def hiding(self) -> set[Expression]:
        """The lexemes that can take a character with which the text may go on after the end of a lexeme."""
        hiding = set()
        pending = list(self._steps(self._start))
        seen = set(pending)
        while pending:
            if len(seen) > MOST_STATES + len(self._owners):
                return {owner for owner in self._owners if owner.children}
            state = pending.pop()
            follow = _union(self._follow[self._owners[position]] for position in state & self._endings)
            onward = set().union(*(self._next[position] for position in state))
            for position in onward:
                if self._alphabet.may_begin_alike(self._characters[position], follow):
                    hiding.add(self._owners[position])
            pending += (new := set(self._steps(onward)) - seen)
            seen |= new
        return hiding

    def _steps(self, positions: set[int]) -> Iterator[frozenset[int]]:
        """For each character, the positions that take it."""
        takers = defaultdict(list)
        for position in positions:
            characters = self._characters[position]
            while characters:
                takers[characters & -characters].append(position)
                characters &= characters - 1
        return map(frozenset, takers.values())

    def _add(self, expression: Expression, owner: Expression) -> tuple[bool, set[int], set[int]]:
        """Whether it may be empty, and its first and last positions. A counted repeat is taken for an endless one."""
        if expression.kind == "character":
            self._characters.append(self._alphabet.characters(expression))
            self._owners.append(owner)
            self._next.append(set())
            return False, {len(self._next) - 1}, {len(self._next) - 1}
        nullable = expression.kind != "choice"
        starts: set[int] = set()
        ends: set[int] = set()
        for child in expression.children:
            child_nullable, child_starts, child_ends = self._add(child, owner)
            if expression.kind == "choice":
                nullable |= child_nullable
                starts |= child_starts
                ends |= child_ends
                continue
            self._link(ends, child_starts)
            if nullable:
                starts |= child_starts
            ends = ends | child_ends if child_nullable else child_ends
            nullable &= child_nullable
        if expression.most != 1:
            self._link(ends, starts)
        return nullable or expression.fewest == 0, starts, ends

    def _link(self, ends: set[int], starts: set[int]) -> None:
        for position in ends:
            self._next[position] |= starts


def _follow_sets(
    reached: list[Expression], lexemes: set[Expression], nullable: set[Expression], first: dict[Expression, int]
) -> dict[Expression, int]:
    """The characters that may follow each expression. `nullable` and `first` are given for the lexemes, and grow."""
    rules = [each for each in reached if each not in lexemes]
    follow = dict.fromkeys(reached, 0)
    before = None
    while before != (now := (len(nullable), dict(first), dict(follow))):
        before = now
        for rule in rules:
            after = follow[rule]
            if rule.most != 1 and rule.fewest <= 1:
                # In `(text | tag)*`, each text may as well be as long as it can, so none need end before another.
                options = _options(rule.children[0], lexemes)
                for option in options:
                    others = (each for each in options if each is not option)
                    follow[option] |= _union(map(first.__getitem__, others)) if _is_run(option) else first[rule]
            elif rule.most != 1:
                after |= first[rule]
            starts = 0
            for child in reversed(rule.children):
                follow[child] |= after
                if rule.kind != "choice":
                    after = after | first[child] if child in nullable else first[child]
                starts = starts | first[child] if rule.kind == "choice" or child in nullable else first[child]
            first[rule] |= starts
            empty = [child in nullable for child in rule.children]
            if rule.fewest == 0 or (any(empty) if rule.kind == "choice" else all(empty)):
                nullable.add(rule)
    return follow


def _options(expression: Expression, lexemes: set[Expression]) -> list[Expression]:
    """The alternatives of a choice, with nested choices flattened."""
    found = [expression]
    for each in found:
        if each.kind == "choice" and each not in lexemes:
            found += (child for child in each.children if child not in found)
    return [each for each in found if each.kind != "choice" or each in lexemes]


def _is_run(expression: Expression) -> bool:
    """Whether it is a repeat without a bound, or of one character up to a bound; or a rule that is only that."""
    if expression.kind == "choice" and len(expression.children) == 1:
        return _is_run(expression.children[0])
    if expression.most is None:
        return True
    return expression.most > 1 and expression.fewest <= 1 and expression.children[0].kind == "character"


class Writer:
    def __init__(self, lexemes: set[Expression]) -> None:
        self._lexemes = lexemes
        self._names: dict[tuple[Expression, bool], str] = {}
        self._pending: list[tuple[Expression, bool]] = []

    def source(self, root: Expression) -> str:
        lines = [f"start: {self._name(root, in_lexeme=False)}"]
        for expression, in_lexeme in self._pending:
            lines.append(f"{self._names[expression, in_lexeme]}: {self._body(expression, in_lexeme)}")
        return "\n".join(lines)

    def _name(self, expression: Expression, in_lexeme: bool) -> str:
        if expression.kind == "character":
            return f"/{_class(expression)}/"
        key = (expression, in_lexeme or expression in self._lexemes)
        if key not in self._names:
            self._names[key] = f"{'TEXT' if key[1] else 'rule'}_{len(self._names)}"
            self._pending.append(key)
        return self._names[key]

    def _body(self, expression: Expression, in_lexeme: bool) -> str:
        if not expression.children or expression.most == 0:
            return '""'
        if expression.kind == "sequence" and in_lexeme and all(each.ranges for each in expression.children):
            return f"/{''.join(map(_class, expression.children))}/"
        names = [self._name(child, in_lexeme) for child in expression.children]
        if expression.kind == "repeat":
            return f"{names[0]}{{{expression.fewest},{'' if expression.most is None else expression.most}}}"
        return (" | " if expression.kind == "choice" else " ").join(names)


def _class(character: Expression) -> str:
    return "[" + "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in character.ranges) + "]"
