"""Copying the whole record. A backup is one SQLite file, whichever database it came from or goes to."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa

from gateway.runtime.batches import batches
from gateway.settings import Settings
from gateway.store import migrations
from gateway.store.database import Database, StoreUnavailable
from gateway.store.schema import audit, messages, metadata, patients
from ml.errors import IsopterError

Counts = dict[str, int]  # rows, by table
_BATCH_ROWS = 2000
_BATCH_BYTES = 32 * 2**20
# A gateway left running on the old file, or started without the new URL, must not split the record.
_RETIRE = (
    "CREATE TRIGGER moved_{0} BEFORE INSERT ON {0} "
    "BEGIN SELECT RAISE(ABORT, 'This database was moved to PostgreSQL'); END"
)


def back_up(db: Database, path: Path) -> Counts:
    """One moment's state, taken while the gateway runs. The file appears only once it is whole."""
    if path.exists():
        raise IsopterError(f"{path} exists already. Name a new file.")
    with _scratch(path.parent) as partial:
        with db.read() as source:
            if db.is_sqlite:
                partial.touch(mode=0o600)
                source.exec_driver_sql("VACUUM INTO ?", (str(partial),))
            else:
                source.execution_options(isolation_level="REPEATABLE READ")
                # The snapshot lies idle while a large copy is committed and checkpointed.
                source.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                with _opened(partial) as copy:
                    _fill(copy, source)
        counts = _verified(partial, path)
        _sync(partial)
        partial.rename(path)
    _sync(path.parent)
    return counts


def restore(path: Path, db: Database, scratch_dir: Path) -> Counts:
    """Fill a database that has no messages yet, all or nothing."""
    if Path(f"{path}-wal").exists():
        raise IsopterError(
            f"{path} is a database, whose newest part is in another file. Use `isopter backup`."
        )
    # On a copy, since a backup from an earlier release is migrated first.
    with _scratch(scratch_dir) as copy:
        try:
            shutil.copyfile(path, copy)
        except OSError as error:
            raise IsopterError(f"Cannot read {path}: {error.strerror}") from None
        _verified(copy, path)
        with _opened(copy) as backup, backup.read() as source:
            return _fill(db, source)


def move(db: Database, to: Database) -> Counts:
    """Copy an SQLite database to PostgreSQL, and close the old one to new messages."""
    if not db.is_sqlite or to.is_sqlite:
        raise IsopterError("A move is from SQLite to PostgreSQL. For any other, back up and restore.")
    if was_moved(db):
        raise IsopterError("This database was moved already. Set ISOPTER_DATABASE_URL to the new one.")
    with db.write() as source:
        counts = _fill(to, source)
        for table in "messages", "facts":
            source.exec_driver_sql(_RETIRE.format(table))
    return counts


def was_moved(db: Database) -> bool:
    if not db.is_sqlite:
        return False
    return bool(db.value(sa.text("SELECT 1 FROM sqlite_master WHERE name = 'moved_messages'")))


def _fill(db: Database, source: sa.Connection) -> Counts:
    with db.write() as target:
        if not db.is_sqlite:
            target.exec_driver_sql(f"LOCK TABLE {', '.join(metadata.tables)} IN EXCLUSIVE MODE")
        if any(target.scalar(sa.select(table.c.id).limit(1)) for table in (messages, patients)):
            raise IsopterError(
                "The database to fill holds messages already. Use a new database or data folder."
            )
        # A gateway may have been started on the target. Its tokens are replaced, but its audit log is kept.
        earlier = target.execute(sa.select(*list(audit.c)[1:]).order_by(audit.c.id)).all()
        counts = {}
        for table in metadata.sorted_tables:
            target.execute(table.delete())
            counts[table.name] = _copy(table, source, target)
        if earlier:
            target.execute(audit.insert(), [row._asdict() for row in earlier])
        if not db.is_sqlite:
            # Until it has statistics, PostgreSQL plans for empty tables.
            target.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}")
    return counts


def _copy(table: sa.Table, source: sa.Connection, target: sa.Connection) -> int:
    # JSON goes as text, which keeps SQL's null apart from JSON's.
    columns = [sa.cast(c, sa.Text).label(c.name) if isinstance(c.type, sa.JSON) else c for c in table.c]
    rows = source.execute(sa.select(*columns), execution_options={"yield_per": 50})
    count = 0
    if target.dialect.name == "sqlite":
        insert = sa.table(table.name, *(sa.column(c.name, c.type) for c in columns)).insert()
        keys = list(rows.keys())
        for batch in batches(rows, _BATCH_ROWS, _BATCH_BYTES, _size):
            target.execute(insert, [dict(zip(keys, row, strict=True)) for row in batch])
            count += len(batch)
        return count
    import psycopg  # a gateway on SQLite never needs it

    names = ", ".join(f'"{column.name}"' for column in table.c)
    driver = cast(psycopg.Connection, target.connection.driver_connection)
    try:
        with driver.cursor().copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
                count += 1
    except psycopg.Error as error:
        raise StoreUnavailable(
            f"PostgreSQL did not take {table.name}: {str(error).splitlines()[0]}"
        ) from None
    if (serial := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
        target.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
    return count


def _size(row: sa.Row[Any]) -> int:
    return sum(len(value) for value in row if isinstance(value, bytes))


def _verified(file: Path, name: Path) -> Counts:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)), poolclass=sa.NullPool)
    try:
        with engine.connect() as connection:
            tables = sa.inspect(connection).get_table_names()
            if "alembic_version" not in tables or messages.name not in tables:
                raise IsopterError(f"{name} is not a backup of Isopter.")
            migrations.is_behind(connection)
            if (verdict := connection.scalar(sa.text("PRAGMA integrity_check(1)"))) != "ok":
                raise IsopterError(f"{name} is damaged: {verdict}")
            count = sa.select(sa.func.count())
            return {
                table: connection.scalar(count.select_from(sa.table(table))) or 0
                for table in tables
                if table in metadata
            }
    except sa.exc.DatabaseError as error:
        raise IsopterError(f"{name} is damaged, or is not a backup of Isopter: {error.orig}") from None


def _opened(file: Path) -> contextlib.closing[Database]:
    url = sa.URL.create("sqlite", database=str(file)).render_as_string()
    return contextlib.closing(Database.open(Settings(database_url=url)))


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".isopter-", dir=folder) as private:
            yield Path(private, "copy.db")
    except OSError as error:
        raise StoreUnavailable(f"Cannot write in {folder}: {error.strerror}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
