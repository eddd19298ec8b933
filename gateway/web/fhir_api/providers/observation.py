"""Observation: the exams as they now stand. They exist only in charts, so a search folds those it needs."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from gateway.formats.fhir import resources
from gateway.formats.fhir.observation import STATUSES, observation
from gateway.formats.fhir.terms import HL7, instant
from gateway.record.chart import Chart, ChartExam
from gateway.record.corrections import about
from gateway.store import charts, search
from gateway.store.search import Criterion, Key, Span
from gateway.terminology import codes
from gateway.web.fhir_api import search_values
from gateway.web.fhir_api.providers.base import Found, Page, Provider
from gateway.web.fhir_api.providers.results import EYE
from gateway.web.fhir_api.query import ID, OWN_IDENTIFIER, Parameter, Query, Site, coded, instants, of_patient
from gateway.web.fhir_api.responses import FhirError

# A search for something rare stops after this many visits, and its next link goes on from there.
MOST_VISITS = 2000
_MOST_PATIENTS = 500
_BY_PATIENT = ("id", "patient_id", "identifier")


def _study(field: str, table: dict[codes.Code, Any], text: str) -> Parameter:
    written = {meaning: codes.code_for(table, meaning) for meaning in table.values()}
    return coded(field, {(codes.URIS[c.system], c.code): meaning for meaning, c in written.items()}, text)


def _periods(text: str, site: Site) -> list[search_values.Period]:
    return [search_values.period(text, site.zone)]


class _Standing(NamedTuple):
    key: tuple[date, str, float, str]  # the visit that it is filed under, its time of day and its id
    chart: Chart
    entry: ChartExam
    updated: datetime


class Observations(Provider):
    kind = "Observation"
    profile = "eye-exam"
    includes: ClassVar = {"patient": "subject", "subject": "subject"}
    parameters: ClassVar = {
        "_id": ID,
        "_lastUpdated": Parameter("date", "updated", instants, "When its last message arrived"),
        "identifier": OWN_IDENTIFIER,
        **of_patient("patient", "subject"),
        "eye": EYE,
        "date": Parameter("date", "date", _periods, "The exam's date", sorts=date),
        "code": _study("kind", codes.STUDIES, "The kind of exam"),
        "method": _study("strategy", codes.STRATEGIES, "The test strategy"),
        "category": coded("category", {(f"{HL7}/observation-category", "exam"): "exam"}, "Always exam"),
        "status": coded(
            "status",
            {("http://hl7.org/fhir/observation-status", s): k for k, s in STATUSES.items()},
            "The status",
        ),
    }

    def search(self, site: Site, query: Query) -> Page:
        descending = bool(query.order) and query.order[0].descending
        after = query.after(date, str, float, str)
        matches: list[_Standing] = []
        resume = None
        for exams, resume in self._batches(site, query, descending, after):
            fresh = [e for e in exams if not after or (e.key < after if descending else e.key > after)]
            matches += sorted(fresh, key=lambda exam: exam.key, reverse=descending)
            if len(matches) > query.count:
                resume = matches[query.count - 1].key
                break
        return Page([_found(site, exam) for exam in matches[: query.count]], resume)

    def count(self, site: Site, query: Query) -> int:
        batches = list(self._batches(site, query, False, None))
        if batches and batches[-1][1]:
            raise FhirError(400, "too-costly", "Too many exams to count. Name a patient or a range of dates.")
        return sum(len(exams) for exams, _ in batches)

    def _batches(
        self, site: Site, query: Query, descending: bool, after: Key | None
    ) -> Iterator[tuple[list[_Standing], Key | None]]:
        """Matching exams, and with the last batch where to go on from, if the search was cut short."""
        patient_ids = _patients_named(site, query.criteria)
        if patient_ids is not None:
            yield _standing(site, patient_ids, query.criteria), None
            return
        size = min(max(query.count + 1, 100), MOST_VISITS)
        most = MOST_VISITS // size
        spans = {name: [c.values for c in query.criteria if c.field == name] for name in ("date", "updated")}
        since = _hull(spans["updated"]).low
        days = _hull([[span for period in periods for span in _near(period)] for periods in spans["date"]])
        batches = search.visits(site.db, days, since, descending, after and after[:2], size)
        for number, visits in enumerate(islice(batches, most), 1):
            wanted = set(visits)
            exams = _standing(site, {patient_id for _, patient_id in visits}, query.criteria)
            cut = number == most and len(visits) >= size
            past = (*visits[-1], -1e18 if descending else 1e18, "") if cut else None
            yield [exam for exam in exams if exam.key[:2] in wanted], past


def _patients_named(site: Site, criteria: list[Criterion]) -> set[str] | None:
    """Those whose charts hold every match, if the search names a few."""
    for field, named, negated in criteria:
        if field in _BY_PATIENT and not negated:
            if field != "identifier":
                return {id.partition("-")[0] for id in named}
            rows = search.registered(site.db, [Criterion(field, named)], [], None, _MOST_PATIENTS)
            if len(rows) < _MOST_PATIENTS:
                return {row.who.id for row in rows}
    return None


def _standing(site: Site, patient_ids: set[str], criteria: list[Criterion]) -> list[_Standing]:
    loaded = charts.load(site.db, patient_ids).values()
    entries = [(chart, entry) for chart in loaded for entry in chart.exams]
    received = search.received(site.db, {message for _, entry in entries for message in entry.messages})
    found = []
    for chart, entry in entries:
        exam = entry.exam
        filed = [report.patient for report in entry.reports if about(report).day == exam.day]
        moment = exam.time.timestamp() if exam.time else 0.0
        key = exam.day, min(filed or [chart.patient]).id, moment, entry.observation_id
        updated = max((received[m] for m in entry.messages if m in received), default=datetime.now(UTC))
        standing = _Standing(key, chart, entry, updated)
        if all(_matches(standing, criterion) != criterion.negated for criterion in criteria):
            found.append(standing)
    return found


def _matches(standing: _Standing, criterion: Criterion) -> bool:
    exam, who, wanted = standing.entry.exam, standing.chart.patient, criterion.values
    match criterion.field:
        case "id":
            return standing.entry.observation_id in wanted
        case "patient_id":
            return who.id in wanted
        case "identifier":
            return any(
                authority in (None, who.authority) and n in (None, who.number) for authority, n in wanted
            )
        case "updated":
            return any(span.holds(standing.updated) for span in wanted)
        case "date":
            return any(
                any(span.holds(exam.time) for span in period.instants())
                if period.timed and exam.time
                else any(span.holds(exam.day) for span in period.days())
                for period in wanted
            )
        case "status":
            return standing.entry.status in wanted
        case "category":
            return True
    return getattr(exam, criterion.field) in wanted


def _near(period: search_values.Period) -> Iterable[Span]:
    """The days that a matching exam may be filed under, whatever its offset."""
    slack = timedelta(2 if period.timed else 0)
    return [Span(low and low - slack, high and high + slack) for low, high in period.days()]


def _hull(conditions: Sequence[Sequence[Span]]) -> Span:
    """One span that covers all that meets every condition."""
    lows = [min(lows) for spans in conditions if None not in (lows := [span.low for span in spans])]
    highs = [max(highs) for spans in conditions if None not in (highs := [span.high for span in spans])]
    return Span(max(lows, default=None), min(highs, default=None))


def _found(site: Site, standing: _Standing) -> Found:
    entry, who = standing.entry, standing.chart.patient
    subject = resources.subject(who, site.authorities)
    resource = observation(entry.observation_id, entry.exam, entry.status, subject)
    resource["meta"]["lastUpdated"] = instant(standing.updated)
    return Found(resource, who.id)
