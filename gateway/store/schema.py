"""The tables. A change here needs a migration in alembic/versions."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    text,
)

from ml.results import Model


class Moment(TypeDecorator[datetime]):
    """A time in UTC, with its offset on both databases."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _serial() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _count(name: str) -> Column[int]:
    return Column(name, Integer, nullable=False, server_default=text("0"))


def _seconds(name: str) -> Column[float]:
    """Unix time, for the queues."""
    return Column(name, Double, nullable=False, server_default=text("0"))


def _partial(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


metadata = MetaData()

messages = Table(
    "messages",
    metadata,
    _serial(),
    Column("digest", LargeBinary, nullable=False, unique=True),  # of the body: a resend is not stored twice
    Column("received", Moment, nullable=False, index=True),
    Column("format", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("control_id", Text, nullable=False, index=True),
    Column("type", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("cause", Text, nullable=False),  # why it is held or skipped, a line for each problem
    Column("reply", LargeBinary),
    Column("body", LargeBinary),  # None once expired or erased
    Index("messages_by_sender", "sender", "received"),
    _partial("messages_unusual", "state", "id", where="state != 'read'"),
    _partial("messages_held", "id", where="state = 'held'"),
)

facts = Table(
    "facts",
    metadata,
    _serial(),
    Column("patient_id", Text, nullable=False, index=True),
    Column("message_id", BigInteger, index=True),  # None for a person's decision
    Column("kind", Text, nullable=False),  # the fact's tag, or "correction" for a corrected report
    Column("key", Text, index=True),  # a report's key
    Column("day", Date),  # a report's date
    Column("fact", LargeBinary, nullable=False),
    Index("facts_by_day", "day", "patient_id"),
    _partial("facts_corrections", "key", where="kind = 'correction'"),
)

# One row for each identifier ever sent. It is also the queue: both eyes are assessed together,
# since each is an input to the other.
patients = Table(
    "patients",
    metadata,
    Column("id", Text, primary_key=True),
    Column("authority", Text, nullable=False),
    Column("number", Text, nullable=False, index=True),
    # Copied from the chart when it is assessed, for searching.
    Column("family", Text),
    Column("given", Text),
    Column("search", Text),  # the number and names, without case or accents
    Column("birth_date", Date),
    Column("sex", Text),
    Column("deceased", Boolean),
    Column("merged_into", Text),
    _count("eyes"),  # bits: 1 for a right eye that has had exams, 2 for a left
    _count("revision"),  # raised by everything that the results depend on
    _count("assessed"),  # the revision that the stored results rest on
    _count("backlog"),  # 1 while only an import or replay is waiting, which today's clinic overtakes
    _seconds("changed"),  # when it began to wait
    _seconds("not_before"),  # a lease, a pause before a retry, or never if parked
    _count("attempts"),
    Column("cause", Text),  # of the last failure
    Column("message_id", BigInteger),  # the last message about it, to follow through the logs
    _count("backfilled"),  # 1 once the hospital's FHIR server has been asked for their earlier exams
    _partial("patients_to_backfill", "id", where="backfilled = 0 AND eyes > 0"),
    _partial("patients_waiting", "backlog", "changed", where="revision > assessed"),
    _partial("patients_merged", "merged_into", where="merged_into IS NOT NULL"),
)

# Each eye's newest result, in the columns that it is searched and sorted by.
eyes = Table(
    "eyes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("patient_id", Text, nullable=False, index=True),
    Column("eye", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("digest", LargeBinary, nullable=False),  # of the result: an unchanged one makes no new version
    Column("updated", Moment, nullable=False, index=True),
    Column("withdrawn", Boolean, nullable=False),
    Column("deceased", Boolean, nullable=False),
    Column("last_test", Date, nullable=False, index=True),
    Column("last_seen", Date),  # the newest exam, used or not
    Column("next_test", Date),
    Column("priority", Text, index=True),  # None until a result of an earlier release is replaced
    Column("headline", Text),
    Column("md", Double),  # as measured
    Column("md_slope", Double),
    Column("modelled_md", Double),
    Column("md_rate", Double),
    *(c for m in Model for c in (Column(m.key, Double), Column(f"{m.key}_level", Text))),
    Column("preliminary", Boolean, nullable=False),  # of the central field
    Column("needs_10_2", Boolean, nullable=False),
    Column("flags", Text, nullable=False),  # " progression too-few-tests "
    Column("task", Text),  # a TaskState
    Column("focus", Text),  # the model whose result the Task points to
    Column("urgency", Double, nullable=False, index=True),  # the worklist's order, highest first
    # For _sort=probability.
    *(Index(f"eyes_by_{model.key}", model.key, "id") for model in Model),
)

results = Table(
    "results",
    metadata,
    Column("eye_id", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("created", Moment, nullable=False, index=True),
    Column("bundle", Text, nullable=False, index=True),
    Column("result", LargeBinary, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("eye_id", Text, primary_key=True),
    Column("destination", Text, primary_key=True),  # a Destination
    _count("revision"),  # raised by each new result, and by a resend
    _count("delivered"),  # the revision that last arrived
    _count("backlog"),
    _seconds("changed"),
    _seconds("not_before"),
    _count("attempts"),
    Column("cause", Text),
    Column("message_id", BigInteger),
    Column("remote", JSON),  # what is known of the far side's copies, such as their versions
    _partial("outbox_waiting", "destination", "backlog", "changed", where="revision > delivered"),
)

# The last version of each FHIR resource that was sent, for later references, updates and deletes.
fhir_resources = Table(
    "fhir_resources",
    metadata,
    Column("reference", Text, primary_key=True),
    Column("patient_id", Text, index=True),
    Column("written", Moment, nullable=False),  # the earliest time there is, if it was only ever created
    Column("digest", LargeBinary, nullable=False),
    Column("filed", LargeBinary, nullable=False),  # the exams that it stands for
    Column("content", LargeBinary),  # empty once deleted; None if no version was accepted
)

# A held FHIR message is read again when a resource that it refers to arrives.
fhir_awaited = Table(
    "fhir_awaited",
    metadata,
    Column("message_id", BigInteger, primary_key=True),
    Column("reference", Text, primary_key=True, index=True),
    Column("not_before", Double, nullable=False, index=True),
)

bundles = Table(
    "bundles",
    metadata,
    Column("version", Text, primary_key=True),
    Column("file", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("scopes", Text, nullable=False),
    Column("created", Moment, nullable=False),
    Column("revoked", Moment),
)

audit = Table(
    "audit",
    metadata,
    _serial(),
    Column("at", Moment, nullable=False, index=True),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("patients", Text, nullable=False),  # the ids of those whose data was shown, space-separated
    Column("detail", Text, nullable=False),
)

# Small named values: the active bundle, workers' heartbeats, how far a poll or a replay has got.
notes = Table(
    "notes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
