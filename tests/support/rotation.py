"""Picks the cases of a parametrised test that the quick suite runs. The others get the `slow` marker.

The choice depends only on the test's name and parameters, so it is the same on every machine and in every worker.
"""

import inspect
from collections import Counter, defaultdict
from zlib import crc32

import pytest


def slow_except(values, *quick):
    """The values of one axis, of which only those named are quick: `parametrize("name", slow_except(ALL, "gpt2"))`."""
    values = list(values)
    assert all(value in values for value in quick), f"some of {quick} are not among the values"
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def slow_when(condition):
    """Marks the cases for which `condition` holds. It takes, by name, any parameters of the test or its fixtures."""
    return pytest.mark.slow_when.with_args(condition)


def rotate(*axes):
    """Of a matrix of cases, keeps enough for each value of each of `axes` to run once. By default that is every axis.

    An axis is the name of a parameter or of a parametrised fixture. The values of the other axes take turns.
    """
    return pytest.mark.rotate.with_args(*axes)


def mark_slow_cases(items):
    matrices = defaultdict(list)
    for item in items:
        if not hasattr(item, "callspec") or item.get_closest_marker("gpu") or item.get_closest_marker("slow"):
            continue
        if any(_holds(marker.args[0], item.callspec.params) for marker in item.iter_markers("slow_when")):
            item.add_marker(pytest.mark.slow)
        elif marker := item.get_closest_marker("rotate"):
            matrices[item.function, marker.args].append(item)
    for (_, axes), cases in matrices.items():
        kept = _covering_cases(cases, axes or tuple(cases[0].callspec.params))
        for case in cases:
            if case not in kept:
                case.add_marker(pytest.mark.slow)


def _holds(condition, params):
    wanted = inspect.getfullargspec(condition)
    return condition(**params if wanted.varkw else {name: params[name] for name in wanted.args})


def _covering_cases(cases, axes):
    """Greedily takes the case that covers the most values, and among equals the one whose values were used least."""
    values = {case: {(axis, repr(value)) for axis, value in case.callspec.params.items()} for case in cases}
    uncovered = {(axis, repr(case.callspec.params[axis])) for case in cases for axis in axes}
    uses, kept = Counter(), []

    def rank(case):
        return -len(values[case] & uncovered), sum(uses[value] for value in values[case]), crc32(case.name.encode())

    while uncovered:
        kept.append(min(cases, key=rank))
        uncovered -= values[kept[-1]]
        uses.update(values[kept[-1]])
    return kept
