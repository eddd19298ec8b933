"""One OBR with its OBXs: from an order to the reports of its exams."""

import re
from contextlib import suppress
from datetime import date, datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from gateway.facts import Status
from gateway.findings import EARLIEST_EXAM, Findings, Misdated, Misplaced, Unreadable
from gateway.hl7.errors import Error, Fault
from gateway.hl7.layout import CONFIRMING, CORRECTING, DELETING, PROVISIONAL, Layout, Misfit, Part, Shape
from gateway.hl7.mapping import IGNORE, Mapping, Study
from gateway.hl7.message import MAX_FIELD, Observations, Segment, component
from gateway.hl7.times import moment, moment_at, not_a_date
from gateway.hl7.values import Values
from gateway.hl7.vocabulary import ASSESSMENT, Vocabulary
from ml.clinical.exams import Exam, Eye

# OBR-25, table 0123.
_AWAITED = frozenset("OISNYZ")
_STATUSES = {
    **dict.fromkeys(("F", ""), Status.FINAL),
    **dict.fromkeys((*"PRA", *_AWAITED), Status.PRELIMINARY),
    **dict.fromkeys("CM", Status.CORRECTED),
    **dict.fromkeys("XDW", Status.WITHDRAWN),  # D and W are not in the table, but are sent
}
_CANCELLATIONS = ("CA", "CR", "OC")  # ORC-1
_A_LIST = re.compile(r"(?:[-<0-9.]{0,8}[\^~,; ]){40}")
_KEPT_LAYOUT = 32 * 1024  # characters of OBX
USUAL_SITES = (("OBR", 15, 4), ("OBR", 15, 5), ("OBR", 46, None), ("OBR", 47, None))


class Order(Struct):
    obr: Segment
    orc: Segment | None
    segments: list[Segment]  # the OBR, and all that follows it up to the next


class Version(NamedTuple):
    """A Report, less what the message says of every order."""

    status: Status
    exam: Exam | None
    patch: Findings | None


class Skipped(Exception):
    """The order is none of Isopter's business. The message says why."""


class Orders:
    """Reads the orders of the senders that share one mapping."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping
        self._vocabulary = vocabulary = Vocabulary(mapping)
        self._values = Values(mapping.points, vocabulary)
        self._study = lru_cache(maxsize=256)(vocabulary.study)
        self._eyes = lru_cache(maxsize=256)(vocabulary.eyes)
        self._kept_layout = lru_cache(maxsize=128)(self._new_layout)
        self._obx_site = next((site for site in mapping.eye.fields if site[0] == "OBX"), None)
        self._sites = [site for site in mapping.eye.fields if site[0] != "OBX"]

    def _new_layout(self, shape: Shape) -> Layout:
        return Layout(shape, self._mapping, self._vocabulary)

    def layout(self, table: Observations) -> Layout:
        column = table.column
        mapped: tuple[str, ...] = ()
        if site := self._obx_site:
            mapped = tuple(component(raw, site[2]) if site[2] else raw for raw in column(site[1]))
        shape = Shape(column(3), column(4), column(6), column(11), column(17), column(18), column(20), mapped)
        return self._kept_layout(shape) if table.size <= _KEPT_LAYOUT else self._new_layout(shape)

    def read(self, order: Order, zone: tzinfo | None) -> list[Version]:
        """Raises Skipped or a Fault."""
        obr = order.obr
        study = self._study(obr.raw(4))
        if study and study.kind == IGNORE:
            ours = obr.text(4) == ASSESSMENT.code
            raise Skipped("it is Isopter's own result" if ours else "the mapping ignores this study")
        table = Observations(order.segments)
        layout = self.layout(table)
        if not (study or layout.about_eyes):
            raise Skipped("it is not about eyes")
        try:
            return self._read(order, study, table, layout, zone)
        except Misfit as misfit:
            raise Fault(f"OBX^{table.first + misfit.index}^{misfit.field}", misfit, misfit.code) from None

    def subject(self, order: Order, zone: tzinfo | None) -> tuple[Eye | None, date | None]:
        """What is certain of an unreadable order's eye and day, so that no other exam clears it."""
        eye = day = None
        with suppress(Unreadable):
            day = moment_at(order.obr, 7, zone)[0] if self._mapping.date == "OBR-7" else None
        with suppress(Unreadable):
            table = Observations(order.segments)
            parts = self._parts(order, self._study(order.obr.raw(4)), table, self.layout(table), ())
            eye = parts[0].eye if len(parts) == 1 else None
        return eye, day if day and EARLIEST_EXAM <= day <= date.today() else None

    def _parts(
        self,
        order: Order,
        study: Study | None,
        table: Observations,
        layout: Layout,
        days: tuple[date | None, ...],
    ) -> list[Part]:
        eyes = tuple([self._stated_eye(row.index, table.cell(row.index, 5)) for row in layout.eye_rows])
        return layout.parts(self._order_eyes(order, study), eyes, days)

    def _read(
        self,
        order: Order,
        study: Study | None,
        table: Observations,
        layout: Layout,
        zone: tzinfo | None,
    ) -> list[Version]:
        obr = order.obr
        stated = obr.text(25).upper()
        if stated not in _STATUSES:
            raise Fault(obr.where(25), f"{stated[:40]!r} is not a result status", Error.TABLE_VALUE_NOT_FOUND)
        cancelled = order.orc is not None and order.orc.text(1) in _CANCELLATIONS
        status = Status.WITHDRAWN if cancelled else _STATUSES[stated]
        if stated in _AWAITED and not cancelled and not any(row.kind for row in layout.rows):
            raise Skipped("it has no result yet")
        day, time = moment_at(obr, 7, zone)
        observed = self._observed(table, layout, zone, day)
        days = {day for day, _ in observed.values()}
        if len(days) > 1 and self._mapping.date == "OBR-7":
            cause = "the OBXs are of several days; set 'date: OBX-14' in a mapping to read each as an exam"
            raise Fault(obr.where(7), cause)
        by_obx = bool(days) and (day is None or self._mapping.date == "OBX-14")
        if layout.misfit and status is not Status.WITHDRAWN:
            raise Misfit(layout.misfit.index, layout.misfit.field, layout.misfit, layout.misfit.code)

        values = table.column(5) or ("",) * table.count
        for index in layout.unknown:
            if status is not Status.WITHDRAWN and _A_LIST.match(values[index]):
                cause = "the code of this list of numbers is not mapped; map it or ignore it"
                raise Misfit(index, 3, cause, Error.TABLE_VALUE_NOT_FOUND)
        dated = tuple(observed.get(i, (day, None))[0] for i in range(table.count)) if len(days) > 1 else ()
        versions = []
        for part in self._parts(order, study, table, layout, dated):
            findings = Findings(part.eye, day, time, device=part.device or self._mapping.device)
            if by_obx:
                own = (observed[row.index] for row in part.rows if row.kind and row.index in observed)
                findings.day, findings.time = next(own, (day, time))
            versions.append(self._version(obr, study, status, part, values, findings))
        return versions

    def _observed(
        self, table: Observations, layout: Layout, zone: tzinfo | None, day: date | None
    ) -> dict[int, tuple[date, datetime | None]]:
        """Each measurement's OBX-14, unless OBR-7 dates them all."""
        stamps = table.column(14)
        if not stamps or (day and self._mapping.date == "OBR-7" and len(set(stamps) - {""}) < 2):
            return {}
        observed = {}
        for row in layout.rows:
            if row.kind and (text := component(stamps[row.index][:MAX_FIELD])):
                try:
                    observed[row.index] = moment(text, zone)
                except ValueError:
                    raise not_a_date(f"OBX^{table.first + row.index}^14", text) from None
        return observed

    def _stated_eye(self, index: int, raw: str) -> tuple[Eye, ...]:
        try:
            named = self._eyes(raw[:MAX_FIELD])
        except Unreadable as cause:
            raise Misfit(index, 5, cause) from None
        if not named and component(raw[:MAX_FIELD]):
            raise Misfit(index, 5, f"{raw[:60]!r} names no eye", Error.TABLE_VALUE_NOT_FOUND)
        return named

    def _order_eyes(self, order: Order, study: Study | None) -> tuple[Eye, ...]:
        """The eye that the order itself names; both where it says OU and nowhere names one."""
        obr = order.obr
        places = [(obr, 4, obr.raw(4), False)]
        for name, field, number in (*USUAL_SITES, *self._sites):
            for segment in (obr,) if name == "OBR" else (order.orc, *order.segments):
                if segment and field < len(segment.fields) and segment.fields[field] and segment.name == name:
                    mapped = (name, field, number) in self._sites
                    for raw in segment.raw(field).split("~"):
                        text = (
                            (raw + "^" * number).split("^")[number - 1].replace("&", "^") if number else raw
                        )
                        places.append((segment, field, text, mapped))
        eyes: tuple[Eye, ...] = (study.eye,) if study and study.eye else ()
        for segment, field, raw, mapped in places:
            try:
                named = self._eyes(raw, mapped)
            except Unreadable as cause:
                raise Fault(segment.where(field), cause) from None
            if len(named) == len(eyes) == 1 and named != eyes:
                raise Fault(segment.where(field), "the order names both the right and the left eye")
            if named and len(eyes) != 1:
                eyes = named
        return eyes

    def _version(
        self,
        obr: Segment,
        study: Study | None,
        status: Status,
        part: Part,
        values: tuple[str, ...],
        findings: Findings,
    ) -> Version:
        statuses = part.statuses
        if status is Status.WITHDRAWN or part.withdrawn or (part.all_gone and status is not Status.CORRECTED):
            return Version(Status.WITHDRAWN, None, _identity(findings, part, study))
        if not statuses.isdisjoint(CORRECTING | DELETING - {"X"}):
            status = Status.CORRECTED
        elif status is Status.FINAL and not statuses.isdisjoint(PROVISIONAL):
            status = Status.PRELIMINARY
        corrects = status is Status.CORRECTED and self._mapping.corrections == "changes"
        amends = corrects or not statuses.isdisjoint(CONFIRMING)

        study = study if part.is_field else None
        self._values.fill(findings, part, values, study)
        findings.strategy = findings.strategy or part.strategy or (study.strategy if study else None)
        if not amends:
            return Version(status, _exam(obr, part, findings), None)
        if findings.eye and findings.day and findings.measured:
            _exam(obr, part, findings)  # what can be checked without the earlier version
        elif corrects and not (findings.eye or findings.day or part.rows):
            raise Fault(obr.where(25), "the correction holds nothing that can be read")
        return Version(status, None, findings)


def _exam(obr: Segment, part: Part, findings: Findings) -> Exam:
    try:
        return findings.exam()
    except Misplaced as cause:
        raise Misfit((part.series[0].rows if part.series else part.lists)[0].index, 4, cause) from None
    except Misdated as cause:
        raise Fault(obr.where(7), cause) from None
    except Unreadable as cause:
        if findings.measured:
            raise Fault(obr.where(15), cause, Error.REQUIRED_FIELD_MISSING) from None
        empty = "the eye exam holds no measurement that can be read; map its codes, or ignore this study"
        raise Fault(obr.where(4), empty, Error.REQUIRED_FIELD_MISSING) from None


def _identity(findings: Findings, part: Part, study: Study | None) -> Findings:
    """Which exam a withdrawal means. An erased measure gives its kind, as an order may hold several kinds."""
    kinds = {row.kind for row in part.rows} | {study.kind if study else None}
    erased = [
        name for kind, name in (("field", "md"), ("oct", "rnfl_mean"), ("clinical", "iop")) if kind in kinds
    ]
    return Findings(
        findings.eye, findings.day, findings.time, erased=[] if "clinical" in kinds else erased[:1]
    )


def order_key(order: Order, application: str) -> str:
    """The sender's name for the order: the filler's number, or else the placer's, or else its time."""
    for segment, field in (order.obr, 3), (order.orc, 3), (order.obr, 2), (order.orc, 2):
        if segment and (number := segment.text(field)):
            return f"{segment.text(field, 2) or application}|{number}"
    return f"{application}|{order.obr.text(4)}@{order.obr.text(7)}"
