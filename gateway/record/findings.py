"""What a source says about one exam, gathered value by value and then checked whole.

Every reader fills a Findings, so every format meets the same rules about eyes, grids and values.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gateway.record import field_scales, point_order
from ml.clinical import exams
from ml.clinical.exams import MEASURES, NOT_SEEN, OFF_SCALE, Exam, Eye, Kind, Measure, Points, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.errors import IsopterError

TestedPlace = tuple[float, float]
# How a reader passes on a point marked "<0" or the like. A plain -1 would be a mild total deviation.
UNSEEN = -math.inf
# Devices also write a sensitivity that was not seen as -1 or -2. A code such as -99 means something else.
_LOWEST_UNSEEN = -5.0
EARLIEST_EXAM = date(1970, 1, 1)
# Indices with no pattern named are taken as the 24-2, the clinic's standard test.
DEFAULT_PATTERN = Pattern.P24_2
PATTERN_BY_SIZE = {len(grid): pattern for pattern, grid in GRIDS.items()}
# Octopus G places differ by up to two degrees between printouts; the Humphrey grids are exact.
_TOLERANCE = {Pattern.G1: 2.0}
_G_POINTS = 59  # as an Octopus tests it; Isopter's grid has two more, in the blind spot


class Unreadable(IsopterError):
    """An exam cannot be taken as sent. The reader adds where."""


class Misplaced(Unreadable):
    """The points do not fit the exam's eye and pattern."""


class Misdated(Unreadable):
    """The exam has no date, or an impossible one."""


class Inconsistent(Unreadable):
    """The field contradicts itself, or leaves its sign in doubt."""


class NamedTest(NamedTuple):
    """What a name such as "24-2 SITA-SWAP" says of a field."""

    pattern: Pattern | None = None
    strategy: Strategy | None = None
    size: float | None = None  # of the stimulus, unless it is the usual III


def leading_strategy(named: Iterable[Strategy | None]) -> Strategy | None:
    """Of several that one test names. A blue Full Threshold test is SWAP, and must stay out of the trend."""
    stated = list(filter(None, named))
    return next((strategy for strategy in (*OFF_SCALE, *stated) if strategy in stated), None)


def under_title(stated: Strategy | None, titled: Strategy | None) -> Strategy | None:
    """A result outranks its title. But Full Threshold, unlike SITA, is also done with other stimuli."""
    coloured = titled in (Strategy.SWAP, Strategy.OTHER_STIMULUS) and "SITA" not in (stated or "")
    return titled if coloured else stated or titled


class Layer(StrEnum):
    SENSITIVITY = "sensitivity"
    TOTAL_DEVIATION = "total_deviation"

    @property
    def measure(self) -> Measure:
        return exams.SENSITIVITY if self is Layer.SENSITIVITY else exams.TOTAL_DEVIATION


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
    listed: bool = False  # the points came in an order, and their places were taken from that
    unsigned: bool = False  # the source has not said whether an Octopus's loss is positive or negative

    def state_eye(self, eye: Eye) -> None:
        if self.eye not in (None, eye):
            raise Unreadable("the exam names both the right and the left eye")
        self.eye = eye

    def state_test(self, named: NamedTest) -> None:
        """Take what the source gives as the test's pattern or strategy. Either may name the other too."""
        if named.pattern and self.pattern not in (None, named.pattern):
            raise Unreadable(f"the exam's pattern is both {self.pattern} and {named.pattern}")
        strategies = {self.strategy, named.strategy} - {None}
        if len(strategies) > 1 and strategies.isdisjoint(OFF_SCALE):
            raise Unreadable(f"the exam's strategy is both {self.strategy} and {named.strategy}")
        self.pattern = self.pattern or named.pattern
        self.strategy = leading_strategy((self.strategy, named.strategy))
        if named.size:
            self.state("stimulus_size", named.size)

    def state(self, name: str, value: float) -> None:
        measure = MEASURES[name]
        if measure.threshold and value >= _LOWEST_UNSEEN:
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
            return self._rescaled(self.pattern or base.pattern)._over(base).exam()
        if self.eye is None:
            raise Unreadable("the exam does not say which eye was tested")
        if self.day is None:
            raise Misdated("the exam has no date")
        if not is_possible_exam_day(self.day):
            raise Misdated(f"the exam's date, {self.day}, is in the future or before {EARLIEST_EXAM.year}")
        pattern = self._pattern(self.eye)
        if "max_luminance" in self.values:
            return self._rescaled(pattern).exam()
        values, strategy, sensitivity, deviation = self.values, self.strategy, None, None
        if pattern:
            sensitivity = self._grid(Layer.SENSITIVITY, pattern, self.eye)
            deviation = self._grid(Layer.TOTAL_DEVIATION, pattern, self.eye)
            if self.listed or self.printouts:
                self._check_order(pattern, sensitivity, deviation)
            if (
                self.device
                and field_scales.has_other_stimulus(self.device)
                and "SITA" not in (strategy or "")
            ):
                strategy = leading_strategy((strategy, Strategy.OTHER_STIMULUS))
            on_scale = strategy not in OFF_SCALE and values.get("stimulus_size", 3) == 3
            values, deviation = self._signed(pattern, sensitivity if on_scale else None, deviation)
        if not (sensitivity or deviation or self.values):
            raise Unreadable("the exam holds no measurement")
        return Exam(
            eye=self.eye,
            day=self.day,
            time=self.time,
            values=values,
            pattern=pattern,
            sensitivity=sensitivity,
            total_deviation=deviation,
            strategy=strategy,
            device=self.device,
        )

    def _rescaled(self, pattern: Pattern | None) -> "Findings":
        """With the sensitivities moved from the scale that the source states to Isopter's."""
        values = dict(self.values)
        if (luminance := values.pop("max_luminance", None)) is None:
            return self
        moved = replace(self, values=values, points=dict(self.points), printouts=dict(self.printouts))
        if not pattern or self.strategy in OFF_SCALE or not (by := field_scales.shift(pattern, luminance)):
            return moved

        def shifted(points: Points) -> Points:
            return tuple(None if value is None else field_scales.shifted(value, by) for value in points)

        if "fovea" in values:
            values["fovea"] = field_scales.shifted(values["fovea"], by)
        if placed := self.points.get(Layer.SENSITIVITY):
            moved.points[Layer.SENSITIVITY] = placed[0], shifted(placed[1])
        if printout := self.printouts.get(Layer.SENSITIVITY):
            moved.printouts[Layer.SENSITIVITY] = shifted(printout)
        return moved

    def _check_order(self, pattern: Pattern, sensitivity: Points | None, deviation: Points | None) -> None:
        # Where the device says where it found the blind spot, a nasal hole is a scotoma.
        if "blind_spot_x" in self.values and (self.values["blind_spot_x"] > 0) == (self.eye is Eye.OD):
            return
        points = sensitivity or deviation
        if points and (cause := point_order.fault(pattern, points, points is sensitivity)):
            raise Misplaced(cause)

    def _signed(
        self, pattern: Pattern, sensitivity: Points | None, deviation: Points | None
    ) -> tuple[dict[str, float], Points | None]:
        """The values and total deviations, negative for loss and checked against the sensitivities."""
        values, md = self.values, self.values.get("md")
        octopus = field_scales.is_octopus(pattern, self.device)
        if octopus and deviation:
            sign = field_scales.deviation_sign(pattern, sensitivity, deviation)
            if sign == -1:
                deviation = field_scales.turned(deviation)
            elif sign is None and self.unsigned and sensitivity:
                deviation = None
        deviation = deviation and field_scales.whole_deviations(pattern, deviation)
        if md is None and not octopus:
            return values, deviation
        rough = field_scales.rough_md(pattern, sensitivity)
        exact = field_scales.mean(deviation) if octopus or rough is None else None
        # An Octopus's other patterns may have been left on its own scale.
        slack = 4.0 if octopus and pattern is not Pattern.G1 else 0.0
        if octopus:
            best = 0.0 if self.unsigned else field_scales.BEST_LIKELY_DB
            # High sensitivities may be a young eye's, or on another scale, so they do not undo a stated loss.
            telling = rough if self.unsigned or (md or 0.0) > 0 else None
            if md is not None and (
                shown := field_scales.signed_md(md, telling, exact if sensitivity else None, slack)
            ):
                md, values = shown, values | {"md": shown}
            elif md is not None and md > best and rough is not None:
                # Its MD is then computed from the sensitivities, which have no sign to doubt.
                md, values = None, {name: value for name, value in values.items() if name != "md"}
            elif rough is None and (highest := max(md or 0.0, exact or 0.0)) > best:
                raise Inconsistent(
                    f"an Octopus's MD of {highest:+.3g} dB may be a mean defect, which is positive for loss."
                    " Send it negative for loss; or title its column mean_defect; or give its code a scale"
                    " of -1 or 1 in the mapping"
                )
        from_points = exact if rough is None else rough
        if md is not None and from_points is not None:
            cause = field_scales.contradiction(md, from_points, slack)
            if cause:
                raise Inconsistent(cause)
        return values, deviation

    def shown_pattern(self) -> Pattern | None:
        """The pattern that is stated or that the points have. `exam` says what is wrong with them."""
        with suppress(Unreadable):
            return self._pattern(self.eye or Eye.OD) if self.points or self.printouts else self.pattern
        return None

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
        if pattern is Pattern.G1 and len(places) > _G_POINTS:
            # A G test may go on into the periphery, which its MD leaves out too.
            central = [index for index, place in enumerate(places) if math.hypot(*place) <= 30]
            places, values = tuple(places[i] for i in central), tuple(values[i] for i in central)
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
            listed=self.listed,
            unsigned=self.unsigned,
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
    floor, high = _LOWEST_UNSEEN if measure.threshold else float(measure.low), float(measure.high)
    for value in values:
        if value is not None and not floor <= value <= high and value != UNSEEN:
            raise Unreadable(f"{measure.label}: {value:g} dB is outside {measure.low:g} to {high:g}")
    if measure.threshold:
        return tuple([NOT_SEEN if value is not None and value < 0.0 else value for value in values])
    return tuple([field_scales.UNSEEN_DEVIATION if value == UNSEEN else value for value in values])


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
