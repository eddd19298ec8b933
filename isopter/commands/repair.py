"""status, replay and parked."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.record.states import State, Work
from isopter.commands.common import DataDir, database, existing_database, printable, settings, time_option
from ml.errors import IsopterError

if TYPE_CHECKING:
    from gateway.ingest.replay import Replay
    from gateway.store.database import Database

app = typer.Typer()
group = typer.Typer(help="List, retry or dismiss work that keeps failing.", no_args_is_help=True)
app.add_typer(group, name="parked")

_CHANGES_SHOWN = 20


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
    """Show what is stored and waiting, the workers and the models."""
    import msgspec

    from gateway.store import status as store
    from gateway.web.console.wording import count

    db = existing_database(data_dir)
    now, totals = store.status(db), store.totals(db)
    if as_json:
        typer.echo(msgspec.json.encode(msgspec.to_builtins(now) | msgspec.to_builtins(totals)))
        return

    def waiting(many: int, seconds: float, stuck: int = 0) -> str:
        oldest = f", the oldest for {_age(seconds)}" if many > stuck else ""
        return f"{many:,}{oldest}" + (f" ({stuck:,} parked)" if stuck else "")

    workers = [f"{w.name} on {w.device}, bundle {w.bundle}" for w in now.workers] or ["none is running"]
    deliveries = waiting(now.undelivered, now.oldest_undelivered_seconds, now.parked_deliveries)
    for label, value in [
        ("Messages", ", ".join(f"{many:,} {state}" for state, many in totals.messages.items()) or "0"),
        ("Assessed", f"{count(totals.eyes, 'eye')} of {count(totals.patients, 'patient')}"),
        ("Eyes waiting", waiting(now.pending, now.oldest_pending_seconds, now.parked_eyes)),
        ("Deliveries waiting", deliveries),
        ("Messages held", waiting(now.held, now.oldest_held_seconds)),
        ("Active bundle", now.bundle),
        *(("Worker", worker) for worker in workers),
    ]:
        typer.echo(f"{label:<20}{value}")


@app.command()
def replay(
    since: Annotated[datetime | None, time_option("Received from.")] = None,
    until: Annotated[datetime | None, time_option("Received before.")] = None,
    sender: Annotated[str | None, typer.Option(help="APPLICATION, or APPLICATION|FACILITY.")] = None,
    patient: Annotated[str | None, typer.Option(help="A patient's number.")] = None,
    state: Annotated[State | None, typer.Option(case_sensitive=False, help="Those in this state.")] = None,
    message: Annotated[
        list[int] | None, typer.Option(min=1, max=2**63 - 1, metavar="ID", help="A message; may be repeated.")
    ] = None,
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
    """Read stored messages again, under the present mappings.

    All of them, or those chosen. Live messages go first meanwhile.
    """
    from gateway.ingest import replay as replays
    from gateway.store import audit, messages, outbox

    chosen = {"since": since, "until": until, "sender": sender, "state": state, "messages": message}
    detail = ", ".join(f"{name} {value}" for name, value in chosen.items() if value)
    if (reassess or resend) and detail:
        raise IsopterError("--reassess and --resend work on eyes, not messages: only --patient narrows them.")
    site = settings(data_dir=data_dir)
    db = database(site, must_exist=True)
    patient_ids = None if patient is None else messages.patient_ids(db, patient)
    if patient_ids == []:
        raise IsopterError(f"No patient has the number {patient!r}.")

    def note(action: str) -> None:
        audit.command(db, action + "-preview" * dry_run, patient_ids or (), detail)

    queued = "would be queued" if dry_run else "are queued"
    if reassess:
        note("reassess")
        typer.echo(f"{sum(replays.reassess(db, patient_ids, dry_run)):,} patients {queued} for assessment.")
    if resend:
        note("resend")
        deliveries = outbox.resend(db, patient_ids, dry_run)
        typer.echo(f"{deliveries:,} deliveries {queued} again.")
        if not deliveries:
            typer.echo("Workers send results only where ISOPTER_FHIR_URL or ISOPTER_ORU_HOST is set.")
    if not (reassess or resend):
        ids = tuple(message) if message else None
        selection = messages.Selection(
            since=since, until=until, sender=sender, patient=patient, state=state, ids=ids
        )
        run = replays.Replay(db, site, selection, dry_run, restart)
        note("replay")
        _run(db, run, dry_run)


def _run(db: "Database", replay: "Replay", dry_run: bool) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from gateway.store import status as store

    if not replay.total and not replay.resumes_after:
        typer.echo("No stored message matches.")
        return
    if replay.resumes_after:
        typer.echo(f"Resuming after message {replay.resumes_after}; --restart starts again.")
    transitions: Counter[str] = Counter()
    changed = 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Replaying", total=replay.total)
        for step in replay:
            progress.advance(task, step.messages)
            transitions["unchanged"] += step.messages - step.expired - len(step.changes)
            transitions["left as read, since the body has expired"] += step.expired
            transitions.update(change.transition for change in step.changes)
            for change in step.changes[: max(_CHANGES_SHOWN - changed, 0)]:
                typer.echo(printable(str(change)))
            changed += len(step.changes)
    typer.echo(f"{changed:,} of {replay.total:,} messages {'would change' if dry_run else 'changed'}.")
    for transition, count in (+transitions).most_common():
        typer.echo(f"  {count:,} {transition}")
    if not dry_run and (held := store.status(db).held):
        typer.echo(f"Still held: {held:,}. `isopter parked list message` gives each cause.")


Ids = Annotated[list[str] | None, typer.Argument(help="As `isopter parked list` shows them.")]
Everything = Annotated[bool, typer.Option("--all", help="All parked work of this kind.")]


def _chosen(ids: list[str] | None, everything: bool) -> list[str] | None:
    if bool(ids) == everything:
        raise IsopterError("Give either ids or --all.")
    return ids or None


def _check_all_found(work: Work, ids: list[str] | None, count: int) -> None:
    if ids and (missed := len(set(ids)) - count):
        raise IsopterError(f"{missed} of those ids named nothing parked. See `isopter parked list {work}`.")


@group.command("list")
def list_parked(
    work: Annotated[Work | None, typer.Argument(help="One kind of work.")] = None,
    most: Annotated[int, typer.Option(min=1, help="How many of each kind.")] = 200,
    data_dir: DataDir = None,
) -> None:
    """Show held messages, and parked eyes and deliveries, each with its cause."""
    from gateway.store import audit, parked

    db = existing_database(data_dir)
    found = [parked.listing(db, kind, most + 1) for kind in ([work] if work else Work)]
    items = [item for some in found for item in some[:most]]
    audit.command(db, "view-parked", {item.patient_id for item in items if item.patient_id})
    for item in items:
        since = f"{item.since.astimezone():%Y-%m-%d %H:%M}"
        typer.echo(printable(f"{item.work} {item.id}  {since}  {item.about}  {item.cause}"))
    if any(len(some) > most for some in found):
        typer.echo(f"These are the oldest {most:,} of each kind. --most shows more.")
    if not items:
        typer.echo("Nothing is parked.")


@group.command()
def retry(work: Work, ids: Ids = None, everything: Everything = False, data_dir: DataDir = None) -> None:
    """Try parked work again. A message is read again under the present mappings."""
    from gateway.ingest import replay as replays
    from gateway.store import audit, parked

    site = settings(data_dir=data_dir)
    db, chosen = database(site, must_exist=True), _chosen(ids, everything)
    run = replays.Replay(db, site, parked.held(chosen), restart=True) if work is Work.MESSAGE else None
    count = run.total if run else parked.retry(db, work, chosen)
    audit.command(db, f"retry-{work}", *parked.for_audit(work, chosen, count))
    if run:
        _run(db, run, dry_run=False)
    else:
        typer.echo(f"{count:,} queued again.")
    _check_all_found(work, chosen, count)


@group.command()
def dismiss(work: Work, ids: Ids = None, everything: Everything = False, data_dir: DataDir = None) -> None:
    """Give up on parked work. A message's body is kept; an eye's outdated result is withdrawn."""
    from gateway.store import audit, parked

    db, chosen = existing_database(data_dir), _chosen(ids, everything)
    count = parked.dismiss(db, work, chosen)
    audit.command(db, f"dismiss-{work}", *parked.for_audit(work, chosen, count))
    typer.echo(f"{count:,} dismissed.")
    _check_all_found(work, chosen, count)
