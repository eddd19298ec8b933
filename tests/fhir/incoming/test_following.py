"""Against a real HAPI server, which other tests share: each has a patient of its own."""

import time
import uuid

import httpx
import pytest

from gateway.fhir_client.hospital import Hospital
from gateway.formats.fhir.terms import OWN_TAG
from gateway.listeners import fhir_polling
from gateway.settings import Settings
from gateway.store import charts
from ml.errors import IsopterError
from tests.support.fhir_input import (
    SCT,
    behind,
    blood_pressure,
    coded,
    field,
    mrn,
    operation,
    patient,
    piece,
    ref,
    report,
    shown,
    structure,
    who,
)
from tests.support.gateway import TOKEN, Gateway
from tests.support.programs import eventually, free_port
from workers.follow import Follower


class Server:
    def __init__(self, url):
        self.url, self.http, self.number = url, httpx.Client(base_url=url, timeout=60), uuid.uuid4().hex
        self.patient = self.create(patient(self.number))
        self.about = {"subject": ref(self.patient)}

    def create(self, one):
        return self.http.post(one["resourceType"], json=one).raise_for_status().json()

    def update(self, one):
        return self.http.put(ref(one)["reference"], json=one).raise_for_status().json()

    def delete(self, one):
        self.http.delete(ref(one)["reference"]).raise_for_status()


@pytest.fixture
def following(hapi_url):
    return {"fhir_url": hapi_url, "fhir_follow": True, "fhir_poll_seconds": 0.3, "fhir_backfill": False}


@pytest.fixture
def server(hapi_url, following, request):
    """The hospital's server, which the test's site follows."""
    for site in {"site", "either_site"}.intersection(request.fixturenames):
        request.getfixturevalue(site).configure(**following)
    return Server(hapi_url)


def until(follower, condition):
    eventually(lambda: follower.run() >= 0 and condition(), 90)


def test_a_poll_sees_creates_updates_and_deletes_at_once(either_site, server, monkeypatch):
    site, follower = either_site, either_site.follower()
    follower.run()
    exam = server.create(field(-1, **server.about))
    until(follower, lambda: site.exams(server.number) == [("OD", {"md": -1})])
    assert site.chart(server.number).exams[0].source == ref(exam)["reference"]
    server.update(field(-2, "OS", id=exam["id"], **server.about))
    until(follower, lambda: site.exams(server.number) == [("OS", {"md": -2})])
    monkeypatch.setattr(fhir_polling, "HISTORY_PAGE", "5")
    server.delete(exam)
    for _ in range(6):
        server.create(blood_pressure(**server.about))
    until(follower, lambda: site.exams(server.number) == [])


def test_a_poll_adds_up_the_eye_care_form_and_leaves_the_rest_alone(site, server):
    follower, stranger = site.follower(), Server(server.url)
    eye = server.create(structure("7771000", server.patient))
    members = [
        server.create(piece(*one, bodySite=behind(eye), **server.about)) for one in (("md", -4), ("psd", 3))
    ]
    server.create(report(*members, code=coded(SCT, "103752008", text="10-2"), **server.about))
    server.create(blood_pressure(**server.about))
    server.create(field(-9, meta={"tag": [OWN_TAG]}, **server.about))
    server.create(operation(**server.about))
    until(follower, lambda: (chart := site.chart(server.number)) and chart.surgeries)
    server.update(piece("md", -5, id=members[0]["id"], bodySite=behind(eye), **server.about))
    server.update(server.patient | {"deceasedBoolean": True})
    until(follower, lambda: site.exams(server.number) == [("OS", {"md": -5, "psd": 3})])
    until(follower, lambda: site.chart(server.number).person.deceased)
    assert site.chart(server.number).exams[0].exam.pattern == "10-2"
    assert site.chart(stranger.number) is None and "skipped" not in site.states()


def test_a_new_patients_earlier_exams_are_fetched(either_site, server):
    either_site.configure(fhir_backfill=True, fhir_follow_since="2999-01-01")
    site, twin = either_site, Server(server.url)
    twin.create(patient(twin.number))
    for one in server, twin:
        one.create(field(-1, effectiveDateTime="2015-01-01", **one.about))
    for one in twin, server:
        site.post(field(-2, subject=mrn(one.number)))
    follower = site.follower()
    until(follower, lambda: len(site.exams(server.number)) == 2)
    follower.run()
    assert site.chart(server.number).person.family == "Sample"
    assert len(site.exams(twin.number)) == 1, "two Patients share this number, so neither is believed"


def test_a_reference_is_resolved_on_the_configured_server_and_no_other(site, server):
    assert site.post(field(**server.about)).status_code == 201
    assert site.exams(server.number) == [("OD", {"md": -4.1})]
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    assert site.post(field(subject=ref(f"{elsewhere}/Patient/{server.patient['id']}"))).status_code == 422


def test_an_exam_waits_out_an_outage(site, server):
    site.configure(fhir_follow=False)
    follower = site.follower()
    site.configure(fhir_url=f"http://127.0.0.1:{free_port()}/fhir")
    assert site.post(field(**server.about)).status_code == 503
    until(follower, lambda: site.states() == ["read"])
    assert site.exams(server.number) == [("OD", {"md": -4.1})]


def test_one_worker_follows_at_a_time(either_site, server, monkeypatch):
    first, second = either_site.follower(), either_site.follower()
    first.run()
    server.create(field(**server.about))
    assert (second.run(), either_site.exams(server.number)) == (0, [])
    later = time.time() + 21
    monkeypatch.setattr(time, "time", lambda: later)
    until(second, lambda: either_site.exams(server.number))


def test_following_without_a_server_is_refused_at_start(site):
    site.configure(fhir_follow=True)
    with pytest.raises(IsopterError, match="ISOPTER_FHIR_URL"):
        site.follower()


def test_the_hook_delivers_and_the_poll_finds_what_it_missed(tmp_path, server, following):
    port = free_port()
    hook = f"http://127.0.0.1:{port}/fhir/hook"
    gateway = Gateway(tmp_path, "--no-worker", http_port=port, fhir_url=server.url)

    def subscriptions():
        found = server.http.get("Subscription", params={"url": hook}, headers={"Cache-Control": "no-cache"})
        return [entry["resource"] for entry in found.json().get("entry", [])]

    def exams():
        return shown(charts.load(db, [who(server.number).id]).get(who(server.number).id))

    try:
        with gateway:
            db = gateway.database()
            settings = Settings(**following, fhir_hook_url=hook, fhir_hook_token=TOKEN)
            follower = Follower(db, settings)
            until(follower, lambda: [one["status"] for one in subscriptions()] == ["active"] * 4)
            Hospital.configured(settings).subscribe(hook, TOKEN)
            assert len(subscriptions()) == 4

            # From here on nothing polls. HAPI takes a moment to load a new Subscription.
            exam = server.create(field(-1, **server.about))
            eventually(lambda: server.update(exam | {"note": [{"text": uuid.uuid4().hex}]}) and exams(), 90)
            server.update(field(-2, id=exam["id"], **server.about))
            eventually(lambda: exams() == [("OD", {"md": -2})], 60)
            server.delete(exam)
            eventually(lambda: exams() == [], 60)
            assert server.number not in gateway.log
    finally:
        for one in subscriptions():
            server.delete(one)

    server.create(field(-3, **server.about))
    until(follower, lambda: exams() == [("OD", {"md": -3})])
    db.close()
