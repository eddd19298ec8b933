"""tokens and audit."""

import time
from datetime import datetime
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

from isopter.commands.common import DataDir, database, existing_database, printable, settings, time_option
from ml.errors import IsopterError

app = typer.Typer()
group = typer.Typer(help="Create, list and revoke access tokens.", no_args_is_help=True)
app.add_typer(group, name="tokens")

_ENTRIES_SHOWN = 50
Name = Annotated[str, typer.Argument(help="Who holds it, as the audit log names them.")]


class OutputFormat(StrEnum):
    TEXT = "text"
    CSV = "csv"
    JSON = "json"


@group.command()
def create(
    name: Name,
    scope: Annotated[list[str], typer.Option(help="send, read, review, admin or monitor; may be repeated.")],
    data_dir: DataDir = None,
) -> None:
    """Make a token, and print it this once."""
    from gateway.store import audit, tokens

    words = " ".join(scope).lower().replace(",", " ").split()
    if not words or not set(words) <= set(tokens.Scope):
        raise IsopterError(f"A scope is one of {', '.join(tokens.Scope)}.")
    db = database(settings(data_dir=data_dir))
    secret = tokens.create(db, name, map(tokens.Scope, words))
    audit.command(db, "create-token", detail=f"{name}: {' '.join(words)}")
    typer.echo(secret)
    typer.echo(f"Only its hash is stored, in {db.engine.url}. Copy it now.", err=True)


@group.command("list")
def list_tokens(data_dir: DataDir = None) -> None:
    """Show each token's name, scopes and dates."""
    from gateway.store import tokens

    found = tokens.listed(existing_database(data_dir))
    width = max((len(token.name) for token in found), default=0)
    for token in found:
        scopes, revoked = ",".join(sorted(token.scopes)), token.revoked
        dates = f"made {token.created.astimezone():%Y-%m-%d}"
        dates += f", revoked {revoked.astimezone():%Y-%m-%d}" if revoked else ""
        typer.echo(f"{token.name:<{width}}  {scopes:<16}  {dates}")
    if not found:
        typer.echo("There are no tokens yet.")


@group.command()
def revoke(name: Name, data_dir: DataDir = None) -> None:
    """Revoke a token, and end the browser sessions that it began."""
    from gateway.store import audit, tokens

    db = existing_database(data_dir)
    tokens.revoke(db, name)
    audit.command(db, "revoke-token", detail=name)
    time.sleep(tokens.TRUST_SECONDS)
    typer.echo(f"{name} is revoked on every gateway.")


@app.command("audit")
def search_audit(
    actor: Annotated[str | None, typer.Option(help="A token's name, shell:USER or oidc:SUBJECT.")] = None,
    action: Annotated[str | None, typer.Option(help="As the log spells it.")] = None,
    patient: Annotated[str | None, typer.Option(help="A patient's number, or their id.")] = None,
    since: Annotated[datetime | None, time_option("From.")] = None,
    until: Annotated[datetime | None, time_option("Before.")] = None,
    output: Annotated[OutputFormat, typer.Option("--format", case_sensitive=False)] = OutputFormat.TEXT,
    most: Annotated[
        int | None, typer.Option(min=1, help="How many.", show_default="50 as text, else all")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Search or export the log of who saw and changed what."""
    import msgspec

    from gateway.store import audit

    db = existing_database(data_dir)
    ids = audit.patient_ids(db, patient) if patient else None
    wanted = audit.Filter(actor=actor, action=action, patients=ids, since=since, until=until)
    audit.command(db, "view-audit" if output is OutputFormat.TEXT else "export-audit")
    most = most or (_ENTRIES_SHOWN if output is OutputFormat.TEXT else None)
    entries = islice(audit.export(db, wanted), most)
    if output is OutputFormat.CSV:
        from gateway.web.console.pages import csv_text

        lines = csv_text([row] for row in audit.table(entries))
    elif output is OutputFormat.JSON:
        lines = (msgspec.json.encode(entry).decode() + "\n" for entry in entries)
    else:
        lines = (printable(str(entry)) + "\n" for entry in entries)
    typer.get_binary_stream("stdout").writelines(line.encode() for line in lines)
