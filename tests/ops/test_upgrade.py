"""What becomes of the results that were stored under schema 0001."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from gateway.settings import Settings
from gateway.store import backup, migrations, results, status, worklist
from gateway.store.database import Database
from gateway.store.queue import PARKED
from gateway.store.schema import patients
from tests.fhir.clinic import Clinic, extensions, found
from tests.ops.records import FIXTURES
from tests.support.facts import A

OLD = FIXTURES / "record-0001.backup"


def old_sqlite(folder):
    shutil.copyfile(OLD, folder / "old.db")
    return f"sqlite:///{folder / 'old.db'}"


def old_postgresql(url):
    """The same rows, in the tables as they then were."""
    with closing(Database(url)) as db, db.write() as target, closing(sqlite3.connect(OLD)) as source:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(migrations.SCRIPTS))
        command.upgrade(config, "0001")
        for name in "facts", "patients", "eyes", "results":
            table = sa.Table(name, sa.MetaData(), autoload_with=target)
            for row in source.execute(f"SELECT {', '.join(table.c.keys())} FROM {name}"):
                cells = zip(table.c, row, strict=True)
                target.execute(table.insert().values({c: sa.cast(sa.literal(v), c.type) for c, v in cells}))
    return url


@pytest.fixture(params=["sqlite", "postgresql"])
def old_url(request, tmp_path):
    if request.param == "sqlite":
        return old_sqlite(tmp_path)
    return old_postgresql(request.getfixturevalue("postgres_url"))


def check_reassessed(db):
    clinic, eye_id = Clinic(db, Settings()), f"{A.id}-od"
    http, old = clinic.http(), clinic.result(eye_id)
    with db.read() as connection:
        queued = connection.execute(sa.select(patients.c.revision > patients.c.assessed, patients.c.backlog))
        assert set(map(tuple, queued)) == {(True, 1)}
    assert old.result.assessment.priority is None and worklist.unprioritised(db)

    page = f"/console/patients/{A.id}"
    for url in "/?view=everyone", page, f"{page}/report":
        shown = http.get(url).text.partition('id="history"')[0]
        assert "Out of date" in shown and old.result.assessment.headline not in shown
    before = http.get(f"/fhir/RiskAssessment/{eye_id}-progression").json()
    assert before["note"][0]["text"].startswith("Out of date") and not extensions(before, "priority")

    clinic.assess()
    assert (status.status(db).pending, worklist.unprioritised(db)) == (0, 0)
    new = clinic.result(eye_id)
    assert (new.number, new.result.task) == (old.number + 1, old.result.task)
    assert found(
        http, f"/fhir/RiskAssessment?patient={A.id}&eye=OD&priority={new.result.assessment.priority}"
    )
    assert http.get(f"/fhir/RiskAssessment/{eye_id}-progression/_history/{old.number}").json() == before
    shown = http.get(page).text
    assert "Out of date" not in shown and "by an earlier release" in shown


def test_every_eye_of_an_upgraded_database_is_assessed_again(old_url):
    with closing(Database.open(Settings(database_url=old_url))) as db:
        check_reassessed(db)


def test_every_eye_of_a_restored_backup_is_assessed_again(db, tmp_path):
    backup.restore(OLD, db, tmp_path)
    check_reassessed(db)


def test_live_work_keeps_its_place_and_parked_work_is_tried_again(old_url):
    waiting = {"live": (0, 0, 0), "leased": (0, 4e9, 1), "parked": (0, PARKED, 5)}
    with closing(Database(old_url)) as db, db.write() as connection:
        for name, (backlog, not_before, attempts) in waiting.items():
            row = {"backlog": backlog, "not_before": not_before, "attempts": attempts, "changed": 7}
            connection.execute(patients.insert().values(id=name, authority="", number="", revision=1, **row))
    with closing(Database.open(Settings(database_url=old_url))) as db, db.read() as connection:
        query = sa.select(*patients.c["id", "backlog", "not_before", "attempts"])
        now = connection.execute(query.where(patients.c.changed == 7, patients.c.revision == 2))
        assert {name: tuple(rest) for name, *rest in now} == waiting | {"parked": (1, 0, 0)}


def test_an_old_task_keeps_its_reason_its_priority_and_its_focus(tmp_path):
    url, eye_id = old_sqlite(tmp_path), f"{A.id}-od"
    with closing(sqlite3.connect(tmp_path / "old.db")) as old, old:
        flagged = """json_set(CAST(result AS TEXT), '$.task', 'open', '$.assessment.flags',
            json('[{"code": "central-loss", "text": "Order a 10-2."}, {"code": "at-floor", "text": "."}]'))"""
        old.execute(f"UPDATE results SET result = CAST({flagged} AS BLOB) WHERE eye_id = ?", [eye_id])
        listed = "task = 'open', flags = ' central-loss at-floor ', urgency = 14.2"
        old.execute(f"UPDATE eyes SET {listed} WHERE id = ?", [eye_id])
    with closing(Database.open(Settings(database_url=url))) as db:
        http = Clinic(db, Settings()).http()
        (task,) = found(http, f"/fhir/Task?priority=routine&focus=RiskAssessment/{eye_id}-central-field")
        assert (task["priority"], task["reasonCode"]["coding"][0]["code"]) == ("routine", "central-loss")
        flags = extensions(http.get(f"/fhir/{task['focus']['reference']}").json(), "flag")
        assert [flag["needs-review"] for flag in flags] == [True, False]
        assert results.most_pressing(db, 1)[0].eye_id == eye_id
