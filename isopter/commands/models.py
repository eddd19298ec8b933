"""Train, judge and switch model bundles."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isopter.commands.common import DataDir, database, existing_database, settings
from ml.errors import IsopterError
from ml.papers import Paper

if TYPE_CHECKING:
    from ml.training.cases import Patients

app = typer.Typer()
models = typer.Typer(help="List, activate and roll back the gateway's model bundles.", no_args_is_help=True)
app.add_typer(models, name="models")

SHIPPED = "shipped"
Paths = Annotated[list[Path] | None, typer.Argument(help="Files or folders of exams, in any input format.")]
Store = Annotated[bool, typer.Option("--store", help="Read the exams that the gateway has stored.")]
Seed = Annotated[int, typer.Option(min=0, help="The same data and seed give the same result.")]
Effort = Annotated[float, typer.Option(min=0.001, help="Scales the steps taken and the eyes simulated.")]
WhichPaper = Annotated[Paper | None, typer.Option(help="Reproduce this published model instead.")]


def _patients(paths: list[Path] | None, store: bool, data_dir: Path | None) -> "Patients":
    from gateway.ingest.files import read_histories
    from gateway.store.charts import stored_histories

    if not paths and not store:
        raise IsopterError("Name the files to read, or give --store to use the gateway's own exams.")
    chosen = settings(data_dir=data_dir)
    stored = stored_histories(database(chosen, must_exist=True)) if store else []
    return stored + (read_histories(paths, chosen) if paths else [])


def _writable(folder: Path) -> None:
    """Before the work, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        raise IsopterError(f"Cannot write to {folder}: {fault.strerror}.") from fault


def _reproduce(paper: Paper, patients: "Patients", seed: int, effort: float, out: Path) -> None:
    from rich.console import Console

    from ml.papers import reproduce

    with Console(stderr=True).status(f"Reproducing {paper}"):
        reproduction = reproduce(paper, patients, seed, effort)
    reproduction.save(out)
    typer.echo(reproduction.markdown())


@app.command()
def train(
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to.")],
    paths: Paths = None,
    store: Store = False,
    fine_tune: Annotated[
        str | None,
        typer.Option(metavar="BUNDLE", help=f"Start from this bundle's folder, or from '{SHIPPED}'."),
    ] = None,
    seed: Seed = 0,
    effort: Effort = 1.0,
    paper: WhichPaper = None,
    data_dir: DataDir = None,
) -> None:
    """Fit the models to a clinic's exams, and write a bundle.

    15% of patients are kept for `evaluate`.
    """
    from rich.console import Console
    from rich.progress import Progress

    from ml.models.bundle import ModelBundle, write_files
    from ml.training import train as training

    start = None if fine_tune is None else ModelBundle.load(None if fine_tune == SHIPPED else Path(fine_tune))
    patients = _patients(paths, store, data_dir)
    _writable(out)
    if paper:
        _reproduce(paper, patients, seed, effort, out)
        return
    with Progress(console=Console(stderr=True)) as progress:
        files = training.train(patients, seed, effort, start, progress)
    version = ModelBundle.from_files(files).version
    write_files(files, out)
    typer.echo(
        f"Wrote bundle {version} to {out}. Judge it with `isopter evaluate --bundle {out}` on the same exams."
    )


@app.command()
def evaluate(
    paths: Paths = None,
    store: Store = False,
    bundle: Annotated[Path | None, typer.Option(help="A bundle's folder.", show_default=SHIPPED)] = None,
    out: Annotated[Path, typer.Option(help="The folder to write the report to.")] = Path("evaluation"),
    all_patients: Annotated[
        bool,
        typer.Option("--all-patients", help="Score everyone: for a bundle that was not trained on them."),
    ] = False,
    list_patients: Annotated[
        bool, typer.Option("--list-patients", help="Only print the ids of the patients who would be scored.")
    ] = False,
    seed: Seed = 0,
    effort: Effort = 1.0,
    paper: WhichPaper = None,
    data_dir: DataDir = None,
) -> None:
    """Score a bundle, and write a report with plots.

    It uses the patients that `train` keeps for testing.
    """
    from ml.models.bundle import ModelBundle
    from ml.training import evaluation
    from ml.training.split import Share, share

    patients = _patients(paths, store, data_dir)
    scored = [eye for eye in patients if all_patients or share(eye[0]) is Share.TEST]
    if list_patients:
        typer.echo("\n".join(sorted({patient for patient, _ in scored})))
        return
    _writable(out)
    if paper:
        _reproduce(paper, patients, seed, effort, out)
    else:
        typer.echo(evaluation.evaluate(scored, ModelBundle.load(bundle), out, seed, effort))
    typer.echo(f"The report is {out / 'report.md'}.", err=True)


@models.command("list")
def list_bundles(data_dir: DataDir = None) -> None:
    """Show the shipped bundle and the stored ones. A star marks the active one."""
    from gateway.store import model_bundles
    from ml.models.bundle import BundleError, ModelBundle

    db = existing_database(data_dir)
    for version in (None, *model_bundles.listing(db)):
        try:
            files = None if version is None else model_bundles.content(db, version)
            bundle = ModelBundle.load(device="cpu") if files is None else ModelBundle.from_files(files, "cpu")
            about = f"{bundle.version}{'' if version else f' ({SHIPPED})'}  {bundle.manifest.provenance}"
        except BundleError as fault:
            about = f"{version or SHIPPED}  {fault}"
        typer.echo(f"{'*' if version == model_bundles.active(db) else ' '} {about}")


@models.command()
def activate(
    bundle: Annotated[str, typer.Argument(help=f"A bundle's folder, a stored version, or '{SHIPPED}'.")],
    data_dir: DataDir = None,
) -> None:
    """Check a bundle, store it, and have every worker switch to it."""
    from gateway.store import model_bundles
    from ml.models.bundle import ModelBundle, read_files

    db = existing_database(data_dir)
    if bundle in (SHIPPED, ModelBundle.load(device="cpu").version):
        model_bundles.activate(db, None)
    else:
        files = model_bundles.content(db, bundle) or read_files(Path(bundle))
        version = ModelBundle.from_files(files, "cpu").version
        model_bundles.add(db, version, files)
        model_bundles.activate(db, version)
    _announce(model_bundles.active(db))


@models.command()
def rollback(data_dir: DataDir = None) -> None:
    """Return to the bundle that was active before this one."""
    from gateway.store import model_bundles

    _announce(model_bundles.roll_back(existing_database(data_dir)))


def _announce(version: str | None) -> None:
    name = f"Bundle {version}" if version else "The shipped bundle"
    typer.echo(f"{name} is active. Workers switch by themselves.")
    typer.echo("Stored results stay as they are until an eye's next exam, or `isopter replay --reassess`.")
