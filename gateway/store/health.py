"""Whether the database keeps the promise that an ACK makes."""

import sqlalchemy as sa
from msgspec import Struct

from gateway.store import backup, migrations
from gateway.store.database import Database

_SQLITE_FULL = 2
_POSTGRESQL_NEEDS = {
    "fsync": ("on", "A power cut would lose messages. Set fsync = on in postgresql.conf."),
    "synchronous_commit": ("on", "A crash would lose messages. Connect without a pooler that drops options."),
    "transaction_read_only": ("off", "Nothing can be stored. Connect to the primary server."),
    "server_encoding": ("UTF8", "Some names cannot be stored. Create the database with ENCODING 'UTF8'."),
}


class Health(Struct):
    product: str
    behind: bool  # its schema is older than this release's
    faults: list[str]


def inspect(db: Database) -> Health:
    faults = ["It was moved to PostgreSQL. Set ISOPTER_DATABASE_URL."] if backup.was_moved(db) else []
    with db.read() as connection:
        version = ".".join(map(str, connection.dialect.server_version_info or ()))
        if db.is_sqlite:
            if connection.scalar(sa.text("PRAGMA synchronous")) < _SQLITE_FULL:
                faults.append("Commits are not synchronous.")
            return Health(f"SQLite {version}", migrations.is_behind(connection), faults)
        for name, (wanted, advice) in _POSTGRESQL_NEEDS.items():
            if (value := connection.scalar(sa.select(sa.func.current_setting(name)))) != wanted:
                faults.append(f"{name} is {value}. {advice}")
        return Health(f"PostgreSQL {version}", migrations.is_behind(connection), faults)
