"""A row that was changed and imported again takes the place of the earlier one.

Rows carry no time of their own to say which is the later. So a changed row is stamped, in its stored body,
with the time of its import, and a replay in any order comes to the same chart.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from gateway.formats.adapter import Reader
from gateway.formats.tables.reader import Row, decode, encode
from gateway.record.exam_matching import is_retest
from gateway.record.facts import ExamReport, Unread
from gateway.record.findings import Findings, Layer
from gateway.record.identity import Person
from gateway.record.messages import Arrival, Format
from ml.clinical.exams import Exam


class Revisions:
    def __init__(self, reader: Reader, now: datetime, stored: Iterable[ExamReport] = ()) -> None:
        self._reader = reader
        self._now = now
        self._versions: dict[str, list[ExamReport]] = defaultdict(list)
        for report in stored:
            self._versions[report.key].append(report)
        self.revised = 0

    def admit(self, arrival: Arrival) -> Arrival | None:
        """The arrival as it should be stored, or None for a row that says nothing new."""
        report = row_report(arrival)
        if report is None:
            return arrival
        earlier = self._versions[report.key]
        if earlier:
            row = decode(arrival.body)
            insists = row.cells.get("exam_status", "").lower() == "corrected"
            if not (insists or row.repeat) and all(is_retest(_exam(report), _exam(one)) for one in earlier):
                # As if both tests had been in one table.
                row.repeat = True
                return self._reread(row, arrival)
            # An older file, imported again, must not undo a correction. A row that calls itself one may.
            rivals = [max(earlier, key=lambda version: version.at)] if insists else earlier
            if any(_repeats(report, version) for version in rivals):
                return None
            row.revised = max(self._now, *(version.at + timedelta(microseconds=1) for version in earlier))
            row.partial = not all(_covers(row, _exam(version)) for version in earlier)
            arrival = self._reread(row, arrival)
            self.revised += 1
        earlier.append(row_report(arrival) or report)
        return arrival

    def _reread(self, row: Row, arrival: Arrival) -> Arrival:
        body = encode(row)
        return Arrival(Format.TABLE, body, self._reader.read(body), arrival.origin)


def row_report(arrival: Arrival) -> ExamReport | None:
    facts = arrival.reading.facts
    return facts[0] if arrival.format is Format.TABLE and facts and isinstance(facts[0], ExamReport) else None


def mends(arrival: Arrival, held: Arrival, new: bool) -> bool:
    """Whether a row that was read is a held row of the same patient, put right."""
    report, (unread, *_) = row_report(arrival), held.reading.facts
    if report and isinstance(unread, Unread | ExamReport) and unread.key == report.key:
        return True
    # With its eye, date or pattern at fault, the held row is known only by its other cells.
    faulty = {problem.where.removeprefix("column ") for problem in held.reading.problems}
    return new and _cells(decode(arrival.body), faulty) == _cells(decode(held.body), faulty)


def _cells(row: Row, but: set[str]) -> dict[str, float | str]:
    return {name: value for name, value in row.values().items() if name not in but}


def _exam(report: ExamReport) -> Exam:
    return report.exam or (report.patch or Findings()).exam()


def _repeats(report: ExamReport, earlier: ExamReport) -> bool:
    mine, theirs = report.person or Person(), earlier.person or Person()
    # Files that start at different visits estimate a birth date a little differently from whole years of age.
    estimated = mine.birth_date_estimated and theirs.birth_date_estimated
    born, earlier_born = mine.birth_date, theirs.birth_date
    if estimated and born and earlier_born and abs(born - earlier_born).days <= 366:
        mine = replace(mine, birth_date=earlier_born)
    return (report.status, _exam(report), mine) == (earlier.status, _exam(earlier), theirs)


def _covers(row: Row, exam: Exam) -> bool:
    """Whether the row's table has a column for everything that the exam holds."""
    return exam.values.keys() <= row.cells.keys() and all(
        layer in row.points for layer in Layer if getattr(exam, layer)
    )
