"""Opening the database, and its transactions. A commit here is on disk when it returns."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from gateway.settings import Settings
from gateway.store import migrations
from ml.errors import IsopterError

_POSTGRESQL = {
    # A server that vanishes without closing its sockets must become an error, not a hang.
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    # An ACK promises durability, whatever the server's default is. A frozen client must give up its locks.
    "options": "-c synchronous_commit=on -c idle_in_transaction_session_timeout=60000 -c jit=off",
}


_SQLITE = (
    # A message dirties a page in each index, so smaller pages and fewer checkpoints write less.
    "page_size=2048",
    "wal_autocheckpoint=8000",
    "journal_size_limit=67108864",
    "journal_mode=WAL",
    "synchronous=FULL",
    "fullfsync=ON",
    "secure_delete=ON",
    "temp_store=MEMORY",  # a statement of many rows keeps an undo log
)


class StoreUnavailable(IsopterError):
    """The database cannot be reached, or cannot write. Nothing in the transaction can be counted on."""


class Database:
    def __init__(self, url: sa.URL) -> None:
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # Parameters are patient data, and would otherwise be quoted in exceptions.
        options = {"hide_parameters": True, "pool_size": 8, "max_overflow": 24}
        if self.is_sqlite:
            if url.database in (None, "", ":memory:"):
                raise IsopterError("An SQLite database must be a file: sqlite:///path/to/isopter.db")
            path = Path(str(url.database))
            path.touch(mode=0o600)
            self._turns = _Turns(path.with_name(path.name + "-turn"))
            self.engine = sa.create_engine(url, connect_args={"timeout": 10}, **options)
            sa.event.listen(self.engine, "connect", _configure_sqlite)
        elif url.get_backend_name() in ("postgresql", "postgres"):
            url = url.set(drivername="postgresql+psycopg")
            self.engine = sa.create_engine(url, connect_args=_POSTGRESQL, **options)
        else:
            raise IsopterError("ISOPTER_DATABASE_URL must start with postgresql:// or sqlite:///")

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        if settings.database_url:
            try:
                url = sa.make_url(settings.database_url.get_secret_value())
            except (sa.exc.ArgumentError, ValueError):
                raise IsopterError(
                    "ISOPTER_DATABASE_URL is not a URL such as postgresql://user@host/name"
                ) from None
        else:
            url = sa.URL.create("sqlite", database=str(settings.private_dir() / "isopter.db"))
        return cls(url)

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """Connect, and bring the schema up to date."""
        db = cls.connect(settings)
        with db.read() as connection:
            behind = migrations.is_behind(connection)
        if behind:
            with db.write() as connection:
                migrations.upgrade(connection)
        return db

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with _outages(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction. Keep it short: on SQLite, every ACK waits for it."""
        turn: AbstractContextManager[None] = self._turns.take() if self.is_sqlite else nullcontext()
        with _outages(), turn, self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)


class _Turns:
    """Writers queue on a file lock, which wakes the next at once. SQLite's own wait sleeps and can starve."""

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._path = path
        self._thread = threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._thread, self._path.open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # write() begins its own transactions
    for pragma in _SQLITE:
        connection.execute(f"PRAGMA {pragma}")


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError) as error:
        raise StoreUnavailable(f"The database is unavailable: {str(error.orig).splitlines()[0]}") from error
    except sa.exc.TimeoutError as error:
        raise StoreUnavailable("The database is too busy: no connection is free") from error
