"""Expands a JSON Schema's references, `allOf`, unions and conditions into a choice among plain schemas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from headrace.frontend.schemas.budget import StepBudget
from headrace.frontend.schemas.document import Document, Schema
from headrace.frontend.schemas.keywords import (
    FORBIDDEN,
    MENTIONED,
    SOURCE,
    common_types,
    common_values,
    is_schema,
    names_in,
    read_keywords,
    values_of,
)
from headrace.frontend.schemas.patterns import is_regular, matcher

MOST_OF_UNIONS = 256  # alternatives that may come of combining two unions
MOST_OF_CONDITIONS = 8  # each repeats its whole object in the grammar
MOST_LEFT_OUT = 8  # that are named
STEPS_PER_MATCHER = 200

TOO_MANY = "too many combinations"
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNENFORCED = ("$dynamicRef", "$recursiveRef", "contains", "unevaluatedItems", "unevaluatedProperties")


class Alternative(NamedTuple):
    parts: tuple[Schema, ...] = ()  # a value follows all of them
    choices: tuple[tuple[Schema, int], ...] = ()  # the objects with a `oneOf`, and which branch this is of each


ANYTHING = [Alternative()]


class Expansion:
    """Every value that a schema allows follows one of its alternatives. The reverse holds if nothing is left out."""

    def __init__(self, root: Any) -> None:
        self.left_out: dict[str, None] = {}
        self._document = Document(root)
        self.size = self._document.size
        self.budget = StepBudget(self.size)
        self._expanded: dict[int, list[Alternative] | None] = {}  # None while it is being expanded
        self._matcher_budget = StepBudget(self.size)  # so that patterns cannot use up the others' steps
        self._matchers: dict[str, Callable[[str], bool] | None] = {}

    def leave_out(self, keyword: str, node: Any) -> None:
        if len(self.left_out) < MOST_LEFT_OUT:
            self.left_out[f"{keyword} at {self._document.location(node)}"] = None

    def of_all(self, nodes: Iterable[Any]) -> list[Alternative]:
        """The alternatives of a value that follows all of these schemas."""
        alternatives = ANYTHING
        for node in nodes:
            alternatives = self._combine(alternatives, self._of(node), node)
        return alternatives

    def of_key(self, parts: Sequence[Schema], key: str) -> list[Any]:
        """The schemas that an object's value at that key must follow."""
        nodes = []
        for part in parts:
            if self.budget.steps < 0:
                self.leave_out(TOO_MANY, part.get(SOURCE))
                return []
            found = [part["properties"][key]] if key in part.get("properties", ()) else []
            for pattern, node in part.get("patternProperties", {}).items():
                matches = self.matches(pattern, key)
                if matches is None:
                    self.leave_out("patternProperties", part.get(SOURCE))
                    found.append(True)
                elif matches:
                    found.append(node)
            nodes += found or values_of([part], "additionalProperties")
            if key in part.get(FORBIDDEN, ()):
                nodes.append(False)
        return nodes

    def matches(self, pattern: str, key: str) -> bool | None:
        """None if it cannot tell."""
        if pattern not in self._matchers:
            affordable = self._matcher_budget.spend(STEPS_PER_MATCHER + len(pattern))
            self._matchers[pattern] = matcher(pattern) if affordable else None
        search = self._matchers[pattern]
        return search(key) if self.budget.spend(1 + len(key) // 16) and search else None

    def _of(self, node: Any) -> list[Alternative]:
        if isinstance(node, bool):
            return ANYTHING if node else []
        if id(node) not in self._expanded:
            self._expanded[id(node)] = None
            self._expanded[id(node)] = self._expand(node)
        if (alternatives := self._expanded[id(node)]) is None:
            self.leave_out("a $ref that leads back to itself", node)
            return ANYTHING
        return alternatives

    def _expand(self, node: Schema) -> list[Alternative]:
        keywords, malformed = read_keywords(node)
        for keyword in (*malformed, *filter(keywords.__contains__, UNENFORCED)):
            self.leave_out(keyword, node)

        own: Schema = {}
        factors: list[tuple[str, list[Alternative]]] = []  # in order, since that is the order of an object's keys
        for keyword, value in keywords.items():
            if (applied := self._apply(keyword, value, node)) is not None:
                factors += ((keyword, factor) for factor in applied)
                continue
            own[keyword] = value
            if keyword in ("properties", "additionalProperties"):
                factors.append((keyword, [Alternative((own,))]))
        if own:
            own[SOURCE] = node
            factors.append(("type", [Alternative((own,))]))

        alternatives = ANYTHING
        for keyword, factor in factors:
            most = MOST_OF_CONDITIONS if keyword in ("if", *DEPENDENCIES) else MOST_OF_UNIONS
            alternatives = self._combine(alternatives, factor, node, most)
        return alternatives

    def _apply(self, keyword: str, value: Any, node: Schema) -> list[list[Alternative]] | None:
        """The unions that the keyword stands for, all of which hold. None for a plain keyword."""
        match keyword:
            case "$ref":
                if (target := self._document.follow(value, node)) is None:
                    self.leave_out("a $ref that leads nowhere in the schema", node)
                    return []
                return [self._of(target)]
            case "allOf":
                return [self._of(each) for each in value]
            case "anyOf" | "oneOf":
                return [self._union(keyword, value, node)]
            case "if":
                then, otherwise = (node[key] if is_schema(node.get(key)) else True for key in ("then", "else"))
                self.leave_out(keyword, node)  # nothing keeps what follows `else` from matching the condition
                return [self.of_all([value, then]) + self._of(otherwise)]
            case "then" | "else":
                return []
            case "not":
                return [self._negation(value, node)]
            case "propertyNames":
                return [self._names(value, node)]
            case _ if keyword in DEPENDENCIES:
                return [self._dependency(key, needed, node) for key, needed in value.items()]
        return None

    def _union(self, keyword: str, branches: list[Any], node: Schema) -> list[Alternative]:
        union: list[Alternative] = []
        for index, branch in enumerate(branches):
            alternatives = self._of(branch)
            if not self.budget.spend(sum(1 + len(each.choices) for each in alternatives)):
                self.leave_out(TOO_MANY, node)
                return ANYTHING
            choice = ((node, index),) if keyword == "oneOf" else ()
            union += (Alternative(each.parts, each.choices + choice) for each in alternatives)
        return union

    def _negation(self, negated: Any, node: Schema) -> list[Alternative]:
        if negated is False:
            return ANYTHING
        keywords, malformed = ({}, []) if negated is True else read_keywords(negated)
        if not keywords and not malformed:
            return []
        if keywords.keys() == {"required"} and not malformed:  # what is no object has all that is required
            return [Alternative(({"type": ["object"], FORBIDDEN: [key]},)) for key in keywords["required"]]
        self.leave_out("not", node)
        return ANYTHING

    def _dependency(self, key: str, needed: Any, node: Schema) -> list[Alternative]:
        present = [Alternative(({"required": [key, *needed] if isinstance(needed, list) else [key]},))]
        if not isinstance(needed, list):
            present = self._combine(present, self._of(needed), node)
        return [Alternative(({FORBIDDEN: [key]},)), *present]

    def _names(self, names: Any, node: Schema) -> list[Alternative]:
        """`propertyNames`, as the keys that an object may have."""
        alternatives = self._of(names)
        if len(alternatives) == 1 and not alternatives[0].choices and self.budget.spend_on(alternatives[0].parts):
            parts = alternatives[0].parts
            restrictions = {keyword for part in parts for keyword in part} - {SOURCE, "type", "format"}
            closed = {"additionalProperties": False, SOURCE: node}
            if "string" in common_types(parts):
                if not restrictions:
                    return ANYTHING
                if restrictions <= {"enum", "const"}:
                    listed = {name: True for name in (common_values(parts) or {}).values() if isinstance(name, str)}
                    return [Alternative(({"properties": listed, **closed},))]
                patterns = values_of(parts, "pattern")
                if restrictions == {"pattern"} and len(patterns) == 1 and is_regular(patterns[0]):
                    return [Alternative(({"patternProperties": {patterns[0]: True}, **closed},))]
        self.leave_out("propertyNames", node)
        return ANYTHING

    def _combine(
        self, left: list[Alternative], right: list[Alternative], node: Any, most: int = MOST_OF_UNIONS
    ) -> list[Alternative]:
        if left is ANYTHING or right is ANYTHING:
            return right if left is ANYTHING else left
        if not left or not right:
            return []
        if not self.budget.spend(length(left) + length(right)):
            self.leave_out(TOO_MANY, node)
            return left
        steps = length(left) * len(right) + length(right) * len(left)
        too_many = len(left) > 1 and len(right) > 1 and len(left) * len(right) > most
        if too_many or steps > self.budget.steps:
            self.leave_out(TOO_MANY, node)
            parts = {id(part): part for each in right for part in each.parts}.values()
            if not self.budget.spend_on(parts):
                return left
            keys = names_in(parts, "properties") | names_in(parts, "required") | names_in(parts, MENTIONED)
            right = [Alternative(({MENTIONED: keys},))]
        else:
            self.budget.spend(steps // 2)
        return [_both(one, other) for one in left for other in right]


def length(alternatives: list[Alternative]) -> int:
    return sum(1 + len(each.parts) + len(each.choices) for each in alternatives)


def _both(one: Alternative, other: Alternative) -> Alternative:
    parts = {id(part): part for part in one.parts + other.parts}
    return Alternative(tuple(parts.values()), one.choices + other.choices)
