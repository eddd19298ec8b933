import json
from typing import get_args

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from gateway.record.facts import Fact
from gateway.settings import Settings
from gateway.store import backup, health, message_rows, migrations, record
from gateway.store.database import Database
from gateway.store.schema import facts, metadata
from ml.errors import IsopterError
from tests.ops.records import FIXTURES, assess, meaning, rows


def reopen(db):
    return Database.open(Settings(database_url=db.engine.url.render_as_string(hide_password=False)))


def test_the_migrations_give_the_declared_schema(db):
    assert ScriptDirectory(migrations.SCRIPTS).get_heads() == [migrations.REVISION]
    with db.read() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []


def test_a_database_newer_than_the_code_is_refused(db):
    with db.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(IsopterError, match="newer than this release"):
        reopen(db)


def test_sqlite_syncs_every_commit(sqlite):
    with sqlite.write() as first, sqlite.read() as second:
        assert [c.scalar(sa.text("PRAGMA synchronous")) for c in (first, second)] == [2, 2]  # FULL


@pytest.mark.parametrize("db", ["postgresql"], indirect=True)
def test_postgresql_syncs_every_commit_whatever_the_server_prefers(db):
    with db.write() as connection:
        connection.execute(sa.text(f"ALTER DATABASE {db.engine.url.database} SET synchronous_commit = off"))
    db.close()
    with db.write() as connection:
        assert connection.scalar(sa.text("SHOW synchronous_commit")) == "on"
    assert health.inspect(db).faults == []


def within(recorded, now):
    """A later release may add fields, but must read each stored one as it was."""
    if isinstance(recorded, dict):
        return all(key in now and within(value, now[key]) for key, value in recorded.items())
    if isinstance(recorded, list):
        return len(recorded) == len(now) and all(map(within, recorded, now))
    return recorded == now


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("record-*.backup")), ids=lambda path: path.stem)
def test_the_record_of_every_release_opens_whole(db, stored, tmp_path):
    backup.restore(stored, db, tmp_path)
    assert within(json.loads(stored.with_suffix(".json").read_text()), meaning(db))
    with db.write() as connection:
        record.touch(connection, [row[0] for row in rows(db)["patients"]])
    assess(db)
    with db.read() as connection:
        assert not connection.scalar(sa.text("SELECT count(*) FROM patients WHERE revision > assessed"))


def test_the_newest_stored_record_has_every_kind_of_fact(sqlite, tmp_path):
    backup.restore(FIXTURES / f"record-{migrations.REVISION}.backup", sqlite, tmp_path)
    with sqlite.read() as connection:
        kinds = {type(message_rows.decode_fact(fact)) for fact in connection.scalars(sa.select(facts.c.fact))}
    assert kinds == set(get_args(Fact))
