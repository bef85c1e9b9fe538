"""The quick suite keeps the cases that `tests/support/rotation.py` promises."""

from itertools import product
from types import SimpleNamespace

from tests.support.rotation import mark_slow_cases, rotate, slow_when

MODELS, FEATURES = "abc", range(7)


class Case:
    """What the selection uses of pytest's items."""

    function = None

    def __init__(self, markers, **params):
        self.markers, self.callspec, self.name = list(markers), SimpleNamespace(params=params), str(params)
        self.add_marker = self.markers.append

    def iter_markers(self, name):
        return (marker for marker in self.markers if marker.name == name)

    def get_closest_marker(self, name):
        return next(self.iter_markers(name), None)


def quick_cases(*markers):
    cases = [Case(markers, model=model, feature=feature) for model, feature in product(MODELS, FEATURES)]
    mark_slow_cases(cases)
    return [tuple(case.callspec.params.values()) for case in cases if not case.get_closest_marker("slow")]


def test_each_value_of_each_axis_runs_and_the_shorter_axis_takes_turns():
    models, features = zip(*quick_cases(rotate()), strict=True)
    assert sorted(features) == list(FEATURES)
    assert sorted(map(models.count, MODELS)) == [2, 2, 3]


def test_only_the_named_axes_are_covered():
    models, features = zip(*quick_cases(rotate("model")), strict=True)
    assert sorted(models) == list(MODELS) and len(set(features)) == 3


def test_a_value_is_covered_by_a_case_that_is_not_slow_already():
    kept = quick_cases(rotate(), slow_when(lambda model: model != "b"))
    assert kept == [("b", feature) for feature in FEATURES]
