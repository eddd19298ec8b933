"""isopter send and isopter inspect."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from isopter.cli import app
from tests.hl7.messages import exam, eye, grid, md, msh, obr, obx, oru
from tests.support.dialects import EXAMPLES, MAPPINGS
from tests.support.programs import free_port

MESSAGES = EXAMPLES / "messages"


@pytest.fixture
def isopter():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def test_send_takes_files_as_editors_save_them_and_shows_each_ack(isopter, listener, tmp_path):
    path = tmp_path / "two.hl7"
    path.write_bytes((oru() + oru(eye(), md("\x1b[2J"), header=msh(f10="M2"))).replace(b"\r", b"\n"))
    done = isopter("send", path, "--port", listener.port)
    assert done.exit_code == 1
    assert done.output.splitlines()[:2] == [f"{path}, message 1: AA M1", f"{path}, message 2: AE M2"]
    assert "OBX^2^5" in done.output and "\x1b" not in done.output
    assert isopter("send", MESSAGES / "own-layout.hl7", "--port", listener.port).exit_code == 0


def test_send_says_when_no_one_listens(isopter):
    complaint = str(isopter("send", MESSAGES, "--port", free_port()).exception)
    assert all(part in complaint for part in ("clinic-record.hl7, message 1", "Connection refused", "--cert"))


def test_inspect_shows_what_was_read_and_what_was_ignored(isopter):
    done = isopter("inspect", MESSAGES / "field-review.hl7", "--mapping", MAPPINGS)
    lines = [" ".join(line.split()) for line in done.output.splitlines()]
    assert done.exit_code == 0
    for line in (
        "read by field-review.yaml; answered AA",
        "OBR-7 Observation date time 202403120942 the exam's date",
        "OBX 10-61 PT01^Threshold 1 6, 13, 18, ... the sensitivity by number",
        "OBX 62 PDF^Report ^AP^PDF^Base64^JVBERi0= ignored: the mapping ignores this code",
        "Test duration: 392 s",
        "28 . 29 27 29 24 22 20 18",  # a left eye's blind spot is on the left
    ):
        assert line in lines


def test_inspect_says_why_a_message_would_be_held(isopter):
    done = isopter("inspect", MESSAGES / "octopus-export.hl7")
    assert (done.exit_code, "Held: OBX^1^3: the code '0401' is not mapped" in done.output) == (1, True)
    assert "--draft writes one" in done.output


def test_inspect_can_check_a_message_against_the_standard(isopter, tmp_path):
    path = tmp_path / "message.hl7"
    path.write_bytes(oru(eye(), md(f11="")))
    assert (
        isopter("inspect", path).exit_code
        == isopter("inspect", "--strict", MESSAGES / "own-layout.hl7").exit_code
        == 0
    )
    done = isopter("inspect", "--strict", path)
    assert (done.exit_code, "Not standard: Missing required child OBX.OBX_11" in done.output) == (1, True)


def test_a_draft_finds_the_codes_the_eye_and_the_orientation(isopter, tmp_path):
    values = [*(value + 10 for value in grid()[:34]), 0, *grid()[35:]]  # dark at the blind spot
    results = [obx(f"TH{number}^Point^L", value) for number, value in enumerate(values, 1)]
    body = oru("ZVF|LE", obx("7^Mean defect^L", 4), *results, order=obr(f4="9^Perimetry^L"))
    sample, mapping = tmp_path / "sample.hl7", tmp_path / "draft.yaml"
    sample.write_bytes(body)
    mapping.write_text(isopter("inspect", "--draft", sample).output)
    found = exam(body, mappings_dir=mapping)
    assert (found.eye, found.values, list(found.sensitivity)) == ("OS", {"md": -4}, values)


@pytest.mark.parametrize("sample", sorted(MESSAGES.iterdir()), ids=lambda path: path.stem)
def test_a_draft_is_always_a_valid_mapping(sample, isopter, tmp_path):
    mapping = tmp_path / "draft.yaml"
    mapping.write_text(isopter("inspect", "--draft", sample).output)
    assert "read by draft.yaml" in isopter("inspect", "--mapping", mapping, sample).output


def test_the_listener_does_not_load_hl7apy():
    modules = "gateway.listeners.mllp, gateway.formats.hl7.result_oru"
    check = f"import sys, {modules}; sys.exit('hl7apy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
