"""What the pages say when things are empty, odd, late or wrong."""

import html
import json
import re
from datetime import date, timedelta

import pytest
from msgspec.structs import replace

from gateway.formats.hl7.exam_oru import oru
from gateway.ingest.files import Files
from gateway.record.facts import ExamReport
from gateway.record.identity import PatientId
from gateway.settings import Settings
from gateway.store import parked, record, worklist
from gateway.store.queue import PATIENTS
from gateway.web.console import wording
from gateway.web.console.patient_report import report
from ml.clinical.exams import Exam, Eye, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.results import Flag, FlagCode, TenTwoTrend, Thinning
from ml.simulate import cases
from ml.simulate.patients import Story
from tests.support import fhir_input
from tests.support.console import Clinic, falling, stories
from tests.support.facts import arrival
from tests.support.gateway import Gateway
from tests.support.opv import encoded, opv
from tests.support.orus import fields, new_patient


def series(pattern, layer="sensitivity", level=25.0, **others):
    return [
        Exam(Eye.OS, date.today() - timedelta(300 * n), pattern=pattern, **{layer: points}, **others)
        for n in range(4)
        for points in [tuple(level - (place + n) % 3 for place in range(len(GRIDS[pattern])))]
    ]


ODD = {pattern.value: series(pattern) for pattern in Pattern} | {
    "deviations alone": series(Pattern.P24_2, "total_deviation", -3.0),
    "blind": series(Pattern.P24_2, level=2.0),
    "SWAP alone": series(Pattern.P24_2, strategy=Strategy.SWAP),
    "OCT alone": [Exam(Eye.OD, date.today(), values={f"rnfl_clock{hour}": 80.0 for hour in range(1, 13)})],
    "pressure alone": [Exam(Eye.OD, date.today(), values={"iop": 31.0})],
}


@pytest.mark.parametrize("kind", ODD)
def test_every_kind_of_eye_has_all_its_pages(clinic, kind):
    patient = clinic.admit(ODD[kind])
    entry = patient.chart.exams[-1]
    exam, message = f"{patient.url}/exams/{entry.observation_id}", f"/console/messages/{entry.messages[0]}"
    for url in patient.url, f"{patient.url}/report", f"/?q={patient.number}", exam, message:
        text = clinic.gateway.http.get(url).raise_for_status().text
        assert "could not be analysed" not in text and "Not drawn" not in text
        assert patient.number in text and not re.search(
            r"\b(nan|None)\b(?! received)", re.sub('href=".*?"', "", text)
        )


def test_an_exam_that_crashes_the_analysis_leaves_the_other_eye_and_can_be_excluded(clinic):
    patient = clinic.admit([*falling(eye=Eye.OS), *fields(3)])
    get = lambda url: clinic.gateway.http.get(url).raise_for_status().text  # noqa: E731
    # No reader would let three points through as a 24-2.
    poison = Exam(Eye.OD, date.today() - timedelta(9), pattern=Pattern.P24_2, sensitivity=(1.0, 2.0, 3.0))
    poison = replace(poison, values={"md": -9})
    record.commit(clinic.db, [arrival(ExamReport(patient=patient.who, key="poison", exam=poison))])
    (name,) = (e.observation_id for e in patient.chart.exams if e.exam.day == poison.day)
    exam, listed = f"{patient.url}/exams/{name}", f"/?q={patient.number}"
    for url in patient.url, f"{patient.url}/report":
        assert re.search(r"could not be analysed.</b> \w+Error", get(url)) and "Likely worsening" in get(url)
    assert exam in get(patient.url) and "Exclude this test" in get(exam) and patient.url in get(listed)

    clinic.signed_in("review").act(f"{patient.url}/exclude", exam=name, note="Garbled")
    assert [test.day for test in patient.result().assessment.left_out] == [poison.day]
    assert "could not be" not in get(patient.url) and "Not drawn" not in get(listed)
    assert "Include it again" in get(exam)


def test_a_long_series_shows_its_baselines_and_newest_fields_and_the_rest_on_request(clinic):
    patient = clinic.admit(falling(-0.5, 40))
    exams = [entry.observation_id for entry in patient.chart.exams]
    short, earlier = (clinic.gateway.http.get(patient.url + query).text for query in ("", "?back=1"))
    assert [exam for exam in exams if exam in short] == exams[:2] + exams[-28:]
    assert [exam for exam in exams if exam in earlier] == exams[:-28]


def test_a_report_with_every_flag_still_fits_one_page(clinic, browser):
    patient, page = clinic.admit_story(Story.RAPID), browser()
    flags = [Flag(code, "As long as the longest of the flags. " * 7, code.spec.priority) for code in FlagCode]
    reviewer = clinic.signed_in("review")
    reviewer.act(f"{patient.url}/review", eye="OD", version=patient.version().number, agrees="true")
    reviewer.act(f"{patient.url}/exclude", exam=patient.chart.exams[0].observation_id, note="Asleep")
    found = []
    for eye in Eye:
        one = patient.result(eye).assessment
        wordy = {"summary": "The longest of the headlines, or nearly so: " + "its figures, and why. " * 16}
        central = TenTwoTrend(5, one.measured, one.md_rate, one.progression)
        found.append(replace(one, flags=flags, ten_two=central, **wordy))
    page.set_content(report(patient.chart, found, behind=True))
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="Letter"))) == 1
    page.emulate_media(media="print")
    flags, trends, footer = (
        page.locator(part).last.bounding_box() for part in (".flags", ".trends", "footer")
    )
    assert flags["y"] + flags["height"] <= footer["y"] and trends["height"] > 100


def page_of(clinic, patient, section):
    return re.search(f'id="{section}".*?</section>', clinic.gateway.http.get(patient.url).text, re.S)[0]


def test_a_10_2_with_md_alone_is_shown(clinic):
    central = Exam(Eye.OD, date.today(), values={"md": -7.5}, pattern=Pattern.P10_2)
    patient = clinic.admit([*falling(0), central])
    assert "MD \N{MINUS SIGN}7.5 dB, with no point values" in page_of(clinic, patient, "central")
    assert "\N{MINUS SIGN}7.5 dB" in clinic.gateway.http.get(f"{patient.url}/report").text


def test_results_at_points_are_dated_when_newer_fields_have_md_alone(clinic):
    wide = next(h for h in stories()[Story.RAPID] if h.eye is Eye.OD).exams
    old = [replace(e, day=e.day - timedelta(1500), time=None) for e in wide if e.pattern is Pattern.P24_2]
    patient = clinic.admit([*old, *falling(-1, tests=2)])
    for section in "change", "forecast", "central":
        assert f"From point values up to {wording.day(old[-1].day)}" in page_of(clinic, patient, section)


def test_an_unreliable_newest_field_does_not_flatter_the_stage(clinic):
    severe = [replace(exam, values={"md": -15.0}) for exam in falling(0, ended=100)]
    happy = replace(severe[-1], day=date.today(), values={"md": 4.0, "false_positive_pct": 33.0})
    patient = clinic.admit([*severe, happy])
    assert "severe by MD" in page_of(clinic, patient, "summary")
    clinic.signed_in("review").act(f"{patient.url}/baseline", eye="OD", day=str(date.today()))
    assert patient.result().assessment.measured.md == -15
    assert "severe by MD" in page_of(clinic, patient, "summary")


def test_structure_is_shown_against_its_norms_and_beside_the_field(clinic):
    history = cases.lay("RNFL quadrant thins", cases.stable_eyes(1, 0)[0], 1)
    patient = clinic.admit(history.exams)
    regions = patient.result(history.eye).assessment.structure
    thinning = next(region for region in regions if region.verdict is Thinning.CONFIRMED)
    shown = html.unescape(page_of(clinic, patient, "structure"))
    assert f"{thinning.normal.low:.0f} to {thinning.normal.high:.0f}" in shown
    assert thinning.normal.source in shown and thinning.field in shown


def test_every_answer_carries_the_security_headers_and_no_error_quotes_the_request(clinic):
    for url, status in (
        ("/", 200),
        ("/console/patients/Secret", 404),
        ("/?page=Secret", 400),
        ("/fhir/metadata", 200),
    ):
        answer = clinic.gateway.http.get(url)
        assert answer.status_code == status and "Secret" not in answer.text
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert (answer.headers["x-content-type-options"], answer.headers["cache-control"]) == (
            "nosniff",
            "no-store",
        )


def test_a_result_behind_its_exams_says_so_wherever_it_is_shown(tmp_path):
    from workers.assess import Assessor

    with Gateway(tmp_path, "--no-worker") as gateway:
        clinic, get = Clinic(gateway), lambda url: gateway.http.get(url).raise_for_status().text
        assert "No results yet" in get("/") and "Nothing to score yet" in get("/console/model")
        assert "No worker is running" in get("/console/senders")

        who, (*early, last) = PatientId("HOSPITAL", "1"), falling()
        url = f"/console/patients/{who.id}"
        gateway.send(*(oru(exam, who) for exam in early))
        assert "no result yet" in get("/?q=1") and "Not assessed yet" in get(url)
        Assessor(clinic.db).run()
        shown = "/", url, f"{url}/report", "/console/messages/1"
        assert not any("out of date" in get(page).lower() for page in shown)
        gateway.send(oru(last, who))
        assert all("out of date" in get(page).lower() for page in shown)

        lease = PATIENTS.claim(clinic.db, 1)
        with clinic.db.write() as connection:
            PATIENTS.fail(connection, lease, {who.id: "OD: a fault"}, park=True)
        assert "could not be assessed" in get(url) and "OD: a fault" in get("/console/parked")
        clinic.signed_in("admin").act("/console/parked/retry", work="eye", id=who.id)
        assert worklist.lag(clinic.db, [who.id]) is worklist.Lag.WAITING

        # A dismissal withdraws the result.
        lease = PATIENTS.claim(clinic.db, 1)
        with clinic.db.write() as connection:
            PATIENTS.fail(connection, lease, {who.id: "OD: a fault"}, park=True)
        assert all("Likely worsening" in get(page) for page in shown[1:]) and url in get("/")
        parked.dismiss(clinic.db, parked.Work.EYE)
        assert not any("Likely worsening" in get(page) for page in shown[2:]) and url not in get("/")


@pytest.mark.parametrize("held", [False, True])
def test_a_message_in_any_format_is_shown_beside_what_was_read(clinic, tmp_path, held):
    number, (exam,) = new_patient().number, fields(1, Eye.OS)
    side = "B" if held else "L"
    dicom = opv(exam, number, PatientName="<b>Sample", MeasurementLaterality=side)
    (tmp_path / "field.dcm").write_bytes(encoded(dicom))
    (tmp_path / "table.csv").write_text(
        f"patient_id,eye,date,age,md,device\n{number},{side},2024-03-12,70,-4.5,<b>\n"
    )
    resource = fhir_input.field(
        "<b>" if held else -4.5, "OS", subject=fhir_input.mrn(number), note=[{"text": "<b>Sample"}]
    )
    (tmp_path / "field.json").write_text(json.dumps(resource))
    files = Files(Settings(), fail=lambda cause: None)
    found = list(files.find([tmp_path]))
    assert len(found) == 3
    for file in found:
        (arrival,) = files.arrivals(*file)
        (receipt,) = record.commit(clinic.db, [arrival])
        clinic.gateway.settle()
        url = f"/console/messages/{receipt.message_id}"
        page = clinic.gateway.http.get(url).raise_for_status().text
        sent, read = page.split("As it arrived")[1].split("What was read")
        assert number in sent and "&lt;b&gt;" in sent and "<b>" not in sent, file
        assert ("notice cause bad" in page, "Its results" in read, 'class="eye os"' in read) == (
            held,
            not held,
            not held,
        )
        assert number.encode() in clinic.gateway.http.get(f"{url}/body").content


def test_dismissing_takes_only_the_message_that_was_named(clinic):
    clinic.gateway.send("MSH|^~\\&|NOISE one", "MSH|^~\\&|NOISE two")
    before = [item.id for item in parked.listing(clinic.db, parked.Work.MESSAGE)]
    admin = clinic.signed_in("admin")
    assert "NOISE two" in admin.get(f"/console/messages/{before[-1]}").text
    admin.act("/console/parked/dismiss", work="message")
    admin.act("/console/parked/dismiss", work="message", id=before[-1])
    assert [item.id for item in parked.listing(clinic.db, parked.Work.MESSAGE)] == before[:-1]


def test_a_replay_under_a_broken_mapping_names_the_file(clinic):
    (broken := clinic.gateway.settings["mappings_dir"] / "broken.yaml").write_text("codes: [")
    try:
        answer = clinic.signed_in("admin").act("/console/messages/replay", state="held")
    finally:
        broken.unlink()
    assert answer.status_code == 409 and "broken.yaml" in answer.text
