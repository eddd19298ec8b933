"""Opening the database, and its transactions. A commit here is on disk when it returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from gateway.store import migrations
from gateway.store.sqlite import Writer, configure
from ml.errors import IsopterError

if TYPE_CHECKING:  # the commit process has no use for pydantic
    from gateway.settings import Settings

Given = Mapping[str, Any] | None  # a statement's parameters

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


class StoreUnavailable(IsopterError):
    """The database cannot be reached, or cannot write. Nothing in the transaction can be counted on."""


class Database:
    def __init__(self, url: sa.URL | str) -> None:
        try:
            url = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            cause = "ISOPTER_DATABASE_URL is not a URL such as postgresql://user@host/name"
            raise IsopterError(cause) from None
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # Parameters are patient data, and would otherwise be quoted in exceptions.
        options = {"hide_parameters": True, "pool_size": 8, "max_overflow": 24}
        if self.is_sqlite:
            if url.database in (None, "", ":memory:"):
                raise IsopterError("An SQLite database must be a file: sqlite:///path/to/isopter.db")
            path = Path(str(url.database))
            path.touch(mode=0o600)
            self.engine = sa.create_engine(url, connect_args={"timeout": 10}, **options)
            sa.event.listen(self.engine, "connect", configure)
            self._writer = Writer(self.engine, path)
        elif url.get_backend_name() in ("postgresql", "postgres"):
            url = url.set(drivername="postgresql+psycopg")
            self.engine = sa.create_engine(url, connect_args=_POSTGRESQL, **options)
            sa.event.listen(self.engine, "connect", _prefer_lz4)
        else:
            raise IsopterError("ISOPTER_DATABASE_URL must start with postgresql:// or sqlite:///")

    @classmethod
    def connect(cls, settings: "Settings") -> Self:
        if settings.database_url:
            return cls(settings.database_url.get_secret_value())
        return cls(sa.URL.create("sqlite", database=str(settings.private_dir() / "isopter.db")))

    @classmethod
    def open(cls, settings: "Settings") -> Self:
        """Connect, and bring the schema up to date."""
        db = cls.connect(settings)
        with db.read() as connection:
            behind = migrations.is_behind(connection)
        if behind:
            with db.write() as connection:
                migrations.upgrade(connection)
        return db

    @property
    def secret_url(self) -> str:
        """With its password, for another process to connect by."""
        return self.engine.url.render_as_string(hide_password=False)

    def is_up(self) -> bool:
        try:
            return bool(self.value(sa.select(1)))
        except StoreUnavailable:
            return False

    def close(self) -> None:
        if self.is_sqlite:
            self._writer.close()
        self.engine.dispose()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self._outages(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction. Keep it short: on SQLite, every ACK waits for it."""
        begin = self._writer.transaction if self.is_sqlite else self.engine.begin
        with self._outages(), begin() as connection:
            yield connection

    def write_large(
        self, connection: sa.Connection, column: sa.Column[bytes], row: int, content: bytes
    ) -> None:
        """Fill a row's last column, without the copies that each driver would keep."""
        update = column.table.update().where(column.table.c.id == row)
        if self.is_sqlite:
            connection.execute(update.values({column: sa.func.zeroblob(len(content))}))
            driver: Any = connection.connection.dbapi_connection
            with driver.blobopen(column.table.name, column.name, row) as blob:
                blob.write(content)
        else:
            connection.execute(update.values({column: sa.bindparam("content")}), {"content": content})
            connection.detach()  # libpq never shrinks its buffer

    def execute(self, statement: sa.Executable) -> int:
        """Commit one statement by itself. Returns how many rows it changed."""
        with self.write() as connection:
            return connection.execute(statement).rowcount

    def rows(self, query: sa.Executable, given: Given = None) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Run one query on a connection of its own. `row`, `values` and `value` give parts of its answer."""
        with self.read() as connection:
            return connection.execute(query, given).all()

    def row(self, query: sa.Executable, given: Given = None) -> sa.Row[*tuple[Any, ...]] | None:
        return next(iter(self.rows(query, given)), None)

    def values(self, query: sa.Executable, given: Given = None) -> list[Any]:
        return [row[0] for row in self.rows(query, given)]

    def value(self, query: sa.Executable) -> Any:
        return next(iter(self.values(query)), None)

    def pages(self, key: sa.Column[str], size: int, *where: sa.ColumnElement[bool]) -> Iterator[list[str]]:
        """A column's values in order, a page at a time, with no transaction left open between pages."""
        query, last = sa.select(key).where(*where).order_by(key).limit(size), ""
        while page := self.values(query.where(key > last)):
            yield page
            last = page[-1]

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    @contextmanager
    def _outages(self) -> Iterator[None]:
        # The driver's own errors come from statements that go straight to it.
        driver = self.engine.dialect.loaded_dbapi
        try:
            yield
        except sa.exc.TimeoutError as error:
            raise StoreUnavailable("The database is too busy: no connection is free") from error
        except (sa.exc.DBAPIError, driver.Error) as error:
            cause = getattr(error, "orig", error)
            if not isinstance(cause, driver.OperationalError | driver.InterfaceError | driver.InternalError):
                raise
            raise StoreUnavailable(f"The database is unavailable: {str(cause).splitlines()[0]}") from error


def _prefer_lz4(connection: Any, _: object) -> None:
    """Where the server has it. Its default compression costs twice as much as all the rest of a commit."""
    connection.execute(
        "SELECT set_config(name, 'lz4', false) FROM pg_settings "
        "WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
    )
    connection.commit()
