"""SQLite's settings, and its one writer at a time."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

_PRAGMAS = (
    "page_size=2048",  # a message dirties a page in each index, so smaller pages write less
    "wal_autocheckpoint=24000",  # a page that is written often is then copied once
    "journal_size_limit=67108864",
    "journal_mode=WAL",
    "synchronous=FULL",
    "fullfsync=ON",
    "secure_delete=ON",
    "temp_store=MEMORY",  # a statement of many rows keeps an undo log
)


def configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # Writer begins its own transactions
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


class Writer:
    """Writers queue on a file lock, which wakes the next at once. SQLite's own wait sleeps and can starve."""

    def __init__(self, engine: sa.Engine, path: Path) -> None:
        self._engine = engine
        self._lock_path = path.with_name(path.name + "-turn")
        self._lock_path.touch(mode=0o600)
        self._thread_lock = threading.Lock()
        # Both are kept open, since opening them costs as much as storing a message.
        self._lock_file: Any = None
        self._connection: sa.Connection | None = None

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with self._locked():
            connection = self._connection = self._connection or self._connect()
            try:
                with connection.begin():
                    connection.connection.cursor().execute("BEGIN IMMEDIATE")
                    yield connection
            except BaseException:
                # Whatever a failed commit left behind, the pool rolls back.
                self._connection = None
                connection.close()
                raise

    def close(self) -> None:
        with self._thread_lock:
            for kept in filter(None, (self._connection, self._lock_file)):
                kept.close()
            self._connection = self._lock_file = None

    def _connect(self) -> sa.Connection:
        connection = self._engine.connect()
        connection.connection.cursor().execute("PRAGMA cache_size=-8000")  # KB, for the indexes' pages
        return connection

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock:
            self._lock_file = self._lock_file or self._lock_path.open("rb", buffering=0)
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)
