"""What several commands share."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ml.errors import IsopterError

if TYPE_CHECKING:
    from gateway.settings import Settings
    from gateway.store.database import Database

DataDir = Annotated[
    Path | None,
    typer.Option(help="Where the SQLite database and admin token are.", show_default="isopter-data"),
]


def settings(variables: Mapping[str, str] | None = None, /, **options: object) -> "Settings":
    """The environment's settings, or else `variables`, with the options that were given on top."""
    from gateway.runtime import logs
    from gateway.settings import Settings, environment

    given = {name: value for name, value in options.items() if value is not None}
    chosen = Settings(**{**(environment() if variables is None else variables), **given})
    logs.configure(chosen)
    return chosen


def database(chosen: "Settings", must_exist: bool = False) -> "Database":
    """Refuses the SQLite file that a move left behind, where an erasure or a backup would seem to work."""
    from gateway.store import backup
    from gateway.store.database import Database

    if must_exist and chosen.database_url is None and not (chosen.data_dir / "isopter.db").exists():
        raise IsopterError(
            f"There is no database in {chosen.data_dir}. Give --data-dir, or set ISOPTER_DATABASE_URL."
        )
    db = Database.open(chosen)
    if backup.was_moved(db):
        db.close()
        raise IsopterError("This database was moved to PostgreSQL. Set ISOPTER_DATABASE_URL to the new one.")
    return db


def existing_database(data_dir: Path | None) -> "Database":
    """For commands that only make sense on a gateway that has run: a mistyped folder must not look empty."""
    return database(settings(data_dir=data_dir), must_exist=True)


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter("write it as 2024-03-12 or 2024-03-12T09:30") from None


def time_option(help: str) -> Any:
    return typer.Option(parser=_moment, metavar="TIME", help=help)


def printable(text: str) -> str:
    """A sender's text must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
