"""Who is sending, how fast, what of theirs is waiting, who has gone quiet, and the newest messages."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from gateway.record.messages import State
from gateway.store.database import Database
from gateway.store.messages import Message, Selection, conditions, find, is_sender
from gateway.store.schema import Moment, facts, messages, patients
from gateway.store.status import HELD

DAYS = 14  # two weekends, so that the usual silence includes one
MOST_SENDERS = 50
_DAY = timedelta(days=1)
_REGULAR_DAYS = 3  # a sender on fewer, such as an import, has no habit to break
_QUIET_FACTOR = 1.5
_SHORTEST_SILENCE = timedelta(hours=1)


class Sender(Struct):
    name: str
    last: datetime
    last_minute: int
    last_hour: int
    daily: list[int]  # messages in each 24 hours up to now, oldest first
    usual_silence: timedelta | None  # the longest in the fortnight before its last message
    held: int
    waiting: int  # patients whose assessment is behind its messages

    @property
    def quiet(self) -> bool:
        if self.usual_silence is None:
            return False
        return datetime.now(UTC) - self.last > max(self.usual_silence * _QUIET_FACTOR, _SHORTEST_SILENCE)


def _between(value: sa.ColumnElement[Any], start: str, end: str) -> sa.ScalarSelect[Any]:
    received = messages.c.received
    window = received > sa.bindparam(start, type_=Moment), received <= sa.bindparam(end, type_=Moment)
    return sa.select(value).where(messages.c.sender == sa.bindparam("sender"), *window).scalar_subquery()


# Every query below is a few steps down the index on sender and time, or a count along it.
_NEXT = sa.select(sa.func.min(messages.c.sender)).where(messages.c.sender > sa.bindparam("after"))
_FIRST = sa.select(sa.func.min(messages.c.sender))
_LAST = sa.select(sa.func.max(messages.c.received)).where(messages.c.sender == sa.bindparam("sender"))
_COUNTS = sa.select(*(_between(sa.func.count(), f"t{n}", f"t{n + 1}") for n in range(DAYS + 2)))
_EDGES = sa.select(
    *(
        _between(edge(messages.c.received), f"t{n}", f"t{n + 1}")
        for n in range(2 * DAYS)
        for edge in (sa.func.min, sa.func.max)
    )
)


def senders(db: Database) -> list[Sender]:
    """The most recent first."""
    now = datetime.now(UTC)
    times = [now - _DAY * n for n in range(DAYS, 0, -1)]
    times += [now - timedelta(hours=1), now - timedelta(minutes=1), now]
    by_sender = sa.select(messages.c.sender, sa.func.count()).group_by(messages.c.sender)
    behind = sa.select(patients.c.message_id).where(patients.c.revision > patients.c.assessed)
    held = dict(db.rows(by_sender.where(messages.c.id.in_(sa.select(messages.c.id).where(HELD)))))
    waiting = dict(db.rows(by_sender.where(messages.c.id.in_(behind))))
    with db.read() as connection:
        names = _names(connection)
        latest = {name: connection.execute(_LAST, {"sender": name}).scalar_one() for name in names}
        found = []
        for name in sorted(latest, key=latest.__getitem__, reverse=True)[:MOST_SENDERS]:
            *daily, hour, minute = connection.execute(_COUNTS, _windows(name, times)).one()
            daily[-1] += hour + minute
            sender = Sender(
                name=name,
                last=latest[name],
                last_minute=minute,
                last_hour=hour + minute,
                daily=daily,
                usual_silence=_usual_silence(connection, name, latest[name]),
                held=held.get(name, 0),
                waiting=waiting.get(name, 0),
            )
            found.append(sender)
    return found


def newest(db: Database, selection: Selection, most: int, before: int | None = None) -> list[Message]:
    """A page of a search, newest first. The ids come from the indexes, since rows are large."""
    c = messages.c
    chosen = conditions(replace(selection, sender=None))
    if selection.state in (State.SKIPPED, State.DISMISSED):
        chosen.append(c.state != sa.literal_column("'read'"))  # as the partial index spells it
    # Adding zero stops the planner from walking the whole table, in the order of its ids, for a rare sender.
    number = c.id + sa.literal_column("0") if selection.sender else c.id
    with db.read() as connection:
        if period := conditions(Selection(since=selection.since, until=selection.until)):
            ends = sa.select(sa.func.min(c.id), sa.func.max(c.id)).where(*period)
            first, last = connection.execute(ends).one()
            chosen.append(c.id.between(first or 0, last or 0))
        if selection.sender:
            # The few names are matched first, so that the index on them serves.
            matches = sa.select(is_sender(sa.bindparam("name", type_=sa.Text), selection.sender))
            names = [name for name in _names(connection) if connection.scalar(matches, {"name": name})]
            chosen.append(c.sender.in_(names))
        query = sa.select(c.id).where(*chosen, *([number < before] if before else []))
        ids = tuple(connection.scalars(query.order_by(number.desc()).limit(most)))
    return find(db, Selection(ids=ids), most)[::-1]


def patients_of(db: Database, message_ids: Collection[int]) -> dict[int, dict[str, str]]:
    """For each message, the numbers of the patients that it is about, by their ids."""
    query = sa.select(facts.c.message_id, patients.c.id, patients.c.number).distinct()
    query = query.join_from(facts, patients, patients.c.id == facts.c.patient_id)
    found: dict[int, dict[str, str]] = {number: {} for number in message_ids}
    for message, patient, number in db.rows(query.where(facts.c.message_id.in_(message_ids))):
        found[message][patient] = number
    return found


def _names(connection: sa.Connection) -> Iterator[str]:
    name = connection.scalar(_FIRST)
    while name is not None:
        yield name
        name = connection.scalar(_NEXT, {"after": name})


def _windows(sender: str, times: list[datetime]) -> dict[str, object]:
    return {"sender": sender} | {f"t{n}": time for n, time in enumerate(times)}


def _usual_silence(connection: sa.Connection, sender: str, last: datetime) -> timedelta | None:
    """From the first and last message of each half-day, so a sender that never sleeps gets half a day."""
    times = [last - _DAY / 2 * n for n in range(2 * DAYS, -1, -1)]
    edges = [edge for edge in connection.execute(_EDGES, _windows(sender, times)).one() if edge]
    if len({edge.date() for edge in edges}) < _REGULAR_DAYS:
        return None
    gaps: list[timedelta] = [later - earlier for earlier, later in pairwise(edges)]
    return max(gaps)
