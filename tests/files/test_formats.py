"""A format is one entry of FORMATS, and none stands in for another."""

import runpy
import subprocess
import sys
from enum import StrEnum

import pytest

from gateway.formats import registry
from gateway.formats.adapter import Adapter
from gateway.formats.registry import FORMATS, format_of
from gateway.record import messages
from gateway.record.messages import Format


def test_a_format_with_no_entry_fails_at_import(monkeypatch):
    grown = StrEnum("Format", {format.name: format.value for format in Format} | {"XML": "xml"})
    monkeypatch.setattr(messages, "Format", grown)
    with pytest.raises(LookupError, match="XML"):
        runpy.run_path(registry.__file__)


@pytest.mark.parametrize("part", ["reader", "read_file", "mentions", "text"])
def test_an_entry_cannot_be_made_with_a_part_missing(part):
    whole = FORMATS[Format.TABLE]
    methods = {name: getattr(type(whole), name) for name in Adapter.__abstractmethods__ - {part}}
    with pytest.raises(TypeError, match=part):
        type("Incomplete", (Adapter,), methods)(**vars(whole))


@pytest.mark.parametrize("format", Format)
@pytest.mark.parametrize("body", [b"", b"\xff\xfe\0", b"[" * 100_000, b'{"cells":[]}', b"MSH|\xff"], ids=len)
def test_a_damaged_message_can_be_shown_and_names_no_one(format, body):
    adapter = FORMATS[format]
    assert isinstance(adapter.text(adapter.as_sent(body), 200_000), str)
    assert "27" not in [mention.number for mention in adapter.mentions(body)]


@pytest.mark.parametrize("preamble", [b"\0", b"MSH|", b"{"])
def test_a_dicom_file_may_begin_like_another(tmp_path, preamble):
    (tmp_path / "export").write_bytes(preamble.ljust(128) + b"DICM")
    assert format_of(tmp_path / "export") is Format.DICOM


def test_a_csv_file_loads_no_other_formats_library(tmp_path):
    (tmp_path / "a.csv").write_text("patient_id,eye,date,md\n1,OD,2024-01-02,-3\n")
    code = (
        "import sys; from gateway.ingest.files import Settings, read_histories;"
        "eyes = read_histories(['a.csv'], Settings());"
        "print(len(eyes), *{'fhir.resources', 'pydicom', 'hl7apy', 'ruamel.yaml'} & sys.modules.keys())"
    )
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert shown.stdout.split() == ["1"], shown.stderr
