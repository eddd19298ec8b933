"""`isopter assess` and the Python API."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

import isopter
from isopter.cli import app
from ml.clinical.exams import Eye
from tests.support.orus import fields

ROWS = [
    {"patient_id": patient, "eye": eye.value, "date": exam.day, "age": 65, "sensitivity": exam.sensitivity}
    for patient, eye, rate in (("007", Eye.OD, 0), ("007", Eye.OS, 0), ("<b>8", Eye.OD, -2.5))
    for exam in fields(8, eye, rate)
]


@pytest.fixture
def frame():
    frame = pd.DataFrame(ROWS)
    points = pd.DataFrame(list(frame.pop("sensitivity")), columns=[f"s{n}" for n in range(1, 55)])
    return frame.join(points)


@pytest.fixture
def path(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv(tmp_path / "fields.csv", index=False)
    return tmp_path / "fields.csv"


def assess(*arguments):
    return CliRunner().invoke(app, ["assess", *map(str, arguments)])


def test_json_has_a_line_for_each_eye_and_nothing_is_stored(path):
    result = assess(path, "--json", "--horizons", "0.5,3")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["patient_id"], line["eye"]) for line in lines] == [
        ("007", "OD"),
        ("007", "OS"),
        ("<b>8", "OD"),
    ]
    assert [forecast["years"] for forecast in lines[0]["forecast"]] == [0.5, 3]
    assert lines[2]["md_rate"]["estimate"] < -1 < lines[0]["md_rate"]["estimate"]
    assert (result.exit_code, list(path.parent.iterdir())) == (0, [path])


def test_the_table_puts_the_most_pressing_eye_first(path):
    titles, first, *_ = assess(path).stdout.splitlines()
    assert titles.startswith("Patient") and first.startswith("<b>8") and "progression" in first


def test_a_failed_row_is_listed_and_flagged_while_the_rest_are_printed(path):
    path.write_text(path.read_text() + "007,OD,2020-02-30,65" + ",20" * 54)
    result = assess(path, "--json")
    flags = [{flag["code"] for flag in json.loads(line)["flags"]} for line in result.stdout.splitlines()]
    assert ["incomplete" in codes for codes in flags] == [True, True, False]
    assert result.exit_code == 1 and "line 26: column date" in result.stderr


def test_the_report_has_each_patient_and_only_its_owner_can_read_it(path):
    assert assess(path, "--report", "report.html").exit_code == 0
    report = path.with_name("report.html")
    assert "007" in report.read_text() and "&lt;b&gt;8" in report.read_text()
    assert report.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "options", [["--report", "fields.csv"], ["--horizons", "soon"], ["--date-order", "x"]]
)
def test_a_wrong_option_is_a_usage_error(path, options):
    assert assess(path, *options).exit_code == 2


def test_dicts_frames_and_files_give_what_the_command_prints(frame, path):
    printed = assess(path, "--json").stdout.splitlines()
    typed = frame.assign(date=pd.to_datetime(frame.date)).convert_dtypes().set_index(["patient_id", "eye"])
    for exams in ROWS, iter(ROWS), frame, typed, path, [str(path)]:
        assert [eye.to_json() for eye in isopter.assess(exams)] == printed


def test_results_flatten_into_a_frame():
    results = pd.DataFrame(eye.to_row() for eye in isopter.assess(ROWS))
    assert results.sort_values("md_rate").patient_id.iloc[0] == "<b>8"


def test_a_bad_row_raises_unless_warnings_are_asked_for(frame):
    frame.loc[3, "eye"] = None
    with pytest.raises(isopter.UnreadInput, match="row 3: column eye: it is empty"):
        isopter.assess(frame)
    with pytest.warns(UserWarning, match="row 3"):
        assert len(isopter.assess(frame, errors="warn")) == 3


def test_importing_the_package_loads_nothing_heavy():
    code = "import isopter, sys; sys.exit(bool({'numpy', 'torch', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_one_number_from_two_authorities_is_told_apart(frame, path):
    assert "Authority" not in assess(path).stdout
    both = pd.concat([frame.assign(authority="NORTH"), frame.assign(authority="WEST")])
    both.to_csv(path, index=False)
    assert {line.split()[0] for line in assess(path).stdout.splitlines()} == {"Authority", "NORTH", "WEST"}
    with pytest.warns(UserWarning, match="two patients"):
        assert {eye.to_row()["authority"] for eye in isopter.assess(both)} == {"NORTH", "WEST"}


def test_the_table_gives_an_accelerating_eye_its_recent_rate(path):
    days = pd.date_range("2012-01-01", periods=24, freq="6MS")
    md = [-2 - 1.5 * max(test - 18, 0) for test in range(24)]
    pd.DataFrame({"patient_id": "1", "eye": "OD", "date": days, "age": 60, "md": md}).to_csv(
        path, index=False
    )
    (eye,) = isopter.assess(path)
    assert eye.md_rate.estimate < eye.overall_md_rate.estimate - 0.5
    assert f"{eye.md_rate.estimate:+.2f} (" in (table := assess(path).stdout) and "lately" in table
