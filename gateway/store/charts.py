"""Reading patients' charts."""

from collections.abc import Collection, Iterator

import msgspec
import sqlalchemy as sa

from gateway.record.chart import Chart, fold
from gateway.record.facts import Fact, Merge
from gateway.store.database import Database
from gateway.store.message_rows import CORRECTION, decode_fact
from gateway.store.schema import facts, patients
from ml.clinical.exams import History

_WANTED: sa.BindParameter[list[str]] = sa.bindparam("ids", expanding=True)
_OWN = sa.select(*facts.c["message_id", "fact"]).where(facts.c.patient_id.in_(_WANTED))
_other = facts.alias("other")
# Corrections filed under other patients, which may have taken an exam from these.
_CORRECTIONS_ELSEWHERE = (
    sa.select(*_other.c["message_id", "fact"])
    .join_from(facts, _other, _other.c.key == facts.c.key)
    .where(facts.c.patient_id.in_(_WANTED), _other.c.patient_id != facts.c.patient_id)
    .where(_other.c.kind == sa.literal_column(f"'{CORRECTION}'"))
    .distinct()
)


def load(db: Database, patient_ids: Collection[str]) -> dict[str, Chart]:
    """The charts of these patients and of all who are linked to them by a merge. Unknown ids are left out."""
    loaded: set[str] = set()
    wanted = set(patient_ids)
    found: list[Fact] = []
    with db.read() as connection:
        while wanted:
            batch = _facts(connection, _OWN, wanted)
            found += batch
            loaded |= wanted
            merges = [fact for fact in batch if isinstance(fact, Merge)]
            wanted = {one.id for merge in merges for one in (merge.patient, merge.into)} - loaded
        elsewhere = _facts(connection, _CORRECTIONS_ELSEWHERE, loaded)
        found += [fact for fact in elsewhere if fact.patient.id not in loaded]
    charts = {chart.id: chart for chart in fold(found).values()}
    return {patient_id: chart for patient_id, chart in charts.items() if patient_id in loaded}


def patient_ids(db: Database, batch: int = 500) -> Iterator[list[str]]:
    """Every stored identifier, a batch at a time."""
    return db.pages(patients.c.id, batch)


def authorities(db: Database) -> list[str]:
    """Those that issued the stored identifiers."""
    return sorted(db.values(sa.select(patients.c.authority).distinct()))


def stored_histories(db: Database) -> list[tuple[str, History]]:
    """Every eye's history with its patient's id, for training."""
    return [
        (patient_id, history)
        for ids in patient_ids(db)
        for patient_id, chart in sorted(load(db, ids).items())
        if patient_id in ids
        for history in chart.histories()
    ]


def _facts(connection: sa.Connection, query: sa.Executable, ids: Collection[str]) -> list[Fact]:
    rows = connection.execute(query, {"ids": list(ids)})
    return [msgspec.structs.replace(decode_fact(fact), message=message_id) for message_id, fact in rows]
