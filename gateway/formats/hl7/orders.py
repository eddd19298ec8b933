"""One OBR with its OBXs: from an order to the versions of its exams.

An order is read in three steps: what each OBX means (`obx_layout`), which exams the OBXs make (`obx_groups`,
`exam_plans`), and their numbers (`obx_values`). The first two are cached, since a sender repeats a few
layouts all day, so they must never depend on a measurement. One fault refuses the whole order.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, tzinfo
from functools import lru_cache

from gateway.formats.hl7.errors import Error, Fault, ObxFault, Skipped
from gateway.formats.hl7.exam_plans import ExamPlan, Planner
from gateway.formats.hl7.mapping import IGNORE, Mapping
from gateway.formats.hl7.message import MAX_FIELD, Order, Segment, component
from gateway.formats.hl7.obx_cache import CACHE_SIZE, ObxLayoutCache, OrderResults
from gateway.formats.hl7.obx_groups import ObxGroup
from gateway.formats.hl7.obx_layout import ObxLayout
from gateway.formats.hl7.obx_values import ValueReader
from gateway.formats.hl7.times import moment, moment_at, not_a_date
from gateway.formats.hl7.vocabulary import ASSESSMENT, Vocabulary
from gateway.record.facts import Status
from gateway.record.findings import EARLIEST_EXAM, Findings, Inconsistent, Misdated, Misplaced, Unreadable
from gateway.terminology import hints
from ml.clinical.exams import Exam, Eye

# An ExamReport's status, exam and patch.
Version = tuple[Status, Exam | None, Findings | None]
_Moment = tuple[date | None, datetime | None]

_CLOCK = re.compile(r"[0-9]{8}([0-9]{2,6})")
_A_LIST = re.compile(r"(?:[-<0-9.]{0,8}[\^~,; ]){40}")


class OrderReader:
    """Reads the orders of the senders that share one mapping."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping
        self._vocabulary = vocabulary = Vocabulary(mapping)
        self._planner = Planner(mapping, vocabulary)
        self._values = ValueReader(mapping.points)
        self._study = lru_cache(maxsize=CACHE_SIZE)(vocabulary.study)
        self.layouts = ObxLayoutCache(mapping, vocabulary)
        self._plans: dict[tuple[ObxLayout, tuple[object, ...]], list[ExamPlan]] = {}

    def read(self, order: Order, zone: tzinfo | None) -> list[Version]:
        """Raises Skipped or a Fault."""
        obr = order.obr
        study = self._study(obr.raw(4))
        if study and study.kind == IGNORE:
            ours = obr.text(4) == ASSESSMENT.code
            raise Skipped("it is Isopter's own result" if ours else "the mapping ignores this study")
        results = self.layouts.read(order)
        layout, values = results.layout, results.values
        if not (study or layout.about_eyes):
            raise Skipped("it is not about eyes")
        try:
            when = moment_at(obr, 7, zone)
            observed, days = self._observed(obr, results, zone, when)
            key = layout, (*self._planner.cache_key(order, results), days)
            plans = self._plans.get(key)
            if plans is None:
                plans = self._planner.plans(order, study, results, days)
                if len(self._plans) >= CACHE_SIZE:
                    self._plans = {}
                if results.cacheable:
                    self._plans[key] = plans
            for index in layout.unknown:
                if _A_LIST.match(values[index]) and plans[0].status is not Status.WITHDRAWN:
                    cause = "the code of this list of numbers is not mapped; map or ignore it"
                    raise ObxFault(index, 3, cause, Error.TABLE_VALUE_NOT_FOUND)
            versions = [
                self._version(obr, plan, values, _when(plan.group, observed, when) if observed else when)
                for plan in plans
            ]
            for index, title in layout.titles.items():
                _check_unread(index, title, values[index], plans, versions)
            return versions
        except ObxFault as fault:
            occurrence = order.segments[0].first_obx + fault.index
            raise Fault(f"OBX^{occurrence}^{fault.field}", fault, fault.code) from None

    def clock(self, order: Order) -> str:
        digits = _CLOCK.match(order.obr.raw(7)) if self._mapping.date == "OBR-7" else None
        return digits[1].ljust(6, "0") if digits else ""

    def subject(self, order: Order, zone: tzinfo | None) -> tuple[Eye | None, date | None]:
        """An unreadable order's eye and day where they are certain, so that only that exam clears it."""
        eye = day = None
        with suppress(Unreadable):
            day = moment_at(order.obr, 7, zone)[0] if self._mapping.date == "OBR-7" else None
        with suppress(Unreadable):
            groups = self._planner.groups(order, self._study(order.obr.raw(4)), self.layouts.read(order), ())
            eye = groups[0].eye if len(groups) == 1 else None
        return eye, day if day and EARLIEST_EXAM <= day <= date.today() else None

    def _observed(
        self, obr: Segment, results: OrderResults, zone: tzinfo | None, ordered: _Moment
    ) -> tuple[dict[int, _Moment], tuple[date | None, ...]]:
        """Each measurement's OBX-14, unless OBR-7 dates them all; and every OBX's day, if they differ."""
        stamps = results.times
        by_order = ordered[0] is not None and self._mapping.date == "OBR-7"
        if not stamps or (by_order and len({stamp[:8] for stamp in set(stamps)} - {""}) < 2):
            return {}, ()
        moments: dict[str, _Moment] = {}
        observed = {}
        for row in results.layout.rows:
            if row.kind and (raw := stamps[row.index]):
                if raw not in moments:
                    text = component(raw[:MAX_FIELD])
                    try:
                        moments[raw] = moment(text, zone) if text else ordered
                    except ValueError:
                        raise ObxFault(row.index, 14, not_a_date(text)) from None
                observed[row.index] = moments[raw]
        if len({day for day, _ in moments.values()}) < 2:
            return ({} if by_order else observed), ()
        if self._mapping.date == "OBR-7":
            cause = "the OBXs are of several days; set 'date: OBX-14' in a mapping to read each as an exam"
            raise Fault(obr.where(7), cause)
        return observed, tuple(observed.get(index, ordered)[0] for index in range(len(stamps)))

    def _version(self, obr: Segment, plan: ExamPlan, values: Sequence[str], when: _Moment) -> Version:
        group = plan.group
        findings = Findings(group.eye, *when)
        findings.pattern, findings.strategy, findings.device = plan.pattern, plan.strategy, plan.device
        if plan.size and plan.status is not Status.WITHDRAWN:
            findings.state("stimulus_size", float(plan.size))
        if not plan.amends:
            self._values.fill(findings, group, values)
            return plan.status, _exam(obr, group, findings), None
        findings.erased += plan.erased
        if plan.status is not Status.WITHDRAWN:
            self._values.fill(findings, group, values)
            if findings.eye and findings.day and findings.measured:
                _exam(obr, group, findings)  # what can be checked without the earlier version
            elif not (findings.eye or findings.day or group.rows):
                raise Fault(obr.where(25), "the correction holds nothing that can be read")
        return plan.status, None, findings


def _when(group: ObxGroup, observed: dict[int, _Moment], ordered: _Moment) -> _Moment:
    return next((observed[row.index] for row in group.rows if row.index in observed), ordered)


def _check_unread(
    index: int, title: str, raw: str, plans: Sequence[ExamPlan], versions: list[Version]
) -> None:
    text = raw[:100].replace("^", " ").strip()
    try:
        for plan, (_, exam, _) in zip(plans, versions, strict=True) if hints.may_matter(title, text) else ():
            if exam:
                hints.check_unread(exam, title, text, bool(plan.pattern))
    except Unreadable as cause:
        raise ObxFault(index, 3, f"{cause}; map or ignore it", Error.TABLE_VALUE_NOT_FOUND) from None


def _exam(obr: Segment, group: ObxGroup, findings: Findings) -> Exam:
    try:
        return findings.exam()
    except Misplaced as cause:
        raise ObxFault((group.series[0].rows if group.series else group.lists)[0].index, 4, cause) from None
    except Inconsistent as cause:
        signed = [row for row in group.rows if row.meaning.name in ("md", "total_deviation")]
        raise ObxFault(signed[0].index, 5, cause) from None
    except Misdated as cause:
        raise Fault(obr.where(7), cause) from None
    except Unreadable as cause:
        if findings.measured:
            raise Fault(obr.where(15), cause, Error.REQUIRED_FIELD_MISSING) from None
        empty = "the eye exam holds no measurement that can be read; map its codes, or ignore this study"
        raise Fault(obr.where(4), empty, Error.REQUIRED_FIELD_MISSING) from None


def order_key(order: Order, application: str) -> str:
    """The sender's name for the order: the filler's number, or else the placer's, or else its time."""
    for segment, field in (order.obr, 3), (order.orc, 3), (order.obr, 2), (order.orc, 2):
        if segment and (number := segment.text(field)):
            return f"{segment.text(field, 2) or application}|{number}"
    return f"{application}|{order.obr.text(4)}@{order.obr.text(7)}"
