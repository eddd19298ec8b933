"""What a source says about one exam, gathered value by value and then checked whole.

Every reader fills a Findings, so every format meets the same rules about eyes, grids and values.
"""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from ml.clinical import exams
from ml.clinical.exams import MEASURES, NOT_SEEN, Exam, Eye, Kind, Measure, Points, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.errors import IsopterError

TestedPlace = tuple[float, float]
EARLIEST_EXAM = date(1970, 1, 1)
# Indices with no pattern named are taken as the 24-2, the clinic's standard test.
DEFAULT_PATTERN = Pattern.P24_2
PATTERN_BY_SIZE = {len(grid): pattern for pattern, grid in GRIDS.items()}
# Octopus G places differ by up to two degrees between printouts; the Humphrey grids are exact.
_TOLERANCE = {Pattern.G1: 2.0}


class Unreadable(IsopterError):
    """An exam cannot be taken as sent. The reader adds where."""


class Misplaced(Unreadable):
    """The points do not fit the exam's eye and pattern."""


class Misdated(Unreadable):
    """The exam has no date, or an impossible one."""


class Layer(StrEnum):
    SENSITIVITY = "sensitivity"
    TOTAL_DEVIATION = "total_deviation"

    @property
    def measure(self) -> Measure:
        return exams.SENSITIVITY if self is Layer.SENSITIVITY else exams.TOTAL_DEVIATION

    @property
    def not_seen(self) -> float | None:
        """The value of a point where nothing was seen. No deviation was measured there."""
        return NOT_SEEN if self is Layer.SENSITIVITY else None


def in_future(day: date) -> bool:
    # A day of grace, since the clinic may lie east of the gateway.
    return day > date.today() + timedelta(1)


def is_possible_exam_day(day: date) -> bool:
    return day >= EARLIEST_EXAM and not in_future(day)


def kind_of(measures: Iterable[str]) -> Kind | None:
    """A field may carry the visit's OCT values, and either may carry its pressure or acuity."""
    kinds = {MEASURES[name].kind for name in measures}
    return next((kind for kind in Kind if kind in kinds), None)


def mirrored(places: tuple[TestedPlace, ...], eye: Eye) -> tuple[TestedPlace, ...]:
    """From right-eye orientation to the places as that eye saw them."""
    return places if eye is Eye.OD else tuple((-x, y) for x, y in places)


def reading_order(pattern: Pattern, eye: Eye) -> tuple[TestedPlace, ...]:
    """The places as tested, in the order of that eye's printout: rows from the top, each from the left."""
    return tuple(sorted(as_tested(pattern, eye), key=lambda place: (-place[1], place[0])))


def as_tested(pattern: Pattern, eye: Eye) -> tuple[TestedPlace, ...]:
    """Where that eye saw each place of the grid, in the grid's order."""
    return mirrored(GRIDS[pattern], eye)


class Findings(Struct, omit_defaults=True):
    eye: Eye | None = None
    day: date | None = None
    time: datetime | None = None
    pattern: Pattern | None = None
    strategy: Strategy | None = None
    device: str | None = None
    values: dict[str, float] = {}
    # Places as tested, and their values. None was not measured or, in a correction, is erased.
    points: dict[Layer, tuple[tuple[TestedPlace, ...], Points]] = {}
    # Whole grids in the printout's reading order, which has a meaning once the eye is known.
    printouts: dict[Layer, Points] = {}
    erased: list[str] = []  # measures that a correction removes

    def state_eye(self, eye: Eye) -> None:
        if self.eye not in (None, eye):
            raise Unreadable("the exam names both the right and the left eye")
        self.eye = eye

    def state(self, name: str, value: float) -> None:
        measure = MEASURES[name]
        if measure.threshold:
            value = max(value, NOT_SEEN)
        if not measure.low <= value <= measure.high:
            raise Unreadable(f"{measure.label}: {value:g} is outside {measure.low:g} to {measure.high:g}")
        if self.values.setdefault(name, value) != value:
            raise Unreadable(f"{measure.label} has two values, {self.values[name]:g} and {value:g}")

    def combine(self, name: str, value: float) -> None:
        """As `state`, where a source may list one measure several times for the same visit."""
        if combine := MEASURES[name].combine:
            value = combine(value, self.values.pop(name, value))
        self.state(name, value)

    def add_points(self, layer: Layer, places: Sequence[TestedPlace], values: Sequence[float | None]) -> None:
        """Add points by their place as tested: a left eye's blind spot is at x = -15."""
        known_places, known_values = self.points.get(layer, ((), ()))
        self.points[layer] = known_places + tuple(places), known_values + _checked(layer, values)

    def add_printout(self, layer: Layer, values: Sequence[float | None]) -> None:
        checked = _checked(layer, values)
        if self.printouts.setdefault(layer, checked) != checked:
            raise Unreadable("the exam has two different grids of values")

    @property
    def kind(self) -> Kind | None:
        if self.points or self.printouts or self.pattern or self.strategy:
            return Kind.FIELD
        return kind_of([*self.values, *self.erased])

    @property
    def measured(self) -> bool:
        grids = [values for _, values in self.points.values()] + list(self.printouts.values())
        return bool(self.values) or any(values.count(None) < len(values) for values in grids)

    def exam(self, base: Exam | None = None) -> Exam:
        """The whole exam, or `base` with these findings laid over it as a correction."""
        if base is not None:
            return self._over(base).exam()
        if self.eye is None:
            raise Unreadable("the exam does not say which eye was tested")
        if self.day is None:
            raise Misdated("the exam has no date")
        if not is_possible_exam_day(self.day):
            raise Misdated(f"the exam's date, {self.day}, is in the future or before {EARLIEST_EXAM.year}")
        pattern = self._pattern(self.eye)
        sensitivity = self._grid(Layer.SENSITIVITY, pattern, self.eye) if pattern else None
        deviation = self._grid(Layer.TOTAL_DEVIATION, pattern, self.eye) if pattern else None
        if not (sensitivity or deviation or self.values):
            raise Unreadable("the exam holds no measurement")
        return Exam(
            eye=self.eye,
            day=self.day,
            time=self.time,
            values=self.values,
            pattern=pattern,
            sensitivity=sensitivity,
            total_deviation=deviation,
            strategy=self.strategy,
            device=self.device,
        )

    def _pattern(self, eye: Eye) -> Pattern | None:
        if self.pattern:
            return self.pattern
        for places, _ in self.points.values():
            return _pattern_of(places, eye)
        for values in self.printouts.values():
            if len(values) not in PATTERN_BY_SIZE:
                raise Unreadable(f"no test pattern has {len(values)} points")
            return PATTERN_BY_SIZE[len(values)]
        return DEFAULT_PATTERN if self.kind is Kind.FIELD else None

    def _grid(self, layer: Layer, pattern: Pattern, eye: Eye) -> Points | None:
        places, values = self.points.get(layer, ((), ()))
        if printout := self.printouts.get(layer):
            if len(printout) != len(GRIDS[pattern]):
                raise Unreadable(f"a {pattern} has {len(GRIDS[pattern])} points, not {len(printout)}")
            places, values = reading_order(pattern, eye) + places, printout + values
        if all(value is None for value in values):
            return None
        grid: list[float | None] = [None] * len(GRIDS[pattern])
        for index, value in zip(_indices(places, pattern, eye), values, strict=True):
            if grid[index] is None:
                grid[index] = value
            elif value not in (None, grid[index]):
                x, y = as_tested(pattern, eye)[index]
                raise Misplaced(f"the point at {x},{y} has two values, {grid[index]:g} and {value:g}")
        return tuple(grid)

    def _over(self, base: Exam) -> "Findings":
        eye, pattern = self.eye or base.eye, self.pattern or base.pattern
        same_day = self.day in (None, base.day)
        whole = Findings(
            eye=eye,
            day=self.day or base.day,
            time=self.time or (base.time if same_day else None),
            pattern=pattern,
            strategy=self.strategy or base.strategy,
            device=self.device or base.device,
            values={name: v for name, v in (base.values | self.values).items() if name not in self.erased},
            points=dict(self.points),
            printouts=self.printouts,
        )
        for layer in Layer:
            old: Points | None = getattr(base, layer)
            if old is None or base.pattern is None or pattern is None or layer in self.printouts:
                continue
            places, values = self.points.get(layer, ((), ()))
            if (eye, pattern) != (base.eye, base.pattern):
                if not places:
                    raise Unreadable(
                        "a correction changes the eye or pattern without sending the points again"
                    )
                continue
            grid = list(old)
            for index, value in zip(_indices(places, pattern, eye), values, strict=True):
                grid[index] = value
            whole.points[layer] = as_tested(pattern, eye), tuple(grid)
        return whole


def _checked(layer: Layer, values: Sequence[float | None]) -> Points:
    measure = layer.measure
    # Devices write "not seen" as -1, -2 or "<0". A code such as -99 means something else.
    floor, high = -5.0 if measure.threshold else float(measure.low), float(measure.high)
    for value in values:
        if value is not None and not floor <= value <= high:
            raise Unreadable(f"{measure.label}: {value:g} dB is outside {measure.low:g} to {high:g}")
    if measure.threshold:
        return tuple([NOT_SEEN if value is not None and value < 0.0 else value for value in values])
    return tuple(values)


def _index(place: TestedPlace, pattern: Pattern, eye: Eye) -> int | None:
    gaps = [max(abs(place[0] - x), abs(place[1] - y)) for x, y in as_tested(pattern, eye)]
    return gaps.index(min(gaps)) if min(gaps) <= _TOLERANCE.get(pattern, 0.25) else None


@lru_cache(maxsize=256)
def _indices(places: tuple[TestedPlace, ...], pattern: Pattern, eye: Eye) -> tuple[int, ...]:
    indices = []
    for x, y in places:
        index = _index((x, y), pattern, eye)
        if index is None and _index((x, y), pattern, eye.fellow) is not None:
            raise Misplaced(
                f"the point at {x:g},{y:g} is on a {eye.fellow.side} eye's grid, not a {eye.side} eye's"
            )
        if index is None:
            raise Misplaced(f"{x:g},{y:g} is not a point of the {pattern} pattern")
        indices.append(index)
    return tuple(indices)


@lru_cache(maxsize=256)
def _pattern_of(places: tuple[TestedPlace, ...], eye: Eye) -> Pattern:
    """The smallest grid that holds every place in either eye, so that a refusal can name the wrong eye."""
    for pattern in Pattern.P24_2, Pattern.P10_2, Pattern.P24_2C, Pattern.P30_2, Pattern.G1:
        for side in eye, eye.fellow:
            if all(_index(place, pattern, side) is not None for place in places):
                return pattern
    raise Misplaced("the points lie on no known test pattern (24-2, 24-2C, 30-2, 10-2 or Octopus G)")
