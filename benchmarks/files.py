"""`isopter import` on a simulated backlog in each format: exams a second, and peak memory.

uv run python benchmarks/files.py [--exams 100000] [csv hl7 xlsx dicom]

The command runs as a user would run it, into an empty SQLite store unless ISOPTER_DATABASE_URL is set.
The baseline is what the format's usual library takes only to parse the same file.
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

sys.path.insert(0, str(Path(__file__).parents[1]))

from gateway.hl7.writer import oru
from gateway.identity import PatientId, Person
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import Pattern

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
BASELINE_EXAMS = 2000


def exams(count: int) -> Iterator[tuple[str, Exam]]:
    """Ten fields a patient, in order of date, as an archive exports them."""
    noise, patients = random.Random(0), count // 10
    for number in range(count):
        visit, patient = divmod(number, patients)
        values = {"md": round(noise.uniform(-12, 1), 2), "psd": round(noise.uniform(1, 9), 2)}
        points = tuple(map(float, noise.choices(range(-1, 36), k=54)))
        day = date(2010, 1, 1) + timedelta(visit // 2 * 365 + patient % 300)
        yield f"B{patient}", Exam(list(Eye)[visit % 2], day, None, values, Pattern.P24_2, points)


def rows(count: int) -> Iterator[list[object]]:
    yield list(TITLES)
    for patient, exam in exams(count):
        yield [patient, exam.eye.value, exam.day, BORN, *exam.values.values(), *map(int, exam.sensitivity)]


def write(form: str, count: int, folder: Path) -> Path:
    path = folder / f"{count}.{form}"
    if form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows(count))
    elif form == "hl7":
        person = Person("Sample", "Patient", BORN)
        with path.open("wb") as file:
            file.writelines(
                oru(exam, PatientId("HOSPITAL", patient), person) for patient, exam in exams(count)
            )
    elif form == "xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for row in rows(count):
            sheet.append(row)
        workbook.save(path)
    else:
        from tests.support.opv import encoded, opv

        path.mkdir()
        for number, (patient, exam) in enumerate(exams(count)):
            (path / f"{number}.dcm").write_bytes(encoded(opv(exam, patient)))
    return path


def measure(name: str, count: int, command: list[str]) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed: {' '.join(command)}")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(
        f"{name:28}{count:9,}{count / wall:10,.0f}{count / cpu:14,.0f}{usage.ru_maxrss / 1024:9.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["csv", "hl7"])
    parser.add_argument("--exams", type=int, default=100_000)
    options = parser.parse_args()
    print(f"{'':28}{'exams':>9}{'a second':>10}{'a CPU second':>14}{'peak MB':>9}")
    for form in options.formats:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            path = write(form, options.exams, folder)
            isopter = str(Path(sys.executable).with_name("isopter"))
            for run in "import", "import again":
                command = [isopter, "import", str(path), "--data-dir", str(folder / "data")]
                measure(f"{form}: {run}", options.exams, command)
            library, code = BASELINES[form]
            count = options.exams if form == "csv" else min(options.exams, BASELINE_EXAMS)
            sample = path if count == options.exams else write(form, count, folder)
            measure(
                f"{form}: {library}, parse only",
                count,
                [sys.executable, "-c", f"path = {str(sample)!r}\n{code}"],
            )


if __name__ == "__main__":
    main()
