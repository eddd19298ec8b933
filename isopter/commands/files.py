"""Commands that take files: `assess` and `import`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from isopter.commands.common import DataDir, database, printable, settings
from ml.errors import IsopterError

if TYPE_CHECKING:
    from gateway.ingest.backlog import Tally
    from gateway.record.chart import Chart
    from isopter.api import EyeAssessment

    Assessed = tuple[Chart, list[EyeAssessment]]

app = typer.Typer()

Paths = Annotated[
    list[Path], typer.Argument(help="Files or folders of HL7, FHIR JSON, DICOM, CSV or Excel.", exists=True)
]
Encoding = Annotated[str, typer.Option(help="Of CSV files, such as cp1252.")]
DateOrder = Annotated[Literal["dmy", "mdy"] | None, typer.Option(help="How to read 01/02/2024 in a table.")]
Percentages = Annotated[
    Literal["fractions", "points"] | None,
    typer.Option(help="Whether 0.05 in a column of percentages is 5% or 0.05%."),
]
Authority = Annotated[
    str | None,
    typer.Option(help="Whose patient numbers a table holds, as HL7 names it in PID-3."),
]


class _Errors:
    """Tells of failures and notices on stderr."""

    def __init__(self) -> None:
        self.failures = 0

    def fail(self, failure: str) -> None:
        self.failures += 1
        print(printable(failure), file=sys.stderr)

    def notify(self, notice: str) -> None:
        print(f"Note: {printable(notice)}", file=sys.stderr)


@app.command()
def assess(
    paths: Paths,
    json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each eye.")] = False,
    horizons: Annotated[str, typer.Option(help="Years after the last test to forecast.")] = "1,2,5",
    report: Annotated[
        Path | None,
        typer.Option(
            help="Also write this HTML file, with a page to print for each patient.", dir_okay=False
        ),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(help="A model bundle of your own.", exists=True, file_okay=False)
    ] = None,
    encoding: Encoding = "utf-8",
    date_order: DateOrder = None,
    percentages: Percentages = None,
    authority: Authority = None,
) -> None:
    """Assess the exams in files, with no server and nothing stored."""
    from gateway.formats.tables.files import Spelling
    from gateway.ingest.files import Files
    from gateway.record.limits import site_limits
    from isopter.api import assess_charts

    try:
        years = [float(part) for part in horizons.split(",")]
    except ValueError:
        raise typer.BadParameter("give years such as 1,2,5", param_hint="--horizons") from None
    # `assess --report *.csv` must not overwrite the first of them.
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise typer.BadParameter("give a file name that ends in .html", param_hint="--report")
    chosen, errors = settings(), _Errors()
    limits = site_limits(chosen)
    spelling = Spelling.of(encoding, date_order, percentages, authority)
    charts = Files(chosen, spelling, errors.fail, errors.notify).charts(paths)
    if not charts:
        raise IsopterError("No exams were read.")
    assessed: Iterable[Assessed] = assess_charts(charts, years, bundle, limits)
    if report:
        assessed = list(assessed)
        _write_report(report, assessed)
    eyes = (eye for _, both in assessed for eye in both)
    sys.stdout.writelines(f"{line}\n" for line in ((eye.to_json() for eye in eyes) if json else _table(eyes)))
    if errors.failures:
        raise IsopterError(f"{errors.failures:,} could not be read. The results leave them out.")


@app.command("import")
def import_files(
    paths: Paths,
    data_dir: DataDir = None,
    encoding: Encoding = "utf-8",
    date_order: DateOrder = None,
    percentages: Percentages = None,
    authority: Authority = None,
) -> None:
    """Load a backlog of exams. It is safe to interrupt, and to run again."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from gateway.formats.tables.files import Spelling
    from gateway.ingest.backlog import Import
    from gateway.ingest.files import Files
    from gateway.ingest.replay import check_settings
    from gateway.store import audit
    from gateway.web.console.wording import count

    chosen, errors = settings(data_dir=data_dir), _Errors()
    spelling = Spelling.of(encoding, date_order, percentages, authority)
    files = Files(chosen, spelling, errors.fail, errors.notify)
    found = list(files.find(paths))
    if not found:
        raise IsopterError("There are no files to import.")
    db = database(chosen)
    check_settings(db, chosen)
    audit.command(db, "import", detail=f"began, with {count(len(found), 'file')}")
    named = "default_authority" in chosen.model_fields_set or (authority or "").upper() == "LOCAL"
    job = Import(db, files.readers, None if named else chosen.default_authority)
    console = Console(stderr=True, soft_wrap=True)
    columns = BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Opening", total=len(found) if len(found) > 1 else None)
            opened = progress.track(found, task_id=task) if len(found) > 1 else found
            for step, tally in enumerate(job.run(a for file in opened for a in files.arrivals(*file)), 1):
                progress.update(task, description=f"{tally.seen:,} messages")
                if not console.is_terminal and step % 50 == 0:
                    print(f"{tally.seen:,} messages so far", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to load the rest.", file=sys.stderr)
        raise typer.Exit(130) from None
    finally:
        print("\n".join(_summary(job.tally)))
    if job.tally.unnamed:
        errors.notify(
            f"patients were filed under the authority {chosen.default_authority}. Results from a feed that"
            " names another in PID-3 will not join them. See --authority and ISOPTER_DEFAULT_AUTHORITY."
        )
    audit.command(db, "import", detail=f"ended: {job.tally.read} read, {job.tally.held} held")
    if errors.failures:
        raise IsopterError(f"{errors.failures:,} could not be read. Fix them and import again.")


def _write_report(path: Path, assessed: Iterable["Assessed"]) -> None:
    from gateway.web.console.patient_report import reports

    page = reports(assessed)
    try:
        path.touch(mode=0o600)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise IsopterError(f"Cannot write {path}: {error.strerror}.") from None


def _summary(tally: "Tally") -> Iterator[str]:
    yield f"{tally.read:,} new, {tally.known:,} already stored, {tally.held:,} held."
    if tally.revised:
        yield f"{tally.revised:,} of the new rows replace an earlier row of the same eye and date."
    if tally.mended:
        yield f"{tally.mended:,} held earlier are now put right."
    for cause, count in tally.skipped.most_common():
        yield f"{count:,} skipped: {printable(cause)}"


def _table(eyes: Iterable["EyeAssessment"]) -> Iterator[str]:
    """The most pressing eye first, as on the console's worklist."""
    from gateway.record.results import urgency

    titles = "Patient", "Eye", "Priority", "Fields", "Last test", "Measured MD", "Slope", "Modelled MD"
    modelled = "dB/year (90%)", "Progression", "Rapid", "Central"
    ranked = sorted(((urgency(eye), _line(eye)) for eye in eyes), key=lambda pair: -pair[0])
    lines = [("Authority", *titles, *modelled, "Flags", "What to do"), *(line for _, line in ranked)]
    if len({line[0] for line in lines[1:]}) == 1:  # a number is ambiguous only among several
        lines = [line[1:] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def _line(eye: "EyeAssessment") -> tuple[str, ...]:
    from gateway.web.console import wording

    rate, risks = eye.shown_rate, (eye.progression, eye.rapid_worsening, eye.central_field)
    lately = " lately" if eye.overall_md_rate else ""
    slope = eye.measured and eye.measured.md_slope
    return (
        printable(eye.authority),
        printable(eye.patient_id),
        eye.eye,
        str(eye.priority),
        str(eye.fields_used),
        str(eye.last_test),
        f"{eye.measured.md:+z.1f}" if eye.measured else "-",
        f"{slope.estimate:+z.2f}" if slope else "-",
        f"{eye.md.estimate:+z.1f}" if eye.md else "-",
        f"{rate.estimate:+z.2f} ({rate.low:+z.2f} to {rate.high:+z.2f}){lately}" if rate else "-",
        *(f"{wording.percent(risk.probability)} {risk.level}" if risk else "-" for risk in risks),
        ", ".join(flag.code for flag in eye.flags),
        eye.priority.action if eye.priority else "",
    )
