"""What two exams' numbers say about whether they are one test or two."""

from collections import Counter
from collections.abc import Iterator

from ml.clinical.exams import MEASURES, NOT_SEEN, SENSITIVITY, Exam, Kind, Match, Points

_FLOOR = {NOT_SEEN, 0.0}  # some routes cannot tell these apart


def agreement(a: Exam, b: Exam) -> int | None:
    """How many identifying numbers the two share, or None if they are different tests. Dates are ignored."""
    if (a.eye, a.kind, a.pattern) != (b.eye, b.kind, b.pattern):
        return None
    values = _values_agree(a, b)
    identifying = [agrees for name, agrees in values.items() if MEASURES[name].match is Match.IDENTIFIES]
    identifying += [_point_agrees(*pair) for grids in _grids(a, b) for pair in _measured(*grids)]
    required = [agrees for name, agrees in values.items() if MEASURES[name].match is Match.MUST_AGREE]
    if not all(identifying + required):
        return None
    # Routes differ on details, such as false positives estimated or counted. So details decide only where
    # the numbers could agree by chance.
    strategies = {a.strategy, b.strategy} - {None}
    if len(identifying) < 2 and (len(strategies) > 1 or not all(values.values())):
        return None
    return len(identifying)


def is_retest(a: Exam, b: Exam) -> bool:
    """Whether two exams differ as a second test does, in most numbers, where a correction changes a few."""
    values = _values_agree(a, b)
    same = [agrees for name, agrees in values.items() if MEASURES[name].match is Match.IDENTIFIES]
    for mine, theirs in _grids(a, b):
        # The same values in other places are a grid put right, as when a left eye was not mirrored.
        if Counter(mine) != Counter(theirs):
            same += [_point_agrees(x, y) for x, y in _measured(mine, theirs) if not {x, y} <= _FLOOR]
    return a.kind is not Kind.CLINICAL and same.count(False) > max(1, same.count(True))


def _values_agree(a: Exam, b: Exam) -> dict[str, bool]:
    kind = a.kind
    return {
        name: abs(a.values[name] - b.values[name]) <= MEASURES[name].tolerance
        for name in a.values.keys() & b.values.keys()
        if MEASURES[name].kind is kind
    }


def _grids(a: Exam, b: Exam) -> Iterator[tuple[Points, Points]]:
    for mine, theirs in (a.sensitivity, b.sensitivity), (a.total_deviation, b.total_deviation):
        if mine and theirs:
            yield mine, theirs


def _measured(mine: Points, theirs: Points) -> list[tuple[float, float]]:
    return [(a, b) for a, b in zip(mine, theirs, strict=True) if a is not None and b is not None]


def _point_agrees(a: float, b: float) -> bool:
    return abs(a - b) <= SENSITIVITY.tolerance or {a, b} == _FLOOR
