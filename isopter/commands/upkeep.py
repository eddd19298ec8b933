"""backup, restore, move and erase."""

from pathlib import Path
from typing import Annotated

import typer

from isopter.commands.common import DataDir, database, existing_database, settings
from ml.errors import IsopterError

app = typer.Typer()


def _summary(counts: dict[str, int]) -> str:
    return (
        f"{counts['messages']:,} messages, {counts['patients']:,} patients and {counts['results']:,} results"
    )


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="A new file.")], data_dir: DataDir = None) -> None:
    """Copy the whole database to one file, while the gateway runs."""
    from gateway.store import audit
    from gateway.store.backup import back_up

    db = existing_database(data_dir)
    counts = back_up(db, file)
    typer.echo(f"Backed up {_summary(counts)} to {file}. It holds patient data: store it encrypted.")
    audit.command(db, "backup", detail=str(file.resolve()))


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="From `isopter backup`.")], data_dir: DataDir = None
) -> None:
    """Fill a new database or data folder from a backup."""
    from gateway.store import audit
    from gateway.store import backup as store
    from gateway.store.database import Database

    chosen = settings(data_dir=data_dir)
    db = Database.open(chosen)
    counts = store.restore(file, db, chosen.private_dir())
    audit.command(db, "restore", detail=str(file.resolve()))
    typer.echo(f"Restored {_summary(counts)}.")
    typer.echo(
        "Have the senders resend what came after the backup, and repeat any later erasure or revocation."
    )


@app.command()
def move(
    to: Annotated[str, typer.Argument(envvar="ISOPTER_MOVE_TO", help="postgresql://user@host/name")],
    data_dir: DataDir = None,
) -> None:
    """Move from SQLite to an empty PostgreSQL database. Stop the gateway first."""
    from gateway.settings import Settings
    from gateway.store import audit
    from gateway.store import backup as store
    from gateway.store.database import Database

    db = existing_database(data_dir)
    if not db.is_sqlite:
        raise IsopterError("ISOPTER_DATABASE_URL names PostgreSQL already. Unset it for the move.")
    target = Database.open(Settings(database_url=to))
    counts = store.move(db, target)
    audit.command(target, "move")
    typer.echo(f"Moved {_summary(counts)}. Set ISOPTER_DATABASE_URL and start the gateway.")
    typer.echo(f"{db.engine.url.database} takes no more messages. Delete it once all is well.")


@app.command()
def erase(
    number: Annotated[str, typer.Argument(help="The patient's number.")],
    authority: Annotated[str | None, typer.Option(help="Who issued it, if several did.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Erase one patient for good.

    Their messages, exams, decisions and results go. The audit log stays.
    """
    from gateway.record.identity import Authorities
    from gateway.store import audit, erasure

    chosen = settings(data_dir=data_dir)
    db, names = database(chosen, must_exist=True), Authorities(chosen)
    plan = erasure.plan(db, names, erasure.identify(db, names, number.strip(), authority))
    if not plan.messages and not plan.eyes:
        raise IsopterError(f"Nothing is stored about a patient with the number {number}.")
    numbers = ", ".join(f"{one.number!r} of {one.authority!r} (id {one.id})" for one in plan.patients)
    typer.echo(f"Numbers   {numbers}")
    typer.echo(
        f"Messages  {len(plan.messages):,}, of which {len(plan.shared):,} are about other patients too"
    )
    typer.echo(f"Eyes      {', '.join(plan.eyes) or 'none'}")
    if plan.delivered:
        typer.echo("Results were sent to other systems. Erasure leaves those copies where they are.")
    if dry_run:
        audit.command(db, "erase-preview", [one.id for one in plan.patients])
        return
    if not yes:
        typer.confirm("Erase all of this? It cannot be undone.", abort=True)
    if not erasure.erase(db, plan, audit.shell_user()):
        typer.echo("The database is being read, so old pages stay in its files until the gateway next stops.")
    typer.echo("Erased. Earlier backups still hold this patient.")
