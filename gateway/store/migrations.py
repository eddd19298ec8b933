"""Bringing a database up to this release's schema."""

from pathlib import Path

import sqlalchemy as sa

from ml.errors import IsopterError

# The newest revision in alembic/versions. Knowing it spares every start the import of Alembic.
REVISION = "0002"
_PACKAGED = Path(__file__).with_name("alembic")
SCRIPTS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "alembic"
_UPGRADE_LOCK = 2575


def is_behind(connection: sa.Connection) -> bool:
    if not sa.inspect(connection).has_table("alembic_version"):
        return True
    found = connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or ""
    if found > REVISION:
        raise IsopterError(
            f"The database (schema {found}) is newer than this release of Isopter (schema {REVISION}). "
            "Upgrade Isopter, or restore a backup made with this release."
        )
    return found < REVISION


def upgrade(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        # Gateways and workers may all start at once.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_UPGRADE_LOCK)))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    command.upgrade(config, "head")
