import json
import os
from pathlib import Path

import pytest

from gateway.formats.fhir import files
from gateway.record.chart import fold
from gateway.settings import Settings
from tests.support.fhir_input import (
    SCT,
    behind,
    bundle,
    coded,
    field,
    patient,
    piece,
    read,
    ref,
    report,
    shown,
    structure,
    urn,
    who,
)

GUIDE = Path(__file__).parents[4] / "shared/samples/eyecare-ig"


def readings(*paths):
    found = [message for path in paths for message in files.read(path, Settings())]
    assert [read(body) for _, body, _ in found] == [reading for *_, reading in found], "a replay would differ"
    return [(where, reading) for where, _, reading in found]


def charts(*paths):
    found = readings(*paths)
    assert [reading.problems for _, reading in found] == [[]] * len(found)
    return fold(fact for _, reading in found for fact in reading.facts)


def save(path, *resources):
    path.write_text("".join(json.dumps(one) + "\n" for one in resources))
    return path


@pytest.mark.skipif(not GUIDE.exists(), reason="the Eye Care guide's examples are not at hand")
def test_the_eye_care_guides_examples_are_one_field_for_each_eye():
    (chart,) = charts(*GUIDE.glob("*.json")).values()
    names = "md", "psd", "duration_s", "false_positive_pct", "fixation_loss_pct"
    fields = [(eye, [values[name] for name in names]) for eye, values in shown(chart) if "md" in values]
    assert fields == [("OD", [4.56, 4.5, 310, 2, 6.67]), ("OS", [5.78, 4.8, 300, 1, 13.33])]
    assert (chart.patient.number, chart.incomplete) == ("02134005", False)


def test_a_bulk_exports_messages_hold_what_its_other_files_say(tmp_path):
    about = {"subject": ref("Patient/1"), "meta": {"lastUpdated": "2022-01-01T00:00:00Z"}}
    members = (
        piece("md", -4, None, id="a", **about),
        piece("psd", 3, id="b", bodySite=behind("BodyStructure/l"), **about),
    )
    save(tmp_path / "Patient.ndjson", patient("2", id="2"), patient(id="1"))
    save(tmp_path / "BodyStructure.ndjson", structure("7771000", id="l"))
    save(
        tmp_path / "DiagnosticReport.ndjson",
        report(*members, id="r", code=coded(SCT, "103752008", text="OS 10-2"), **about),
    )
    observations = save(tmp_path / "Observation.ndjson", *members)
    for paths in [observations], list(tmp_path.iterdir()):
        chart = charts(*paths)[who()]
        assert (shown(chart), chart.exams[0].exam.pattern) == ([("OS", {"md": -4, "psd": 3})], "10-2")


def test_files_that_disagree_about_a_patient_are_not_chosen_between(tmp_path):
    save(tmp_path / "a.json", patient("1", id="1"))
    save(tmp_path / "b.json", patient("2", id="1"))
    ((_, reading),) = readings(save(tmp_path / "c.json", field(subject=ref("Patient/1"))))
    assert "Patient/1" in reading.problems[0].cause and not reading.facts


def test_a_file_that_is_edited_is_searched_anew(tmp_path):
    exam = save(tmp_path / "exam.json", field(subject=ref("Patient/1")))
    for patients in (
        [patient("1", id="1"), patient("2", id="2")],
        [patient("2", id="2"), patient("3", id="1")],
    ):
        os.utime(save(tmp_path / "Patient.ndjson", *patients), (0, int(patients[0]["id"])))
        assert [found.number for found in charts(exam)] == ["1" if patients[0]["id"] == "1" else "3"]


def test_a_templates_id_does_not_make_one_exam_replace_another(tmp_path):
    paths = [
        save(tmp_path / f"{y}.json", field(id="example", effectiveDateTime=f"{y}-01-01"))
        for y in (2019, 2020)
    ]
    assert len(charts(*paths)[who()].exams) == 2


EYES = [field(-1), field(-2, "OS")]
SAVED = {
    "a.json": json.dumps(bundle(*EYES), indent=2),
    "marked.json": "\ufeff" + json.dumps(bundle(*EYES)),
    "list.json": json.dumps(EYES, indent=2),
    "lines.json": "\n".join(map(json.dumps, EYES)),
    "gaps.NDJSON": "\ufeff\r\n" + "\r\n\r\n".join(map(json.dumps, EYES)) + "\r\n" + " " * 100,
    "bundles.jsonl": "\n".join(json.dumps(bundle(one)) for one in EYES),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_alike_however_it_is_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert shown(charts(tmp_path / name)[who()]) == [("OD", {"md": -1}), ("OS", {"md": -2})]


def test_a_bad_line_is_named_and_the_rest_load(tmp_path):
    (tmp_path / "a.ndjson").write_text(f"{{broken\n\n{json.dumps(field())}")
    found = readings(tmp_path / "a.ndjson")
    assert [(where, reading.state) for where, reading in found] == [("line 1", "held"), ("line 3", "read")]


def test_a_large_bundle_goes_in_entry_by_entry(tmp_path):
    name = urn()
    exams = [
        field(subject=ref(name), effectiveDateTime=f"{y}-01-01", note=[{"text": "x" * 2**20}])
        for y in (2018, 2019, 2020)
    ]
    path = save(
        tmp_path / "a.json", bundle(*exams, {"fullUrl": name, "resource": patient()}, type="searchset")
    )
    assert [where for where, _ in readings(path)] == [f"entry {n}" for n in (1, 2, 3, 4)]
    assert len(charts(path)[who()].exams) == 3
