"""Who may decide what, and what becomes of a decision."""

from datetime import date, timedelta

import httpx
import pytest
from msgspec.structs import replace

from gateway.record.results import TaskState
from gateway.store import audit
from tests.support.console import falling


def review(client, patient, version=None):
    return client.act(
        f"{patient.url}/review", eye="OD", version=version or patient.version().number, agrees="true"
    )


def merge(clinic, retired, into):
    clinic.gateway.send(
        f"MSH|^~\\&|ADT|HOSPITAL|ISOPTER||20260101||ADT^A40|M{retired.number}|P|2.5.1\rEVN|A40\r"
        f"PID|1||{into.number}^^^HOSPITAL^MR\rMRG|{retired.number}^^^HOSPITAL^MR\r"
    )
    clinic.gateway.settle()


@pytest.mark.parametrize("change", ["field", "baseline", "exclusion"])
def test_the_report_says_when_its_review_was_of_an_earlier_result(clinic, change):
    exams, reviewer = falling(), clinic.signed_in("review")
    patient = clinic.admit(exams[:-1])

    def printed():
        clinic.gateway.settle()
        return reviewer.get(f"{patient.url}/report").text

    review(reviewer, patient)
    assert "agreed with this result" in printed()
    if change == "field":
        patient.send(exams[-1:])
    elif change == "baseline":
        reviewer.act(f"{patient.url}/baseline", eye="OD", day=str(exams[2].day))
    else:
        reviewer.act(f"{patient.url}/exclude", exam=patient.chart.exams[1].observation_id, note="Asleep")
    assert "agreed with <b>an earlier result</b>" in printed()
    assert ("A clinician excluded 1 test" in printed()) == (change == "exclusion")


def test_each_role_reaches_only_its_own_pages(clinic):
    patient = clinic.admit(falling())
    entry = patient.chart.exams[0]
    clinical = ["/", "/console/worklist.csv", "/console/model", patient.url, f"{patient.url}/report"]
    clinical += [f"{patient.url}/exams/{entry.observation_id}", f"/console/messages/{entry.messages[0]}"]
    clinical += [f"/console/messages/{entry.messages[0]}/body"]
    engineering = [f"/console/{name}" for name in ("senders", "messages", "parked", "audit", "audit.csv")]
    for role, allowed in (
        ("send", []),
        ("read", clinical),
        ("review", clinical),
        ("admin", clinical + engineering),
    ):
        with httpx.Client(
            base_url=clinic.gateway.url, headers={"Authorization": f"Bearer {clinic.tokens[role]}"}
        ) as client:
            for url in clinical + engineering:
                assert client.get(url).status_code == (200 if url in allowed else 403), (role, url)
    for url in clinical + engineering:
        assert httpx.get(clinic.gateway.url + url).headers["location"].startswith("/sign-in")


def test_a_change_needs_its_role_and_the_pages_own_csrf_value(clinic):
    patient = clinic.admit(falling())
    reader, reviewer, admin = map(clinic.signed_in, ("read", "review", "admin"))
    deciding = [f"{patient.url}/{action}" for action in ("exclude", "baseline", "review", "undo")]
    repairing = [
        f"{patient.url}/unmerge",
        "/console/messages/replay",
        "/console/parked/retry",
        "/console/parked/dismiss",
    ]
    form = {"eye": "OD", "version": 1, "agrees": "true", "work": "eye"}
    for url in deciding + repairing:
        assert (reader if url in deciding else reviewer).act(url, **form).status_code == 403
        assert admin.post(url, data=form).status_code == 403
        assert admin.post(url, data=form | {"csrf": "another"}).status_code == 403
    assert not patient.chart.decisions
    assert "Agree" not in reader.get(patient.url).text


def test_a_clinician_cannot_open_a_message_without_an_eye_exam(clinic):
    clinic.gateway.send(
        "MSH|^~\\&|LAB|HOSPITAL|ISOPTER||20260101||ORM^O01|LAB1|P|2.5.1\rPID|1||77^^^HOSPITAL^MR\r"
    )
    listing = clinic.gateway.http.get("/console/messages?control_id=LAB1").text
    url = "/console/messages/" + listing.split('href="/console/messages/')[1].partition('"')[0]
    assert clinic.gateway.http.get(url).status_code == 200
    for address in url, f"{url}/body":
        assert clinic.signed_in("review").get(address).status_code == 403


@pytest.mark.parametrize(
    "target", ["https://elsewhere.example/", "//elsewhere.example", "/\\elsewhere.example"]
)
def test_signing_in_never_leads_to_another_site(clinic, target):
    answer = httpx.post(
        f"{clinic.gateway.url}/sign-in", data={"token": clinic.tokens["read"], "next": target}
    )
    assert answer.headers["location"] == "/"


def test_decisions_are_audited_without_their_notes_and_survive_a_replay(clinic):
    exams = falling()
    patient, client = clinic.admit(exams), clinic.signed_in("review")
    client.act(f"{patient.url}/exclude", exam=patient.chart.exams[-1].observation_id, note="Lid artefact")
    client.act(f"{patient.url}/baseline", eye="OD", day=exams[2].day)
    clinic.gateway.settle()
    review(client, patient)
    before = patient.result()
    assert (before.assessment.fields_used, before.task) == (5, TaskState.REVIEWED)

    assert (
        clinic.signed_in("admin").act("/console/messages/replay", patient=patient.number).status_code == 200
    )
    assert patient.result() == before
    entries = audit.search(clinic.db, audit.Filter(actor="sample-review", patients=(patient.id,)))
    assert [(entry.action, entry.detail) for entry in entries] == [
        ("review", ""),
        ("baseline", ""),
        ("exclusion", ""),
    ]


def test_a_review_covers_only_the_result_that_was_on_the_screen(clinic):
    *early, last = falling(tests=9)
    patient, client = clinic.admit(early), clinic.signed_in("review")
    seen = patient.version().number
    patient.send([replace(last, values={"md": -22.0})])
    review(client, patient, seen)
    assert patient.result().task is TaskState.OPEN
    assert "The picture has changed" in client.get(patient.url).text


def test_a_later_result_is_not_said_to_have_been_reviewed(clinic):
    *early, last = falling(-1.5, tests=10)
    patient, client = clinic.admit(early), clinic.signed_in("review")

    def verifiers():
        agents = clinic.gateway.http.get(f"/fhir/Provenance/{patient.id}-od-provenance").json()["agent"]
        return [agent["who"]["display"] for agent in agents[1:]]

    review(client, patient)
    assert (patient.result().task, verifiers()) == (TaskState.REVIEWED, ["sample-review"])
    patient.send([last])
    assert (patient.result().task, verifiers()) == (TaskState.REVIEWED, [])


def test_a_form_that_makes_no_sense_is_refused_and_decides_nothing(clinic):
    patient, client = clinic.admit(falling()), clinic.signed_in("admin")
    exam = patient.chart.exams[0].observation_id
    for action, form, status in [
        ("exclude", {"exam": exam, "note": "  "}, 400),
        ("exclude", {"exam": exam, "note": "x" * 2001}, 400),
        ("exclude", {"exam": "another", "note": "Tired"}, 409),
        ("baseline", {"eye": "OD", "day": date.today() + timedelta(2)}, 400),
        ("baseline", {"eye": "OS", "day": date.today()}, 400),
        ("review", {"eye": "OD", "version": 999, "agrees": "true"}, 409),
        ("undo", {"at": "2020-01-01T00:00:00Z"}, 409),
        ("unmerge", {"alias": patient.id}, 409),
    ]:
        answer = client.act(f"{patient.url}/{action}", **form)
        assert (answer.status_code, answer.headers["content-type"][:9]) == (status, "text/html"), action
    assert not patient.chart.decisions


def test_an_admin_undoes_a_merge_and_an_exclusion_goes_with_its_exam(clinic):
    kept, retired = clinic.admit(falling(0, 3)), clinic.admit(falling(0, 4, ended=700))
    exam = retired.chart.exams[0].observation_id
    merge(clinic, retired, kept)
    admin = clinic.signed_in("admin")
    assert admin.get(retired.url).headers["location"] == kept.url
    assert kept.url in admin.get(f"/?q={retired.number}").text
    admin.act(f"{kept.url}/exclude", exam=exam, note="Wrong correction")
    assert kept.result().assessment.fields_used == 6

    admin.act(f"{kept.url}/unmerge", alias=retired.id, note="Two people")
    assert (kept.result().assessment.fields_used, retired.result().assessment.fields_used) == (3, 3)

    undo = {"at": retired.chart.decisions[-1].at.isoformat()}
    assert clinic.signed_in("review").act(f"{retired.url}/undo", **undo).status_code == 403
    admin.act(f"{retired.url}/undo", **undo)
    assert kept.result().assessment.fields_used == 6
