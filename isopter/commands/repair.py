"""status, replay and parked."""

from collections import Counter
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from isopter.commands.common import DataDir, existing_database, moment, printable, settings
from ml.errors import IsopterError

if TYPE_CHECKING:
    from gateway.replay import Replay

app = typer.Typer()
parked = typer.Typer(help="List, retry or dismiss work that keeps failing.", no_args_is_help=True)
app.add_typer(parked, name="parked")

_CHANGES_SHOWN = 20


class MessageState(StrEnum):
    READ = "read"
    SKIPPED = "skipped"
    HELD = "held"
    DISMISSED = "dismissed"


class Work(StrEnum):
    MESSAGE = "message"
    EYE = "eye"
    DELIVERY = "delivery"


def _age(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


@app.command()
def status(
    data_dir: DataDir = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what is stored, what is waiting, the workers and the active models."""
    import msgspec

    from gateway.store import status as store

    db = existing_database(data_dir)
    now, totals = store.status(db), store.totals(db)
    if as_json:
        typer.echo(msgspec.json.encode(msgspec.to_builtins(now) | msgspec.to_builtins(totals)))
        return

    def waiting(count: int, seconds: float, stuck: int = 0) -> str:
        oldest = f", the oldest for {_age(seconds)}" if count > stuck else ""
        return f"{count:,}{oldest}" + (f" ({stuck:,} parked)" if stuck else "")

    workers = [f"{w.name} on {w.device}, bundle {w.bundle}" for w in now.workers] or ["none is running"]
    for label, value in [
        ("Messages", ", ".join(f"{count:,} {state}" for state, count in totals.messages.items()) or "0"),
        ("Assessed", f"{totals.eyes:,} eyes of {totals.patients:,} patients"),
        ("Eyes waiting", waiting(now.pending, now.oldest_pending_seconds, now.parked_eyes)),
        (
            "Deliveries waiting",
            waiting(now.undelivered, now.oldest_undelivered_seconds, now.parked_deliveries),
        ),
        ("Messages held", waiting(now.held, now.oldest_held_seconds)),
        ("Active bundle", now.bundle),
        *(("Worker", worker) for worker in workers),
    ]:
        typer.echo(f"{label:<20}{value}")


@app.command()
def replay(
    since: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="Received from.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="Received before.")
    ] = None,
    sender: Annotated[str | None, typer.Option(help="As the console and `isopter parked` name it.")] = None,
    patient: Annotated[str | None, typer.Option(help="A patient's number.")] = None,
    state: Annotated[MessageState | None, typer.Option(case_sensitive=False)] = None,
    message: Annotated[list[int] | None, typer.Option(help="A message's id; may be repeated.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Do not resume an interrupted replay.")] = False,
    reassess: Annotated[
        bool, typer.Option("--reassess", help="Assess eyes again, as for a new bundle.")
    ] = False,
    resend: Annotated[
        bool, typer.Option("--resend", help="Send results again to a server that lost them.")
    ] = False,
    data_dir: DataDir = None,
) -> None:
    """Read stored messages again: all of them, or those chosen. Live messages go first meanwhile."""
    from gateway import replay as replays
    from gateway.messages import State
    from gateway.readers import Readers
    from gateway.store import audit, messages, outbox

    db = existing_database(data_dir)
    if patient and not messages.patient_ids(db, patient):
        raise IsopterError(f"No patient has the number {patient}.")
    if not dry_run:
        chosen = {"since": since, "until": until, "sender": sender, "state": state, "messages": message}
        detail = ", ".join(f"{name} {value}" for name, value in chosen.items() if value)
        action = "reassess" if reassess else "resend" if resend else "replay"
        audit.command(db, action, messages.patient_ids(db, patient) if patient else (), detail)
    if reassess or resend:
        if since or until or sender or state or message:
            raise IsopterError(
                "--reassess and --resend work on eyes, not messages: only --patient narrows them."
            )
        if reassess:
            count = sum(replays.reassess(db, patient, dry_run))
            typer.echo(f"{count:,} patients {'would be' if dry_run else 'are'} queued for assessment.")
        if resend:
            count = outbox.resend(db, messages.patient_ids(db, patient) if patient else None, dry_run)
            typer.echo(f"{count:,} deliveries {'would be' if dry_run else 'are'} queued again.")
        return
    ids = tuple(message) if message else None
    selection = messages.Selection(since, until, sender, patient, state and State(state), ids=ids)
    _run(replays.Replay(db, Readers(settings()), selection, dry_run, restart), dry_run)


def _run(replay: "Replay", dry_run: bool) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if replay.resumes_after:
        typer.echo(f"Resuming after message {replay.resumes_after}; --restart starts again.")
    outcomes: Counter[str] = Counter()
    changed = 0
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
    ) as progress:
        task = progress.add_task("Replaying", total=replay.total)
        for step in replay:
            progress.advance(task, step.messages)
            outcomes["unchanged"] += step.messages - step.expired - len(step.changes)
            outcomes["left as read, since the body has expired"] += step.expired
            outcomes.update(change.outcome for change in step.changes)
            for change in step.changes[: max(_CHANGES_SHOWN - changed, 0)]:
                typer.echo(printable(str(change)))
            changed += len(step.changes)
    typer.echo(f"{changed:,} of {replay.total:,} messages {'would change' if dry_run else 'changed'}.")
    for outcome, count in (+outcomes).most_common():
        typer.echo(f"  {count:,} {outcome}")


Ids = Annotated[list[str] | None, typer.Argument(help="As `isopter parked list` shows them.")]
Everything = Annotated[bool, typer.Option("--all", help="All parked work of this kind.")]


def _chosen(ids: list[str] | None, everything: bool) -> list[str] | None:
    if bool(ids) == everything:
        raise IsopterError("Give either ids or --all.")
    return ids or None


@parked.command("list")
def list_parked(
    work: Annotated[Work | None, typer.Argument(help="One kind of work.")] = None,
    most: Annotated[int, typer.Option(help="How many of each kind.")] = 200,
    data_dir: DataDir = None,
) -> None:
    """Show held messages, and parked eyes and deliveries, each with its cause."""
    from gateway.store import audit
    from gateway.store import parked as store

    db = existing_database(data_dir)
    items = [item for kind in store.Work if work in (None, kind) for item in store.listing(db, kind, most)]
    audit.command(db, "list parked", {item.patient_id for item in items if item.patient_id})
    for item in items:
        since = f"{item.since.astimezone():%Y-%m-%d %H:%M}"
        typer.echo(printable(f"{item.work} {item.id}  {since}  {item.about}  {item.cause}"))
    if not items:
        typer.echo("Nothing is parked.")


@parked.command()
def retry(work: Work, ids: Ids = None, everything: Everything = False, data_dir: DataDir = None) -> None:
    """Try parked work again. A message is read again under the present mappings."""
    from gateway import replay as replays
    from gateway.readers import Readers
    from gateway.store import audit
    from gateway.store import parked as store

    db, chosen = existing_database(data_dir), _chosen(ids, everything)
    audit.command(db, f"retry {work}", detail=" ".join(chosen or ["all"]))
    if work is Work.MESSAGE:
        _run(replays.Replay(db, Readers(settings()), store.held(chosen), restart=True), dry_run=False)
    else:
        typer.echo(f"{store.retry(db, store.Work(work), chosen):,} queued again.")


@parked.command()
def dismiss(work: Work, ids: Ids = None, everything: Everything = False, data_dir: DataDir = None) -> None:
    """Give up on parked work. A message's body is kept; an eye's outdated result is withdrawn."""
    from gateway.store import audit
    from gateway.store import parked as store

    db, chosen = existing_database(data_dir), _chosen(ids, everything)
    audit.command(db, f"dismiss {work}", detail=" ".join(chosen or ["all"]))
    typer.echo(f"{store.dismiss(db, store.Work(work), chosen):,} dismissed.")
