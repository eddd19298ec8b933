"""The body of a message: its patients, and the orders, updates, merges and operations of each."""

from datetime import UTC, datetime, tzinfo

from gateway.formats.hl7.errors import Error, Fault, Skipped
from gateway.formats.hl7.message import Message, Order, Segment
from gateway.formats.hl7.orders import OrderReader, order_key
from gateway.formats.hl7.patients import Patients, deceased, person_of, surgeries
from gateway.formats.hl7.times import moment_at
from gateway.record.facts import UNDATED, Demographics, ExamReport, Fact, Merge, Procedure, Unread
from gateway.record.messages import Problem

RESULTS = ("ORU", "OUL", "ORI")
_UPDATES = ("A08", "A28", "A31")
_MERGES = ("A18", "A30", "A34", "A36", "A40", "A47")
_NO_OBR = Segment(["OBR"])


def unread(facts: list[Fact]) -> list[Fact]:
    """For a message that cannot be trusted: a mark on the chart of each patient with an exam in it."""
    exams = [fact for fact in facts if isinstance(fact, ExamReport | Unread)]
    return [Unread(patient=exam.patient, at=exam.at, key=exam.key) for exam in exams]


def by_patient(message: Message) -> list[tuple[Segment | None, list[Segment]]]:
    """Each PID, with the segments up to the next."""
    groups: list[tuple[Segment | None, list[Segment]]] = [(None, [])]
    for segment in message.segments:
        if segment.fields[0] == "PID":
            groups.append((segment, []))
        groups[-1][1].append(segment)
    return groups


def orders_in(segments: list[Segment]) -> list[Order]:
    """Each OBR with what follows it. OBXs that no OBR heads make an order too, so that none is lost."""
    found: list[Order] = []
    orc = None
    for segment in segments:
        name = segment.fields[0]
        if name == "OBR" or (segment.run and not found):
            found.append(Order(segment if name == "OBR" else _NO_OBR, orc, [segment]))
            orc = None
        elif found:
            found[-1].segments.append(segment)
        if name == "ORC":
            orc = segment
    return found


class EventReader:
    """The facts of one message. A fault in one order or patient leaves the others standing."""

    def __init__(
        self, message: Message, orders: OrderReader, patients: Patients, zone: tzinfo | None, application: str
    ) -> None:
        self.facts: list[Fact] = []
        self.problems: list[Problem] = []
        self.skipped = ""
        self._message, self._orders, self._patients, self._zone = message, orders, patients, zone
        self._application, header = application, message.segments[0]
        self._at: datetime = UNDATED
        try:
            day, time = moment_at(header, 7, None)
        except Fault as fault:
            message.fault = message.fault or fault
            return
        if time:
            self._at, self._zone = time, zone or time.tzinfo
        elif day:
            midnight = datetime(day.year, day.month, day.day, tzinfo=UTC)
            self._at = moment_at(header, 7, zone or UTC)[1] or midnight

    def read(self, kind: str, event: str) -> None:
        for pid, segments in by_patient(self._message):
            try:
                if kind in RESULTS:
                    for order in orders_in(segments):
                        self._order(pid, order)
                elif kind == "ADT" and pid:
                    self._update(pid, segments, event or self._event())
                for segment in segments:
                    if segment.fields[0] == "PR1" and pid:
                        self._procedure(pid, segment)
            except Fault as fault:
                self.problems.append(fault.problem)
        if kind == "ADT" and event in _MERGES and not any(s.name == "PID" for s in self._message.segments):
            self.problems.append(Problem("PID^1", "the merge has no PID", Error.SEGMENT_SEQUENCE_ERROR))

    def _event(self) -> str:
        return next((segment.text(1) for segment in self._message.segments if segment.name == "EVN"), "")

    def _order(self, pid: Segment | None, order: Order) -> None:
        fault, versions = None, []
        try:
            versions = self._orders.read(order, self._zone)
        except Skipped as why:
            self.skipped = self.skipped or f"order {order.obr.occurrence}: {why}"
            return
        except Fault as cause:
            fault = cause
        if pid is None:
            raise Fault("PID^1", "no PID comes before the eye exam", Error.SEGMENT_SEQUENCE_ERROR)
        patient, key = self._patients.identify(pid), order_key(order, self._application)
        try:
            if fault:
                raise fault
            person, reported = person_of(pid), moment_at(order.obr, 22, self._zone or UTC)[1]
            for _, exam, _ in versions:
                if exam and person.birth_date and exam.day.year < person.birth_date.year:
                    raise Fault(order.obr.where(7), f"the exam's date, {exam.day}, is before the birth")
            for status, exam, patch in versions:
                self.facts.append(
                    ExamReport(
                        patient=patient,
                        at=self._at,
                        person=person,
                        key=key,
                        status=status,
                        exam=exam,
                        patch=patch,
                        reported=reported,
                        clock=self._orders.clock(order),
                    )
                )
        except Fault as cause:
            self.problems.append(cause.problem)
            eye, day = self._orders.subject(order, self._zone)
            self.facts.append(Unread(patient=patient, at=self._at, key=key, eye=eye, day=day))

    def _update(self, pid: Segment, segments: list[Segment], event: str) -> None:
        if event in _MERGES:
            priors = [segment for segment in segments if segment.name == "MRG"]
            if not priors:
                raise Fault("MRG^1", "the merge has no MRG", Error.SEGMENT_SEQUENCE_ERROR)
            pairs = [pair for mrg in priors for pair in self._patients.merged(pid, mrg)]
            self.facts += [Merge(patient=old, at=self._at, into=new) for old, new in pairs]
            self.skipped = "the merge changes no patient number"
        elif event in _UPDATES or deceased(pid):
            patient = self._patients.identify(pid)
            self.facts.append(Demographics(patient=patient, at=self._at, person=person_of(pid)))
        else:
            self.skipped = f"the event {event[:20]} changes nothing that Isopter keeps"

    def _procedure(self, pid: Segment, pr1: Segment) -> None:
        for surgery in surgeries(pr1, self._zone):
            patient = self._patients.identify(pid)
            key = f"{self._application}|{pr1.text(19) or surgery.day}"
            deleted = pr1.text(20) == "D"
            self.facts.append(
                Procedure(patient=patient, at=self._at, key=key, surgery=surgery, withdrawn=deleted)
            )
