"""OBX-5: from the values of one exam's OBXs to its Findings."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from gateway.formats.hl7.errors import ObxFault
from gateway.formats.hl7.mapping import PointRule
from gateway.formats.hl7.message import MAX_FIELD, component
from gateway.formats.hl7.obx_groups import ObxGroup, PointSeries
from gateway.formats.hl7.obx_layout import CONFIRMING, Obx
from gateway.formats.hl7.text import unescape
from gateway.record.findings import UNSEEN, Findings, Layer, TestedPlace, Unreadable, as_tested, mirrored
from gateway.terminology import units
from ml.clinical.exams import TOTAL_DEVIATION, Eye
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern

ERASE = '""'
_LONGEST_VALUE = 200
# Perimeters report a few thousand values in all. A long text raises, so it is never cached.
_VALUES_KEPT = 16_384
_ORDERS: dict[str, Callable[[TestedPlace], TestedPlace]] = {
    "rows": lambda place: (-place[1], place[0]),
    "rows-from-bottom": lambda place: (place[1], place[0]),
    "columns": lambda place: (place[0], -place[1]),
}


def scalar(raw: str) -> str:
    """A value as a person would write it: SN's `<^0` is <0, and its `^2^/^15` is 2/15."""
    if len(raw) > _LONGEST_VALUE:
        raise Unreadable(f"a value of {len(raw):,} characters is too long to be a measurement")
    if "~" in raw or "&" in raw:
        raise Unreadable(f"{raw[:40]!r} is several values, where one is expected")
    if "^" not in raw:
        return unescape(raw)
    comparator, first, separator, second, *extra = [*raw.rstrip("^").split("^"), "", "", ""]
    if comparator in ("", "=", "<", ">", "<=", ">=", "<>"):
        if any(extra) or (second and separator not in ("/", ":", ".")):
            raise Unreadable(f"{raw[:40]!r} is not one value")
        return ("" if comparator == "=" else comparator) + first + separator + second
    if re.fullmatch(r"[-+0-9., ]*", first) and first:
        raise Unreadable(f"{raw[:40]!r} is several values, where one is expected")
    return component(raw, 2) or component(raw)


class ValueReader:
    def __init__(self, rule: PointRule) -> None:
        self._rule = rule
        self._point = lru_cache(maxsize=_VALUES_KEPT)(self._read_point)
        self._turned = rule.orientation != "as-tested" or rule.y != "up"

    def fill(self, findings: Findings, group: ObxGroup, values: Sequence[str]) -> None:
        findings.unsigned = group.unsigned
        if group.deleted:
            values = [ERASE if index in group.deleted else value for index, value in enumerate(values)]
        try:
            for row in group.measures:
                _measure(findings, row, values[row.index])
            for row in group.lists:
                self._list(findings, row, values[row.index])
        except Unreadable as cause:
            raise ObxFault(row.index, 6 if isinstance(cause, units.WrongUnit) else 5, cause) from None
        for series in group.series:
            self._series(findings, series, values)

    def _read_point(self, raw: str) -> float | None:
        text = scalar(raw).strip()
        if text == ERASE or text in self._rule.not_measured:
            return None
        return UNSEEN if text in self._rule.not_seen else units.point(text)

    def _points(self, texts: Sequence[str], layer: Layer, scale: float) -> Sequence[float | None]:
        points = tuple(map(self._point, texts))
        if scale == 1 and layer is Layer.SENSITIVITY:
            return points
        if layer is Layer.TOTAL_DEVIATION and self._rule.not_seen:
            points = tuple(map(_deviation, points, texts, [scale] * len(texts)))
        return [point if point == UNSEEN else point and round(point * scale, 6) for point in points]

    def _series(self, findings: Findings, series: PointSeries, values: Sequence[str]) -> None:
        rows, texts = series.rows, [values[row.index] for row in series.rows]
        try:
            if series.places:
                places = self._as_tested(series.places, findings.eye) if self._turned else series.places
            else:
                places = self._numbered(findings, [row.number or 0 for row in rows])
        except Unreadable as cause:
            raise ObxFault(rows[0].index, 4, cause) from None
        if rows[0].status in CONFIRMING and not any(texts):
            return
        try:
            findings.add_points(series.layer, places, self._points(texts, series.layer, series.scale))
        except Unreadable:
            for row, place, text in zip(rows, places, texts, strict=True):
                try:
                    point = self._points([text], series.layer, series.scale)
                    Findings().add_points(series.layer, [place], point)
                except Unreadable as cause:
                    raise ObxFault(row.index, 5, cause) from None
            raise

    def _as_tested(self, places: tuple[TestedPlace, ...], eye: Eye | None) -> tuple[TestedPlace, ...]:
        if eye is None:
            raise Unreadable("the points cannot be placed, since the exam does not say which eye was tested")
        if self._rule.y == "down":
            places = tuple((x, -y) for x, y in places)
        return mirrored(places, eye) if self._rule.orientation == "right-eye" else places

    def _numbered(self, findings: Findings, numbers: list[int]) -> tuple[TestedPlace, ...]:
        whole = sorted(numbers) == list(range(1, len(numbers) + 1))
        if not (findings.pattern or whole or self._rule.places):
            raise Unreadable("only some of the numbered points are sent, and the pattern is not named")
        sequence = self._sequence(findings, len(numbers))
        if not 1 <= min(numbers) <= max(numbers) <= len(sequence):
            raise Unreadable(f"the points must be numbered from 1 to {len(sequence)}")
        return tuple(sequence[number - 1] for number in numbers)

    def _sequence(self, findings: Findings, count: int) -> tuple[TestedPlace, ...]:
        """The places as tested, in the order in which this sender lists them."""
        rule, eye = self._rule, findings.eye
        findings.listed = True
        if rule.places or eye is None:
            return self._as_tested(rule.places, eye)
        pattern = findings.pattern or next((p for p in Pattern if self._size(p) == count), None)
        if pattern is None:
            raise Unreadable(f"no test pattern has {count} points")
        findings.pattern = pattern
        seen = as_tested(pattern, eye)
        drawn = GRIDS[pattern] if rule.orientation == "right-eye" else seen
        omitted = BLIND_SPOT[pattern] if rule.blind_spot == "omitted" else ()
        order = _ORDERS[rule.order or "rows"]
        return tuple(
            seen[i] for i in sorted(range(len(seen)), key=lambda i: order(drawn[i])) if i not in omitted
        )

    def _size(self, pattern: Pattern) -> int:
        return len(GRIDS[pattern]) - (len(BLIND_SPOT[pattern]) if self._rule.blind_spot == "omitted" else 0)

    def _list(self, findings: Findings, row: Obx, raw: str) -> None:
        if len(raw) > MAX_FIELD:
            raise Unreadable(f"a list of {len(raw):,} characters is too long to be a field's points")
        if raw in ("", ERASE):
            return
        separator = (
            r"[\^~]" if "^" in raw or "~" in raw else ";" if ";" in raw else r",?\s+" if " " in raw else ","
        )
        texts = re.split(separator, raw.strip())
        if len(texts) <= 2:
            raise Unreadable("a single point needs its place in OBX-4 as x,y, or points.order in the mapping")
        sizes = [self._size(pattern) for pattern in Pattern if findings.pattern in (None, pattern)]
        if "~" in raw and len(texts) > max(sizes) and not self._rule.places:
            # Rows that are padded with gaps into a square, as on the printout.
            texts = [text for text in texts if text.strip()]
        layer = Layer(row.meaning.name)
        points = self._points(texts, layer, row.meaning.scale)
        places = self._sequence(findings, len(points))
        if len(places) != len(points):
            raise Unreadable(f"the list has {len(points)} values, where {len(places)} are expected")
        findings.add_points(layer, places, points)


def _deviation(point: float | None, raw: str, scale: float) -> float | None:
    """A sender's code for a sensitivity that was not seen, such as -1, is also an ordinary deviation."""
    if point == UNSEEN:
        with suppress(Unreadable):
            if TOTAL_DEVIATION.low < (value := units.number(scalar(raw))) * scale < TOTAL_DEVIATION.high:
                return value
    return point


def _measure(findings: Findings, row: Obx, raw: str) -> None:
    name, scale = row.meaning.name, row.meaning.scale
    if raw == ERASE:
        findings.erased.append(name)
    elif (value := _value(name, raw, row.unit)) is not None:
        findings.combine(name, value if scale == 1 else round(value * scale, 6) + 0.0)


@lru_cache(maxsize=_VALUES_KEPT)
def _value(name: str, raw: str, unit: str) -> float | None:
    coded = component(raw[:_LONGEST_VALUE]) in units.LOW_VISION_CODES
    return units.parse(name, component(raw) if coded else scalar(raw), unit)
