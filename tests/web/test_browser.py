"""The console in Chromium, as a clinician and an engineer use it."""

import csv
import re
from datetime import date

import pytest
from playwright.sync_api import expect

from gateway.formats.hl7.exam_oru import oru
from gateway.record.results import TaskState
from ml.clinical.exams import Exam, Eye
from ml.simulate.patients import Story
from tests.support.console import falling

HOSTILE = '=cmd()"><img src=x onerror=alert(1)><script>alert(1)</script>'


def test_signing_in_leads_to_the_page_that_was_asked_for(clinic, browser):
    patient, page = clinic.admit(falling()), browser()
    page.goto(patient.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known")
    page.get_by_label("Token").fill(clinic.tokens["read"])
    page.keyboard.press("Enter")
    expect(page.locator("header.patient")).to_contain_text(patient.number)

    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("/sign-in")
    page.goto(patient.url)
    expect(page.get_by_role("heading")).to_have_text("Sign in")


def test_a_clinician_works_the_list_by_keyboard_and_a_review_clears_it(clinic, browser):
    clinic.admit(falling(0), "Listed")
    patient, page = clinic.admit(falling(), "Listed"), browser("review")
    page.keyboard.press("/")
    page.keyboard.type("listed\n")
    expect(page.locator(".worklist tbody tr")).to_have_count(2)
    expect(page.locator(".worklist tbody tr").first).to_contain_text("Rapid worsening")
    page.wait_for_load_state()
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    page.wait_for_url(patient.url)

    page.get_by_label("Note on the right eye").fill("Listed for surgery")
    page.get_by_role("button", name="Agree", exact=True).click()
    expect(page.locator("#decisions")).to_contain_text("Listed for surgery")
    assert patient.result().task is TaskState.REVIEWED
    assert [task["status"] for task in clinic.gateway.search(f"Task?patient={patient.id}")] == ["completed"]
    page.goto("/?view=review&q=listed")
    expect(page.get_by_text("No eye matches")).to_be_visible()

    page.goto(patient.url)
    page.locator("#summary").get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="Disagree")).to_be_visible()
    assert patient.result().task is TaskState.OPEN


def test_an_excluded_test_leaves_the_result_until_it_is_included_again(clinic, browser):
    patient, page = clinic.admit(falling()), browser("review")
    page.goto(patient.url)
    page.locator("article.test a").first.click()
    exam = page.url
    page.get_by_label("Reason to exclude").fill("Learning effect")
    page.get_by_role("button", name="Exclude this test").click()
    expect(page.locator("article.test").first).to_contain_text("Left out: excluded by a clinician")
    expect(page.locator("#summary .conclusion")).to_contain_text("7 fields")

    page.goto(exam)
    page.get_by_role("button", name="Include it again").click()
    expect(page.locator("#summary .conclusion")).to_contain_text("8 fields")


def test_surgery_marks_the_timeline_and_proposes_a_baseline(clinic, browser):
    exams = falling()
    patient, page = clinic.admit(exams), browser("review")
    clinic.gateway.send(
        f"MSH|^~\\&|THEATRE|EYECLINIC|ISOPTER||20260101||ADT^A08|S1|P|2.5.1\rPID|1||{patient.number}^^^HOSPITAL^MR\r"
        f"PR1|1||66170^Trabeculectomy, right eye^C4||{exams[4].day:%Y%m%d}\r"
    )
    clinic.gateway.settle()
    page.goto(patient.url)
    expect(page.locator("#trend svg text.event")).to_have_text("Glaucoma surgery")
    expect(page.locator("#summary")).to_contain_text("Spans surgery")
    page.get_by_role("button", name="Start the baseline here").click()
    expect(page.locator("#summary .conclusion")).to_contain_text("3 fields")
    expect(page.locator("#summary")).not_to_contain_text("Spans surgery")


def test_a_held_message_is_replayed_once_its_mapping_is_fixed(clinic, browser):
    patient, page = clinic.admit(falling(tests=2, ended=200)), browser("admin")
    message = oru(falling(tests=1)[0], patient.who, patient.person, application="NEWCOMER")
    (ack,) = clinic.gateway.send(re.sub(rb"[0-9]+\^Right eye\^SCT", b"SIDE1", message))
    assert "MSA|AE" in ack
    page.get_by_role("link", name="Parked").click()
    page.get_by_role("link", name="NEWCOMER").click()
    expect(page.locator("mark")).to_have_text("SIDE1")
    expect(page.get_by_text("MSA|AE")).to_be_visible()

    mapping = "sender: {application: NEWCOMER}\nwords: {SIDE1: OD}\n"
    (clinic.gateway.settings["mappings_dir"] / "newcomer.yaml").write_text(mapping)
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_role("status")).to_contain_text("1 from held to read")
    assert patient.result().assessment.fields_used == 3
    page.get_by_role("link", name="Back to the message").click()
    page.get_by_role("link", name="Field by field").click()
    expect(page.locator("#explained")).to_contain_text("newcomer")


def test_a_filtered_set_is_previewed_before_it_is_replayed(clinic, browser):
    patient, page = clinic.admit(falling(tests=1, ended=900)), browser("admin")
    sent = [oru(exam, patient.who, patient.person, application="LATECOMER") for exam in falling(tests=3)]
    clinic.gateway.send(*(re.sub(rb"[0-9]+\^Right eye\^SCT", b"SIDE1", message) for message in sent))
    mapping = "sender: {application: LATECOMER}\nwords: {SIDE1: OD}\n"
    (clinic.gateway.settings["mappings_dir"] / "latecomer.yaml").write_text(mapping)
    page.get_by_role("link", name="Senders").click()
    page.get_by_role("row", name="LATECOMER").get_by_role("link", name="3 held").click()
    page.get_by_role("button", name="Replay all that match").click()
    expect(page.get_by_role("status")).to_contain_text("3 from held to read")
    assert patient.result().assessment.fields_used == 1
    page.get_by_role("button", name="Replay 3 messages").click()
    expect(page.get_by_role("heading")).to_have_text("Replayed")
    assert patient.result().assessment.fields_used == 4


def test_hostile_text_stays_text_on_every_page_and_in_the_csv(clinic, browser):
    patient, page = clinic.admit(falling(), HOSTILE), browser("admin")
    scan = Exam(Eye.OD, date.today(), values={"rnfl_mean": 80.0}, device="<img src=x>")
    clinic.gateway.send(oru(scan, patient.who, patient.person, application=HOSTILE, control_id=HOSTILE))
    review = {"eye": "OD", "version": patient.version().number, "agrees": "false", "note": HOSTILE}
    clinic.signed_in("review").act(f"{patient.url}/review", **review)
    entry = next(entry for entry in patient.chart.exams if entry.exam.device)
    exam, message = f"{patient.url}/exams/{entry.observation_id}", f"/console/messages/{entry.messages[0]}"
    lists = f"/?q={patient.number}", "/console/messages", "/console/senders"
    for url in *lists, patient.url, f"{patient.url}/report", exam, message, f"{message}?explain=true":
        page.goto(url)
        assert "<img src=x" in page.locator("body").inner_text(), url
        assert page.locator("body script, [onerror], img[src=x]").count() == 0, url

    page.goto(lists[0])
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert (row["number"], row["family"]) == (patient.number, f"'{HOSTILE}")
    assert float(row["md_rate"]) < -1


def test_the_policy_stops_a_script_that_gets_into_a_page(browser):
    page = browser("read")
    inject = "const s = document.createElement('script'); s.text = 'window.ran = 1'; document.body.append(s)"
    page.evaluate(f"() => {{ {inject} }}")
    assert page.evaluate("() => window.ran") is None
    assert browser.complaints
    browser.complaints.clear()


@pytest.mark.parametrize("story", [Story.ACCELERATING, Story.MD_ONLY, Story.SINGLE_TEST])
def test_a_patient_fits_a_tablet_and_their_report_fits_one_page(clinic, browser, story):
    patient, page = clinic.admit_story(story), browser("review")
    page.set_viewport_size({"width": 768, "height": 1024})
    for url in "/", patient.url:
        page.goto(url)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 768
    right, left = (page.locator(f"#summary [data-eye={eye}]").bounding_box() for eye in ("OD", "OS"))
    assert right["y"] == left["y"] and right["x"] < left["x"]

    page.goto(f"{patient.url}/report")
    for paper in "A4", "Letter":
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1
