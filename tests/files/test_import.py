"""Importing into a real store, again and again."""

import itertools
import os
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from gateway.ingest.backlog import Import
from gateway.ingest.files import Files
from gateway.ingest.replay import Replay, note_settings
from gateway.record.identity import PatientId
from gateway.record.messages import State
from gateway.settings import Settings
from gateway.store import audit, charts, messages
from gateway.store.database import Database
from gateway.store.messages import Selection
from isopter.cli import app
from tests.support.gateway import ISOPTER, environment
from tests.support.opv import encoded, opv
from tests.support.orus import fields, orus

PATIENT = PatientId("LOCAL", "1")
HEADER = "patient_id,eye,date,birth_date,md"
A, B, C = (f"1,OD,202{n}-01-15,1950-06-01,-{n}" for n in (1, 2, 3))


@pytest.fixture
def load(db, tmp_path):
    names = itertools.count()

    def load(*rows, header=HEADER):
        path = tmp_path / f"{next(names)}.csv"
        path.write_text("\n".join([header, *rows]))
        files = Files(Settings(), fail=lambda failure: None)
        job = Import(db, files.readers)
        list(job.run(arrival for found in files.find([path]) for arrival in files.arrivals(*found)))
        return job.tally

    return load


def chart(db):
    return charts.load(db, [PATIENT.id])[PATIENT.id]


def mds(db):
    return [entry.exam.values["md"] for entry in chart(db).exams]


def count(db, state=None):
    return messages.extent(db, Selection(state=state))[0]


def test_a_rerun_or_an_overlapping_file_stores_each_row_once(db, load):
    load(A, B)
    assert load(A, B).known == 2
    tally = load(*(row.replace(",", ";") + ",0" for row in (C, B)), header=HEADER.replace(",", ";"))
    assert (tally.read, tally.known, count(db), mds(db)) == (1, 1, 3, [-1, -2, -3])


def test_a_changed_row_replaces_its_exam_and_the_old_file_does_not_undo_it(db, load):
    load(A, B)
    ids = [entry.exam.id for entry in chart(db).exams]
    for md in "-9", "-5":
        assert load(A, B[:-2] + md).revised == 1
    load(A, B)
    assert mds(db) == [-1, -5]
    assert [entry.exam.id for entry in chart(db).exams] == ids
    assert [step.changes for step in Replay(db, Settings(), Selection())] == [[]]


def test_a_second_test_of_the_day_from_another_file_is_stored_once_beside_the_first(db, load):
    tallies = [load(row, header=HEADER + ",psd") for row in (B + ",3", B + ".7,4") * 2]
    assert ([tally.read for tally in tallies], sorted(mds(db))) == ([1, 1, 0, 0], [-2.7, -2])


def test_a_fixed_birth_date_leaves_no_conflict(db, load):
    load(A, B.replace("1950", "1905"))
    assert chart(db).birth_date_conflict
    load(A, B)
    assert not chart(db).birth_date_conflict


def test_a_row_can_be_withdrawn(db, load):
    load(A, B)
    load(B + ",withdrawn", header=HEADER + ",exam_status")
    load(A, B)
    assert mds(db) == [-1]
    load(B + ".5")
    assert mds(db) == [-1, -2.5]


@pytest.mark.parametrize("mistake", [B + ",withdrawn", B + ".5,"])
def test_a_row_marked_corrected_brings_back_its_earlier_values(db, load, mistake):
    for row in B + ",", mistake, B + ",corrected":
        assert load(row, header=HEADER + ",exam_status").read == 1
    assert load(row, header=HEADER + ",exam_status").known == 1
    assert mds(db) == [-2]


@pytest.mark.parametrize(("right", "wrong"), [(",-2", ",-200"), ("OD", "0D"), ("2022", "2202")])
def test_a_held_row_marks_its_patient_until_it_is_put_right(db, load, right, wrong):
    for _ in range(2):
        assert load(A, B.replace(right, wrong)).held == 1
    assert chart(db).incomplete and count(db, State.HELD) == 1
    assert load(A, B).mended == 1
    assert (chart(db).incomplete, count(db, State.HELD), mds(db)) == (False, 0, [-1, -2])


def test_the_other_eyes_like_row_does_not_put_a_held_row_right(db, load):
    load(A.replace("OD", "0S"), A)
    load(A)
    assert chart(db).incomplete and count(db, State.HELD) == 1


def isopter(tmp_path, *arguments):
    command = [ISOPTER, *map(str, arguments), "--data-dir", str(tmp_path / "data")]
    return subprocess.Popen(
        command,
        env=environment(),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def imported(tmp_path, *arguments):
    """In this process."""
    return CliRunner().invoke(
        app, ["import", *map(str, arguments)], env={"ISOPTER_DATA_DIR": str(tmp_path / "data")}
    )


def test_a_folder_of_every_format_is_loaded_and_audited(tmp_path):
    folder = tmp_path / "backlog"
    (folder / "perimeter").mkdir(parents=True)
    first, second, third = fields(3)
    (folder / "feed.001").write_bytes(b"".join(orus(PATIENT, [first, second])))
    (folder / "perimeter/IM0001").write_bytes(encoded(opv(third, "1", None, "19550214")))
    (folder / "old.csv").write_text(f"{HEADER}\n{A}\n1,OD,2021-02-31,,-1\n")
    (folder / "~$old.xlsx").write_bytes(b"lock")
    (folder / "notes.docx").write_bytes(b"PK")
    (folder / "lost.hl7").touch()
    os.mkfifo(folder / "pipe")
    done = imported(tmp_path, folder)
    errors = done.stderr
    assert (done.exit_code, done.stdout) == (1, "4 new, 0 already stored, 1 held.\n")
    assert "old.csv, line 3: column date" in errors and "notes.docx: not read" in errors
    assert "lost.hl7: the file holds no message" in errors
    db = Database.open(Settings(data_dir=tmp_path / "data"))
    assert len(chart(db).exams) == 4
    assert [entry.action for entry in audit.search(db, audit.Filter(), 10)] == ["import", "import"]


def test_a_table_does_not_silently_start_second_charts_beside_a_feeds(tmp_path):
    (tmp_path / "feed.hl7").write_bytes(orus(PatientId("HOSPITAL", "1"), fields(1))[0])
    (tmp_path / "old.csv").write_text(f"{HEADER}\n{A}")
    imported(tmp_path, tmp_path / "feed.hl7")
    refused = imported(tmp_path, tmp_path / "old.csv")
    assert refused.stdout.startswith("0 new") and "--authority HOSPITAL" in str(refused.exception)
    imported(tmp_path, tmp_path / "old.csv", "--authority", "hospital")
    (ids,) = charts.patient_ids(db := Database.open(Settings(data_dir=tmp_path / "data")))
    assert [len(chart.exams) for chart in charts.load(db, ids).values()] == [2]


def test_an_import_that_lacks_the_gateways_settings_stores_nothing(tmp_path):
    db = Database.open(Settings(data_dir=tmp_path / "data"))
    note_settings(db, Settings(default_authority="HOSPITAL"))
    (tmp_path / "old.csv").write_text(f"{HEADER}\n{A}")
    assert "ISOPTER_DEFAULT_AUTHORITY" in str(imported(tmp_path, tmp_path / "old.csv").exception)
    assert count(db) == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_import_is_finished_by_a_rerun(tmp_path, how):
    rows = [f"{number},OD,2021-01-15,1950-06-01,-1" for number in range(4000)]
    rows[500] += "x"
    path = tmp_path / "large.csv"
    path.write_text("\n".join([HEADER, *rows]))
    running = isopter(tmp_path, "import", path)
    assert "line 502" in running.stderr.readline()
    running.send_signal(how)
    running.communicate(timeout=60)
    db = Database.open(Settings(data_dir=tmp_path / "data"))
    stored = count(db, State.READ)
    assert 0 < stored < 3999
    output = imported(tmp_path, path).stdout
    assert output == f"{3999 - stored:,} new, {stored:,} already stored, 1 held.\n"
    assert count(db) == 4000
