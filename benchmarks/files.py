"""Start-up, `assess`, `import` and DICOM C-STORE, on small and large inputs and both databases.

    python -m benchmarks.files [--exams 100000] [start csv hl7 xlsx dicom]

Each command runs as a user would run it, and its wall time includes its start. The baseline is what the
format's usual library takes only to parse the same file. It needs PostgreSQL's and DCMTK's programs.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import Pattern
from tests.support.gateway import ISOPTER, Gateway, environment
from tests.support.programs import eventually, free_port, program
from tests.support.servers import Postgres

BORN = date(1950, 6, 1)
TITLES = ["patient_id", "eye", "date", "birth_date", "md", "psd", *(f"s{n}" for n in range(1, 55))]
BASELINES = {
    "csv": ("pandas", "import pandas; pandas.read_csv(path)"),
    "xlsx": ("pandas", "import pandas; pandas.read_excel(path)"),
    "hl7": (
        "python-hl7",
        "import hl7\nfor m in open(path, newline='').read().split('MSH|')[1:]: hl7.parse('MSH|' + m)",
    ),
    "dicom": (
        "pydicom",
        "import pydicom, glob\nfor f in glob.glob(path + '/*'): list(pydicom.dcmread(f).iterall())",
    ),
}
# A child's peak memory is never less than its parent's, so a small process starts and times each command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
WARM_UP = (
    "import alembic.command, gateway.ingest.backlog, gateway.ingest.files, gateway.listeners.cstore,"
    " gateway.server, hl7, isopter.cli, openpyxl, pandas, psycopg, rich.progress, workers.worker"
)
SMALL = 10
# Of --exams. The slower formats get fewer, as writing them takes longer than the benchmark.
SHARES = {"csv": 1, "hl7": 1, "xlsx": 0.2, "dicom": 0.02}


def exams(count: int, one_eye: bool) -> Iterator[tuple[str, Exam]]:
    """Ten fields a patient, in order of date, as an archive exports them; or one eye's, monthly."""
    noise, patients = random.Random(0), count // 10
    for number in range(count):
        visit, patient = divmod(number, patients)
        values = {"md": round(noise.uniform(-12, 1), 2), "psd": round(noise.uniform(1, 9), 2)}
        # Points that contradicted the MD would be held.
        level = round(30 + values["md"])
        points = tuple(map(float, noise.choices(range(level - 5, level + 6), k=54)))
        day = date(2010, 1, 1) + timedelta(visit // 2 * 365 + patient % 300)
        eye = list(Eye)[visit % 2]
        if one_eye:
            patient, eye, day = 0, Eye.OD, date(2005, 1, 1) + timedelta(30 * number)
        yield f"B{patient}", Exam(eye, day, None, values, Pattern.P24_2, points)


def rows(tests: Iterator[tuple[str, Exam]]) -> Iterator[list[object]]:
    yield list(TITLES)
    for patient, exam in tests:
        yield [patient, exam.eye.value, exam.day, BORN, *exam.values.values(), *map(int, exam.sensitivity)]


def write(form: str, count: int, folder: Path, one_eye: bool = False) -> Path:
    path, tests = folder / f"{count}{'-of-one-eye' * one_eye}.{form}", exams(count, one_eye)
    if form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows(tests))
    elif form == "hl7":
        person = Person("Sample", "Patient", BORN)
        with path.open("wb") as file:
            file.writelines(oru(exam, PatientId("HOSPITAL", patient), person) for patient, exam in tests)
    elif form == "xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for row in rows(tests):
            sheet.append(row)
        workbook.save(path)
    else:
        from tests.support.opv import encoded, opv

        path.mkdir()
        for number, (patient, exam) in enumerate(tests):
            (path / f"{number}.dcm").write_bytes(encoded(opv(exam, patient)))
    return path


def show(name: str, count: int, seconds: float, megabytes: float = 0) -> None:
    figures = (f"{figure:,.0f}" if figure else "" for figure in (count, count / seconds, megabytes))
    print("| {} | {:.2f} | {} | {} | {} |".format(name, seconds, *figures), flush=True)


def run(name: str, count: int, *command: object, **settings: object) -> None:
    launch = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, env=environment(**settings), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed: {done.stderr}")
    show(name, count, *map(float, done.stdout.split()))


def stores(postgres: Postgres) -> Iterator[tuple[str, dict[str, object]]]:
    """The settings of an empty store on each database."""
    for name, url in ("SQLite", ""), ("PostgreSQL", postgres.new_database()):
        with tempfile.TemporaryDirectory() as folder:
            yield name, {"data_dir": Path(folder, "data"), "database_url": url}


def starting(postgres: Postgres, folder: Path) -> None:
    run("`isopter --help`", 0, ISOPTER, "--help")
    for database, settings in stores(postgres):
        for which in "a first", "a later":
            start = time.perf_counter()
            with Gateway(folder, **settings) as gateway:
                show(
                    f"{which} `serve` on {database}, until it takes messages", 0, time.perf_counter() - start
                )
                eventually(lambda: gateway.status()["workers"], 120)
                show("the same, until its worker runs", 0, time.perf_counter() - start)
                gateway.stop()
        run(f"`isopter status` on {database}", 0, ISOPTER, "status", **settings)


def storing(postgres: Postgres, path: Path, count: int) -> None:
    # pynetdicom installs a script of the same name.
    storescu = Path(program("dcmdump")).with_name("storescu")
    for database, settings in stores(postgres):
        with Gateway(path.parent, "--no-worker", dicom_port=(port := free_port()), **settings):
            command = (
                "env",
                "TCP_NODELAY=1",
                storescu,
                "--required",
                "--scan-directories",
                "127.0.0.1",
                port,
                path,
            )
            start = time.perf_counter()
            subprocess.run(list(map(str, command)), check=True)
            show(f"dicom: C-STORE on one association, {database}", count, time.perf_counter() - start)


def reading(form: str, large: int, postgres: Postgres, folder: Path) -> None:
    run(f"{form}: assess one eye", 200, ISOPTER, "assess", write(form, 200, folder, one_eye=True), "--json")
    for count in SMALL, large:
        path = write(form, count, folder)
        run(f"{form}: assess", count, ISOPTER, "assess", path, "--json")
        for database, settings in stores(postgres):
            run(f"{form}: import, {database}", count, ISOPTER, "import", path, **settings)
            if count == large:
                run(f"{form}: import again, {database}", count, ISOPTER, "import", path, **settings)
    if form == "dicom":
        storing(postgres, path, large)
    library, code = BASELINES[form]
    # python-hl7 would take minutes.
    count = min(large, 2000) if form == "hl7" else large
    sample = path if count == large else write(form, count, folder)
    run(f"{form}: {library}, parse only", count, sys.executable, "-c", f"path = {str(sample)!r}\n{code}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["start", *SHARES])
    parser.add_argument("--exams", type=int, default=100_000, help="in the large CSV and HL7 files")
    options = parser.parse_args()
    print("| | Seconds | Exams | Exams a second | Peak MB |\n|---|--:|--:|--:|--:|")
    with Postgres() as postgres, tempfile.TemporaryDirectory() as bytecode:
        # An installation compiles its modules once. Where that is turned off, each start takes seconds more.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode)
        subprocess.run([sys.executable, "-c", WARM_UP], check=True)
        for part in options.parts:
            with tempfile.TemporaryDirectory() as folder:
                if part == "start":
                    starting(postgres, Path(folder))
                else:
                    reading(part, max(round(options.exams * SHARES[part]), 2 * SMALL), postgres, Path(folder))


if __name__ == "__main__":
    main()
