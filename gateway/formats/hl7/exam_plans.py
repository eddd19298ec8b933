"""An exam's plan: its OBXs, status, pattern, strategy and device, which is all but its numbers and dates.

- Plans are cached and shared between messages. Whatever `Planner.plans` reads of an order must be in
  `Planner.cache_key`, and a plan never changes once it is returned.
- A withdrawal stands even if its codes or its pattern cannot be read.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date

from msgspec import Struct

from gateway.formats.hl7.errors import Error, Fault, ObxFault, Skipped
from gateway.formats.hl7.mapping import Mapping, Study
from gateway.formats.hl7.message import MAX_FIELD, Order, component
from gateway.formats.hl7.obx_cache import OrderResults
from gateway.formats.hl7.obx_groups import ObxGroup, group_by_exam
from gateway.formats.hl7.obx_layout import CONFIRMING, CORRECTING, PROVISIONAL
from gateway.formats.hl7.vocabulary import Vocabulary
from gateway.record.facts import Status
from gateway.record.findings import Findings, Unreadable, leading_strategy, under_title
from ml.clinical.exams import MAIN_MEASURES, Eye, Kind, Strategy
from ml.clinical.grids import Pattern

# Besides OBR-4: the body site and its modifier, and the supplemental service information.
USUAL_SITES = (("OBR", 15, 4), ("OBR", 15, 5), ("OBR", 46, None), ("OBR", 47, None))
# OBR-25, table 0123.
_AWAITED = frozenset("OISNYZ")
_STATUSES = {
    **dict.fromkeys(("F", ""), Status.FINAL),
    **dict.fromkeys((*"PRA", *_AWAITED), Status.PRELIMINARY),
    **dict.fromkeys("CM", Status.CORRECTED),
    **dict.fromkeys("XDW", Status.WITHDRAWN),  # D and W are not in the table, but are sent
}
_CANCELLATIONS = ("CA", "CR", "OC")  # ORC-1


class ExamPlan(Struct):
    group: ObxGroup
    status: Status
    amends: bool = False  # it is laid over the exam's earlier version
    pattern: Pattern | None = None
    strategy: Strategy | None = None
    size: float | None = None  # of the stimulus, where only the test's name gives it
    device: str | None = None
    erased: tuple[str, ...] = ()


class Planner:
    def __init__(self, mapping: Mapping, vocabulary: Vocabulary) -> None:
        self._mapping, self._vocabulary = mapping, vocabulary
        self._sites = [site for site in mapping.eye.fields if site[0] != "OBX"]

    def cache_key(self, order: Order, results: OrderResults) -> tuple[object, ...]:
        """All that `plans` reads besides the layout and the days."""
        fields = order.obr.fields
        return (
            len(fields),
            *fields[4:5],
            *fields[15:16],
            *fields[25:26],
            *fields[46:48],
            order.orc and order.orc.raw(1),
            *[results.values[index] for index in results.layout.descriptors],
            *[
                (name, field, segment.raw(field))
                for name, field, _ in self._sites
                for segment in order.named(name)
            ],
        )

    def plans(
        self, order: Order, study: Study | None, results: OrderResults, days: tuple[date | None, ...]
    ) -> list[ExamPlan]:
        """`days` has one for each OBX, where they differ."""
        obr, layout = order.obr, results.layout
        stated = obr.text(25).upper()
        if stated not in _STATUSES:
            raise Fault(obr.where(25), f"{stated[:40]!r} is not a result status", Error.TABLE_VALUE_NOT_FOUND)
        cancelled = order.orc is not None and order.orc.text(1) in _CANCELLATIONS
        status = Status.WITHDRAWN if cancelled else _STATUSES[stated]
        if status is not Status.WITHDRAWN:
            if fault := layout.fault:
                raise ObxFault(fault.index, fault.field, fault, fault.code)
            if (stated in _AWAITED or layout.awaited) and not any(row.kind for row in layout.rows):
                raise Skipped("it has no result yet")
        groups = self.groups(order, study, results, days)
        return [self._plan(group, status, study, results.values) for group in groups]

    def groups(
        self, order: Order, study: Study | None, results: OrderResults, days: tuple[date | None, ...]
    ) -> list[ObxGroup]:
        rows = results.layout.rows
        stated = {
            row.index: self._stated_eyes(row.index, results.values[row.index][:MAX_FIELD])
            for row in rows
            if row.meaning.name == "eye"
        }
        return group_by_exam(rows, self._mapping.eye.grouping, self._order_eyes(order, study), stated, days)

    def _plan(self, group: ObxGroup, status: Status, study: Study | None, values: Sequence[str]) -> ExamPlan:
        emptied = group.all_deleted and status is not Status.CORRECTED
        if status is Status.WITHDRAWN or group.withdrawn or emptied:
            kinds = {str(row.kind) for row in group.rows if row.kind} or {study.kind if study else ""}
            # An order may hold a field and a scan. The erased measure, such as MD, says which is withdrawn.
            main = [name for kind, name in MAIN_MEASURES.items() if kind in kinds]
            plan = ExamPlan(group, Status.WITHDRAWN, amends=True, erased=tuple(main[:1]))
            # One order may hold a 24-2 and a 10-2. A pattern that cannot be read must not stop a withdrawal.
            with suppress(Unreadable):
                self._words(plan, values)
            return plan
        if group.statuses & (CORRECTING | {"D", "W"}):
            status = Status.CORRECTED
        elif status is Status.FINAL and group.statuses & PROVISIONAL:
            status = Status.PRELIMINARY
        changes = status is Status.CORRECTED and self._mapping.corrections == "changes"
        plan = ExamPlan(group, status, amends=changes or bool(group.statuses & CONFIRMING))
        self._words(plan, values)
        devices = (row.device for row in group.rows if row.device)
        plan.device = plan.device or next(devices, self._mapping.device)
        methods = {row.method: None for row in group.rows if any(row.method)}
        plan.strategy = leading_strategy([plan.strategy, *(method.strategy for method in methods)])
        plan.size = plan.size or next((method.size for method in methods if method.size), None)
        placed = any(series.places for series in group.series)
        if not (plan.pattern or placed):
            plan.pattern = next((method.pattern for method in methods if method.pattern), None)
        # What was ordered counts only where neither an OBX nor the points' own places say what was done.
        if study and any(row.kind is Kind.FIELD for row in group.rows):
            plan.strategy = under_title(plan.strategy, None if plan.amends else study.strategy)
            plan.pattern = plan.pattern or (None if placed else study.pattern)
            if not (plan.amends or any(row.meaning.name == "stimulus_size" for row in group.measures)):
                plan.size = plan.size or study.stimulus_size
        return plan

    def _words(self, plan: ExamPlan, values: Sequence[str]) -> None:
        said = Findings()
        for row in plan.group.descriptors:
            name, raw = row.meaning.name, values[row.index][:MAX_FIELD]
            try:
                if name == "device":
                    plan.device = (component(raw, 2) or component(raw))[:200] or plan.device
                else:
                    said.state_test(getattr(self._vocabulary, name)(raw))
                    plan.pattern, plan.strategy = said.pattern, said.strategy
                    plan.size = said.values.get("stimulus_size")
            except Unreadable as cause:
                raise ObxFault(row.index, 5, cause, Error.TABLE_VALUE_NOT_FOUND) from None

    def _stated_eyes(self, index: int, raw: str) -> tuple[Eye, ...]:
        try:
            named = self._vocabulary.eyes(raw)
        except Unreadable as cause:
            raise ObxFault(index, 5, cause) from None
        if not named and component(raw):
            raise ObxFault(index, 5, f"{raw[:60]!r} names no eye", Error.TABLE_VALUE_NOT_FOUND)
        return named

    def _order_eyes(self, order: Order, study: Study | None) -> tuple[Eye, ...]:
        """The eye that the order itself names; both where it says OU and nowhere names one."""
        places = [(order.obr, 4, order.obr.raw(4), False)]
        for name, field, number in (*USUAL_SITES, *self._sites):
            for segment in order.named(name):
                for raw in segment.raw(field).split("~"):
                    text = (raw + "^" * number).split("^")[number - 1].replace("&", "^") if number else raw
                    places.append((segment, field, text, (name, field, number) in self._sites))
        eyes: tuple[Eye, ...] = (study.eye,) if study and study.eye else ()
        for segment, field, raw, mapped in places:
            try:
                named = self._vocabulary.eyes(raw, mapped)
            except Unreadable as cause:
                raise Fault(segment.where(field), cause) from None
            if len(named) == len(eyes) == 1 and named != eyes:
                raise Fault(segment.where(field), "the order names both the right and the left eye")
            if named and len(eyes) != 1:
                eyes = named
        return eyes
