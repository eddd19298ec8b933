"""Dividing an order's OBXs into exams, by eye and by day. An eye is never guessed."""

from datetime import date

from msgspec import Struct

from gateway.formats.hl7.errors import Error, ObxFault
from gateway.formats.hl7.mapping import Grouping
from gateway.formats.hl7.obx_layout import DELETING, FEWEST_GRID_POINTS, Obx
from gateway.record.findings import Layer, TestedPlace
from ml.clinical.exams import MEASURES, Eye, Kind


class PointSeries(Struct):
    """Points of one layer that are sent one to an OBX, all by place or all by number."""

    layer: Layer
    scale: float
    rows: list[Obx]
    places: tuple[TestedPlace, ...]  # as sent


class ObxGroup:
    """The OBXs that make one exam."""

    def __init__(self, eye: Eye | None, rows: list[Obx]) -> None:
        self.eye, self.rows = eye, rows
        measured = [row for row in rows if row.kind]
        self.descriptors = [row for row in rows if not row.kind and row.meaning.name != "eye"]
        self.measures = [row for row in measured if row.meaning.name in MEASURES]
        points = [row for row in measured if row.meaning.name not in MEASURES]
        self.lists = [row for row in points if row.place is None and row.number is None]
        series: dict[tuple[str, float, bool], list[Obx]] = {}
        for row in points:
            if row.place or row.number is not None:
                series.setdefault((row.meaning.name, row.meaning.scale, not row.place), []).append(row)
        self.series = [
            PointSeries(Layer(name), scale, alike, tuple(row.place for row in alike if row.place))
            for (name, scale, _), alike in series.items()
        ]
        self.unsigned = any(row.unsigned for row in measured)
        self.statuses = frozenset(row.status for row in rows)
        self.deleted = {row.index for row in rows if row.status in DELETING}
        # One deleted value is a correction. Deleting the eye, or a whole grid, withdraws the exam.
        self.all_deleted = bool(self.deleted) and all(row.status in DELETING for row in measured)
        self.withdrawn = any(row.meaning.name == "eye" and row.status in ("D", "W") for row in rows) or (
            self.all_deleted
            and ("W" in self.statuses or bool(self.lists) or len(points) >= FEWEST_GRID_POINTS)
        )


def group_by_exam(
    rows: list[Obx],
    grouping: Grouping,
    ordered: tuple[Eye, ...],
    stated: dict[int, tuple[Eye, ...]],
    days: tuple[date | None, ...],
) -> list[ObxGroup]:
    """`ordered` are the eyes that the order names, and `stated` those that OBXs give as their value."""
    eyes = _eye_of_each(rows, grouping, ordered, stated)
    both = any(len(named) > 1 for named in (ordered, *stated.values()))
    sided = {eyes[row.index] for row in rows if row.kind} - {None}
    scanned = {eyes[row.index] for row in rows if row.kind is Kind.OCT} - {None}
    exams: dict[tuple[Eye | None, date | None], list[Obx]] = {}
    for row in rows:
        if row.kind is None:
            continue
        eye = eyes[row.index]
        # LOINC's RNFL codes name the eye, and the signal strength beside them has no such code.
        if eye is None and row.kind is Kind.OCT and len(scanned) == 1 and not both:
            (eye,) = scanned
        if eye is None and (both or sided):
            cause = "the OBX does not say which eye it is of"
            raise ObxFault(row.index, 3, cause, Error.REQUIRED_FIELD_MISSING)
        exams.setdefault((eye, days[row.index] if days else None), []).append(row)
    if not exams:
        named = {*eyes.values(), *(ordered if len(ordered) == 1 else ())} - {None}
        exams = {(eye, None): [] for eye in sorted(named, key=str) or [None]}
    unmeasured = [row for row in rows if row.kind is None]
    for (eye, _), own in exams.items():
        # An eye with only a pressure must not get the order's pattern, which would make it a visual field.
        field = len(exams) == 1 or not own or any(row.kind is Kind.FIELD for row in own)
        own += [
            row
            for row in unmeasured
            if eyes[row.index] in (None, eye) and (field or row.meaning.name in ("eye", "device"))
        ]
    return [ObxGroup(eye, own) for (eye, _), own in exams.items()]


def _eye_of_each(
    rows: list[Obx], grouping: Grouping, ordered: tuple[Eye, ...], stated: dict[int, tuple[Eye, ...]]
) -> dict[int, Eye | None]:
    groups, section = {}, ""
    for row in rows:
        section = str(row.index) if row.index in stated else section
        groups[row.index] = {Grouping.SECTIONS: section, Grouping.SUB_ID: row.sub_id}.get(grouping, "")
    by_group: dict[str, set[Eye]] = {}
    for index, named in stated.items():
        by_group.setdefault(groups[index], set()).update(named if len(named) == 1 else ())
    eyes = {}
    for row in rows:
        sides = {*by_group.get(groups[row.index], ()), *(ordered if len(ordered) == 1 else ())}
        sides |= {row.eye} if row.eye else set()
        if len(sides) > 1:
            field = 5 if row.index in stated else 3
            raise ObxFault(row.index, field, "the exam names both the right and the left eye")
        eyes[row.index] = sides.pop() if sides else None
    return eyes
