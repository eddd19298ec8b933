import contextlib
import sqlite3
import stat
import threading
import time

import pytest
import sqlalchemy as sa

from gateway.settings import Settings
from gateway.store import audit, backup, record, tokens
from gateway.store.database import Database
from ml.errors import IsopterError
from tests.ops.records import FIXTURES, rows
from tests.support.facts import A, arrival, report
from tests.support.programs import eventually

RECORD = max(FIXTURES.glob("record-*.backup"))


@pytest.fixture(params=["sqlite", "postgresql"])
def empty(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    with contextlib.closing(Database.open(Settings(data_dir=tmp_path / "new", database_url=url))) as database:
        yield database


def test_a_restore_gives_back_every_row_and_takes_new_ones(db, empty, tmp_path):
    backup.restore(RECORD, db, tmp_path)
    assert all(rows(db).values()), "the fixture must have rows in every table"
    backup.back_up(db, file := tmp_path / "night's?#%41 backup")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    counts = backup.restore(file, empty, tmp_path)
    assert rows(empty) == rows(db)
    assert counts == {table: len(found) for table, found in rows(db).items()}
    [receipt] = record.commit(empty, [arrival(report(), body=b"after the restore")])
    audit.record(empty, "someone", "read")
    assert receipt.message_id > max(row[0] for row in rows(db)["messages"])


def test_a_backup_taken_under_load_is_of_one_moment(db, tmp_path):
    stop = threading.Event()

    def send():
        while not stop.is_set():
            record.commit(db, [arrival(report())])

    (sender := threading.Thread(target=send)).start()
    try:
        eventually(lambda: rows(db)["messages"])
        taken = [backup.back_up(db, tmp_path / str(n)) for n in range(3)]
    finally:
        stop.set()
        sender.join()
    assert all(counts["messages"] == counts["facts"] > 0 for counts in taken)


def test_a_backup_outlasts_the_limit_on_idle_transactions(postgres_url, tmp_path):
    def slow_disk(connection):
        if connection.dialect.name == "sqlite":
            time.sleep(0.5)

    with contextlib.closing(Database.open(Settings(database_url=postgres_url))) as db:
        with db.write() as connection:  # the pool's one connection
            connection.exec_driver_sql("SET idle_in_transaction_session_timeout = 300")
        sa.event.listen(sa.Engine, "commit", slow_disk)
        try:
            assert backup.back_up(db, tmp_path / "slow")["messages"] == 0
        finally:
            sa.event.remove(sa.Engine, "commit", slow_disk)


def test_nothing_is_ever_overwritten(db, tmp_path):
    record.commit(db, [arrival(report())])
    before = rows(db)
    with pytest.raises(IsopterError, match="holds messages already"):
        backup.restore(RECORD, db, tmp_path)
    (taken := tmp_path / "taken").write_text("yesterday's")
    with pytest.raises(IsopterError, match="exists already"):
        backup.back_up(db, taken)
    assert (rows(db), taken.read_text()) == (before, "yesterday's")


def test_a_restore_keeps_the_audit_entries_that_it_finds(db, tmp_path):
    audit.record(db, "early", "sign-in")
    backup.restore(RECORD, db, tmp_path)
    assert {entry.actor for entry in audit.search(db, audit.Filter())} == {"early", "reviewer"}


@pytest.mark.parametrize("damage", ["cut short", "text", "empty", "missing", "newer"])
def test_a_bad_backup_is_refused_and_changes_nothing(sqlite, tmp_path, damage):
    file, whole = tmp_path / "bad", RECORD.read_bytes()
    if damage != "missing":
        file.write_bytes(
            {"cut short": whole[:-8192], "text": b"id,eye\n" * 99, "empty": b"", "newer": whole}[damage]
        )
    if damage == "newer":
        with contextlib.closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(IsopterError, match=r"damaged|not a backup|Cannot read|newer than"):
        backup.restore(file, sqlite, tmp_path)
    assert not any(rows(sqlite).values())


def test_a_running_database_is_not_taken_for_a_backup(sqlite, settings, tmp_path):
    record.commit(sqlite, [arrival(report())])
    new = Database.open(Settings(data_dir=tmp_path / "new"))
    with pytest.raises(IsopterError, match="isopter backup"):
        backup.restore(settings.data_dir / "isopter.db", new, tmp_path)


def test_a_move_copies_everything_and_closes_the_old_database(sqlite, postgres_url, isopter, tmp_path):
    assert isopter("restore", RECORD).returncode == 0
    token, before = tokens.create(sqlite, "portal", [tokens.Scope.READ]), rows(sqlite)
    assert "Moved" in isopter("move", postgres_url).stdout
    with contextlib.closing(Database.open(Settings(database_url=postgres_url))) as new:
        after = rows(new)
        assert after | {"audit": after["audit"][:-1]} == before
        assert tokens.find(new, tokens.digest(token))
    with pytest.raises(Exception, match="moved to PostgreSQL"):
        record.commit(sqlite, [arrival(report(patient=A), body=b"after the move")])
    assert "moved to PostgreSQL" in isopter("serve", "--no-worker", mllp_port=0, http_port=0).stderr
    # Each of these would seem to have worked, and have missed the real record.
    for command in (
        ["erase", A.number, "--yes"],
        ["tokens", "revoke", "portal"],
        ["tokens", "create", "new", "--scope", "read"],
        ["backup", tmp_path / "stale.backup"],
        ["status"],
    ):
        assert "moved to PostgreSQL" in isopter(*command).stderr
