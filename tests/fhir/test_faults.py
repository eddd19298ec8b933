"""Write-back to a server that is down, slow, contended or fussy."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import httpx
import pytest
import structlog

from gateway.delivery.fhir_writeback import WriteBack, WriteBackSettings
from gateway.delivery.sender import Due
from gateway.record.results import Destination
from gateway.store import notes, outbox
from gateway.store.outbox import Delivered
from gateway.store.queue import MAX_ATTEMPTS
from ml.results import Model
from tests.fhir.clinic import someone
from tests.fhir.relay import HANG_UP, refusal
from tests.support.facts import report
from workers.deliver import LONGEST_PAUSE

sqlite_alone = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def visit(who, year):
    return report(f"K{year}", patient=who, day=date(year, 1, 1))


def admit(hospital, count):
    patients = [hospital.register() for _ in range(count)]
    hospital.tell(*(visit(who, 2020) for who in patients))
    return patients


OUTAGES = {
    "down": lambda call: HANG_UP,
    "behind a proxy": lambda call: httpx.Response(502, text="<h1>Bad Gateway</h1>"),
    "token expired": lambda call: refusal(401),
    "forbidden": lambda call: refusal(403),
    "wrong address": lambda call: refusal(404),
    "sign-in page": lambda call: httpx.Response(200, text="<form>"),
    "failing": lambda call: refusal(500),
    "disk full": lambda call: refusal(500) if call.has_results else None,
    "nonsense": lambda call: httpx.Response(
        200, json={"resourceType": "Bundle", "type": "searchset", "entry": 1}
    ),
    "half an answer": lambda call: httpx.Response(200, json={"resourceType": "Bundle"}),
}


@sqlite_alone
@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_parks_nothing_however_long_it_lasts(hospital, outage):
    admit(hospital, 1)
    hospital.deliver()
    patients = admit(hospital, 2)
    hospital.relay.rule = OUTAGES[outage]
    with structlog.testing.capture_logs() as logs:
        hospital.deliver(rounds=MAX_ATTEMPTS + 2)
    assert len(hospital.waiting) == 2 and not hospital.parked
    assert (notes.get(hospital.db, "outage:fhir") or {"until": 0})["until"] <= time.time() + LONGEST_PAUSE
    assert logs and not any(who.number in str(logs) or who.id in str(logs) for who in patients)
    hospital.relay.rule = lambda call: None
    hospital.deliver(rounds=2)
    assert all(map(hospital.risk, patients)) and not notes.get(hospital.db, "outage:fhir")


def test_a_hung_server_that_outlasts_leases_parks_nothing(hospital):
    admit(hospital, 1)
    queue = outbox.queue_for(Destination.FHIR)

    def hang(call):
        hospital.skip_pauses()
        queue.claim(hospital.db, 10)  # another worker, once this one's lease has run out
        return HANG_UP

    hospital.relay.rule = hang
    hospital.deliver(rounds=MAX_ATTEMPTS + 2)
    assert hospital.waiting and not hospital.parked


@sqlite_alone
def test_every_worker_honours_retry_after(hospital):
    (who,) = admit(hospital, 1)
    hospital.relay.rule = lambda call: refusal(429, Retry_After="120")
    hospital.deliver()
    assert notes.get(hospital.db, "outage:fhir")["until"] == pytest.approx(time.time() + 120, abs=20)
    hospital.relay.calls.clear()
    admit(hospital, 1)
    hospital.start()
    hospital.deliver()
    assert not hospital.relay.calls and not hospital.risk(who)


@pytest.mark.parametrize("status", [422, 500])
def test_one_bad_entry_holds_up_no_other_and_is_parked_with_its_cause(hospital, status):
    patients = admit(hospital, 4)
    bad = patients.pop(1)
    hospital.relay.rule = lambda call: refusal(status, "not this one") if bad.id in str(call.writes) else None
    hospital.deliver()
    assert all(map(hospital.risk, patients)) and not hospital.parked
    for year in range(2021, 2021 + MAX_ATTEMPTS + 1):
        hospital.tell(visit(patients[0], year))
        hospital.skip_pauses()
        hospital.deliver()
    assert list(hospital.parked) == [bad.id] and str(status) in hospital.parked[bad.id]


@sqlite_alone
@pytest.mark.parametrize("status", [409, 412])
def test_a_version_conflict_is_met_by_reading_again(hospital, status):
    (who,) = admit(hospital, 1)
    hospital.deliver()
    edited = hospital.risk(who) | {"mitigation": "edited on the server"}
    hospital.server.put(f"RiskAssessment/{edited['id']}", json=edited).raise_for_status()
    conflicts = []

    def answer(call):
        reply = hospital.relay.forward(call)
        conflicts.extend([call] * (reply.status_code == 409))
        return refusal(status) if reply.status_code == 409 else reply

    hospital.relay.rule = answer
    hospital.tell(visit(who, 2021))
    hospital.deliver()
    assert (len(conflicts), len(hospital.risk(who)["basis"]), hospital.waiting) == (1, 2, [])


@sqlite_alone
@pytest.mark.parametrize("earlier_results", [0, 1])
@pytest.mark.parametrize("lands", ["before the next", "after the next"])
def test_a_write_that_lands_late_never_overtakes_a_newer(hospital, earlier_results, lands):
    who, late = hospital.register(), []
    for year in range(earlier_results):
        hospital.tell(visit(who, 2010 + year))
        hospital.deliver()
    hospital.relay.rule = lambda call: (late.append(call) or HANG_UP) if call.has_results else None
    hospital.tell(visit(who, 2020))
    hospital.deliver()
    hospital.relay.rule = lambda call: None
    if lands == "before the next":
        assert hospital.relay.forward(late[0]).status_code == 200
    hospital.tell(visit(who, 2021))
    hospital.deliver(rounds=2)
    assert hospital.relay.forward(late[0]).status_code == 409
    assert hospital.result_number(who) == len(hospital.risk(who)["basis"]) == earlier_results + 2


@sqlite_alone
def test_a_worker_that_lost_its_lease_writes_the_newer_result_or_nothing(hospital):
    (who,) = admit(hospital, 1)
    stalled = hospital.route

    def overtake(call):
        if call.has_results:
            hospital.relay.rule = lambda call: None
            hospital.tell(visit(who, 2021))
            hospital.skip_pauses()
            hospital.start().run()

    hospital.relay.rule = overtake
    stalled.run()
    history = hospital.get(f"RiskAssessment/{who.id}-od-progression/_history")["entry"]
    assert [len(entry["resource"]["basis"]) for entry in history] == [2]


@sqlite_alone
def test_eight_writers_at_once_make_one_patient_and_one_result(hospital):
    who = someone()
    hospital.tell(visit(who, 2020))
    own = WriteBackSettings(fhir_url=hospital.relay.url, fhir_create_patients=True, fhir_timeout_seconds=60)
    writers = [WriteBack(hospital.db, hospital.settings, own, frozenset(Model)) for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        outcomes = list(
            threads.map(lambda writer: dict(writer.send([Due(f"{who.id}-od", None, 1)])), writers)
        )
    assert any(isinstance(outcome[f"{who.id}-od"], Delivered) for outcome in outcomes)
    (patient,) = hospital.search(f"Patient?identifier={who.number}")
    assert len(hospital.search(f"RiskAssessment?patient={patient['id']}")) == 3


@sqlite_alone
def test_a_server_that_knows_no_version_zero_gets_the_standard_guard(hospital):
    hospital.relay.rule = lambda call: refusal(412) if rb"W/\"0\"" in call.body else None
    patients = admit(hospital, 2)
    hospital.deliver()
    assert all(map(hospital.risk, patients))
    hospital.relay.calls.clear()
    admit(hospital, 1)
    hospital.deliver()
    (sent,) = [json.loads(call.body) for call in hospital.relay.calls if call.has_results]
    assert {entry["request"]["ifNoneMatch"] for entry in sent["entry"]} == {"*"}


@sqlite_alone
def test_a_server_that_ignores_the_identifier_gets_no_result_on_the_wrong_patient(hospital):
    hospital.register()
    who = someone()
    hospital.tell(visit(who, 2020))
    everyone = "/fhir/Patient?_count=1"
    hospital.relay.rule = lambda call: (
        "identifier=" in call.path and hospital.relay.forward(call._replace(path=everyone))
    )
    hospital.deliver()
    assert not hospital.risk(who) and list(hospital.parked) == [who.id]
