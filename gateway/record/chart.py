"""A patient's chart: a pure function of their facts, shared by the workers, the API and `assess`.

- Each fact goes to the identifier that survives all merges. A retired identifier's chart only points there.
- A correction filed under another patient takes its exam off the first patient's chart.
- Corrections are applied before duplicates are removed.
- A chart is incomplete while an exam is unread, or a correction could not be applied.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.record.corrections import ChartExam, about, current_exams, moves
from gateway.record.deduplication import deduplicate
from gateway.record.facts import (
    Baseline,
    Decision,
    Demographics,
    ExamReport,
    Exclusion,
    Fact,
    Merge,
    Procedure,
    Review,
    Status,
    Unmerge,
    Unread,
)
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Eye, History, Surgery

__all__ = ["Chart", "ChartExam", "fold"]

F = TypeVar("F", bound=Fact | Decision)


class Chart(Struct):
    patient: PatientId
    person: Person = Person()
    merged_into: PatientId | None = None  # if so, the exams are on that patient's chart
    aliases: list[PatientId] = []  # the identifiers merged into this one
    exams: list[ChartExam] = []  # both eyes, oldest first
    surgeries: list[Surgery] = []
    decisions: list[Decision] = []  # oldest first, those since undone included
    unread: list[Unread] = []
    incomplete: bool = False
    birth_date_conflict: bool = False

    @property
    def id(self) -> str:
        return self.patient.id

    def exam(self, observation_id: str) -> ChartExam | None:
        return next((e for e in self.exams if observation_id in (e.observation_id, *e.other_ids)), None)

    def exclusions(self) -> dict[str, Exclusion]:
        """By Exam.id. A decision about any duplicate of an exam holds for the exam."""
        made = _only(Exclusion, self.decisions)
        if not made:
            return {}
        ids = {
            copy.rpartition("-")[2]: e.exam.id
            for e in self.exams
            for copy in (e.observation_id, *e.other_ids)
        }
        latest = {ids[exclusion.exam]: exclusion for exclusion in made if exclusion.exam in ids}
        return {exam: exclusion for exam, exclusion in latest.items() if not exclusion.undone}

    def baseline(self, eye: Eye) -> Baseline | None:
        return _in_force([baseline for baseline in _only(Baseline, self.decisions) if baseline.eye is eye])

    def review(self, eye: Eye) -> Review | None:
        return _in_force([review for review in _only(Review, self.decisions) if review.eye is eye])

    def history(self, eye: Eye) -> History | None:
        exams = tuple([e.exam for e in self.exams if e.exam.eye is eye])
        if not exams:
            return None
        excluded, baseline = self.exclusions(), self.baseline(eye)
        return History(
            eye=eye,
            exams=exams,
            birth_date=self.person.birth_date,
            sex=self.person.sex,
            fellow=tuple(e.exam for e in self.exams if e.exam.eye is not eye and e.exam.id not in excluded),
            excluded=frozenset(exam.id for exam in exams if exam.id in excluded),
            baseline=baseline.day if baseline else None,
            surgeries=tuple(surgery for surgery in self.surgeries if surgery.eye is eye),
            incomplete=self.incomplete,
            birth_date_conflict=self.birth_date_conflict,
        )

    def histories(self) -> list[History]:
        return [history for eye in Eye if (history := self.history(eye))]


def fold(facts: Iterable[Fact]) -> dict[PatientId, Chart]:
    """A chart for each identifier that the facts name, retired ones included."""
    facts = list(facts)
    merges = _only(Merge, facts)
    survivor = _survivors(merges, _only(Unmerge, facts))
    corrections = defaultdict(list)
    for report in _only(ExamReport, facts):
        if report.status is Status.CORRECTED:
            corrections[report.key].append(report)

    owned: dict[PatientId, list[Fact]] = defaultdict(list, {merge.into: [] for merge in merges})
    for fact in facts:
        owner = survivor.get(fact.patient, fact.patient)
        mine = owned[owner]
        if not (
            isinstance(fact, ExamReport)
            and fact.key in corrections
            and any(
                survivor.get(c.patient, c.patient) != owner and moves(c, fact) for c in corrections[fact.key]
            )
        ):
            mine.append(fact)

    charts = {patient: _chart(patient, mine) for patient, mine in owned.items() if patient not in survivor}
    for retired, into in sorted(survivor.items()):
        charts[into].aliases.append(retired)
        charts[retired] = Chart(retired, charts[into].person, merged_into=into)
    return charts


def _survivors(merges: Iterable[Merge], unmerges: Iterable[Unmerge]) -> dict[PatientId, PatientId]:
    """Each retired identifier, and the one at the end of its chain."""
    latest = {(u.patient, u.into): u for u in sorted(unmerges, key=lambda unmerge: unmerge.at)}
    into: dict[PatientId, PatientId] = {}

    def end(patient: PatientId) -> PatientId:
        while patient in into:
            patient = into[patient]
        return patient

    # Newest first: a later merge of the same number wins, and an earlier one that would close a loop is void.
    for merge in sorted(merges, key=lambda m: (m.at, m.patient, m.into), reverse=True):
        unmerge = latest.get((merge.patient, merge.into))
        cancelled = unmerge is not None and not unmerge.undone
        if not cancelled and merge.patient not in into and end(merge.into) != merge.patient:
            into[merge.patient] = merge.into
    return {patient: end(patient) for patient in into}


def _only(kind: type[F], facts: Iterable[Fact | Decision]) -> list[F]:
    return [fact for fact in facts if isinstance(fact, kind)]


def _in_force(decisions: list[F]) -> F | None:
    return decisions[-1] if decisions and not getattr(decisions[-1], "undone", False) else None


def _chart(patient: PatientId, facts: list[Fact]) -> Chart:
    reports = _only(ExamReport, facts)
    exams, complete = current_exams(reports)
    exams = deduplicate(exams)
    unread = [u for u in _only(Unread, facts) if not any(_clears(report, u) for report in reports)]
    # A withdrawn report may have been about someone else, so its details do not count.
    standing: list[Fact] = [report for exam in exams for report in exam.reports]
    person, conflict = _person(patient, [*standing, *_only(Demographics, facts)] or facts)
    born = None if person.birth_date_estimated else person.birth_date
    return Chart(
        patient,
        person,
        exams=exams,
        surgeries=_surgeries(_only(Procedure, facts)),
        decisions=sorted(_only(Decision, facts), key=lambda decision: decision.at),
        unread=unread,
        incomplete=bool(unread) or not complete,
        birth_date_conflict=conflict or bool(born and exams and exams[0].exam.day < born),
    )


def _clears(report: ExamReport, unread: Unread) -> bool:
    said = about(report)
    # The key of a FHIR result with no id ends in "#" and a hash of its values, which an unread one lacks.
    later = report.at > unread.at or (report.at == unread.at and report.message != unread.message)
    return (
        unread.key in (report.key, report.key.partition("#")[0])
        and later
        and unread.eye in (None, said.eye)
        and unread.day in (None, said.day)
    )


def _surgeries(procedures: list[Procedure]) -> list[Surgery]:
    ordered = sorted(procedures, key=lambda p: (p.at, p.withdrawn, p.surgery.day, p.surgery.name))
    latest = {(p.key, p.surgery.eye, p.surgery.operation): p for p in ordered}
    once = {
        (p.surgery.day, p.surgery.eye, p.surgery.operation): p.surgery
        for p in latest.values()
        if not p.withdrawn
    }
    return [once[key] for key in sorted(once)]


def _after_erasures(patient: PatientId, said: list[tuple[Fact, Person]]) -> list[tuple[Fact, Person]]:
    """Without the details that a later message deleted. A result cannot overrule the patient index."""
    erasures = [(fact, person.erased) for fact, person in said if person.erased and fact.patient == patient]
    kept = []
    for fact, person in said:
        gone = {
            name: None
            for later, names in erasures
            if later.at > fact.at and (isinstance(later, Demographics) or not isinstance(fact, Demographics))
            for name in names
        }
        kept.append((fact, replace(person, erased=(), **gone)))
    return kept


def _person(patient: PatientId, facts: list[Fact]) -> tuple[Person, bool]:
    """The patient's details, and whether birth dates contradict each other."""
    said = [(fact, fact.person) for fact in facts if fact.person]
    if any(person.erased for _, person in said):
        said = _after_erasures(patient, said)
    people = {person for _, person in said}
    if len(people) <= 1:
        return (people.pop() if people else Person()), False
    # The last word goes to the surviving identifier, then to the patient index, then to the newest.
    said.sort(
        key=lambda pair: (
            pair[0].patient == patient,
            isinstance(pair[0], Demographics),
            pair[0].at,
            repr(pair[1]),
        )
    )
    newest = [person for _, person in reversed(said)]
    named = next((person for person in newest if person.family or person.given), Person())

    births = [
        (fact, person.birth_date)
        for fact, person in said
        if person.birth_date and not person.birth_date_estimated
    ]
    birth_date: date | None
    if registered := [(fact, born) for fact, born in births if isinstance(fact, Demographics)]:
        # An update from the patient index settles whatever was sent before it.
        update, birth_date = registered[-1]
        conflict = any(born != birth_date and fact.at > update.at for fact, born in births)
    elif births:
        counts = Counter(born for _, born in births)
        birth_date, conflict = counts.most_common(1)[0][0], len(counts) > 1
    else:
        estimates = sorted(person.birth_date for person in people if person.birth_date)
        birth_date, conflict = (estimates[len(estimates) // 2] if estimates else None), False
    return Person(
        family=named.family,
        given=named.given,
        birth_date=birth_date,
        birth_date_estimated=birth_date is not None and not births,
        sex=next((person.sex for person in newest if person.sex), None),
        deceased=next((person.deceased for person in newest if person.deceased is not None), None),
    ), conflict
