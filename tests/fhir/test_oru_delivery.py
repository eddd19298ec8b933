import ssl
from datetime import date

import pytest

from gateway.record.results import Destination
from gateway.store.queue import MAX_ATTEMPTS
from ml.simulate.patients import Story
from tests.fhir.clinic import someone
from tests.fhir.hospital import Outgoing
from tests.ops.certificates import Certificate
from tests.support.facts import report, withdrawal
from tests.support.receiver import receiving


@pytest.fixture
def engine():
    with receiving() as server:
        yield server


@pytest.fixture
def sending(db, engine):
    made = Outgoing(db, Destination.MLLP, oru_host="127.0.0.1", oru_port=engine.server_address[1])
    made.start(oru_application="EHR")
    return made


def test_each_eyes_newest_result_goes_once_and_so_does_its_withdrawal(sending, engine):
    who = someone()
    for year in 2020, 2021:
        sending.tell(report(f"K{year}", patient=who, day=date(year, 1, 1)))
    sending.deliver(rounds=2)
    sending.tell(withdrawal("K2020", who), withdrawal("K2021", who))
    sending.deliver()
    said = [(m["MSH.5"], m["PID.3"], m["OBR.7"], m["OBR.25"]) for m in engine.taken]
    assert said == [("EHR", who.number, "20210101", "C"), ("EHR", who.number, "20210101", "X")]


@pytest.mark.parametrize("answer", [None, "AR"])
def test_a_receiver_that_takes_nothing_parks_nothing(sending, engine, answer):
    sending.admit(Story.SINGLE_TEST)
    engine.answer = lambda message: answer
    sending.deliver(rounds=MAX_ATTEMPTS + 2)
    assert not sending.parked
    engine.answer = lambda message: "AA"
    sending.deliver(rounds=2)
    assert [message["PID.5"] for message in engine.taken] == ["Sample"] * 2


def test_a_message_in_error_is_parked_and_the_rest_go(sending, engine):
    bad, good = someone(), someone()
    engine.answer = lambda message: "AE" if message["PID.3"] == bad.number else "AA"
    sending.tell(report(patient=bad), report(patient=good))
    sending.deliver(rounds=MAX_ATTEMPTS)
    assert [message["PID.3"] for message in engine.taken] == [good.number]
    assert "answered AE" in sending.parked[bad.id]


def test_silencing_every_model_withdraws_what_was_sent_and_sends_no_more(sending, engine):
    sending.tell(report(patient=someone()))
    sending.deliver()
    sending.start(silent_models="all")
    sending.tell(report(patient=someone()))
    sending.deliver()
    assert [message["OBR.25"] for message in engine.taken] == ["F", "X"]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_over_tls_results_go_only_to_a_receiver_that_is_trusted(sending, engine, tmp_path):
    authority, stranger = Certificate(tmp_path, "authority"), Certificate(tmp_path, "stranger")
    engine.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.path)
    engine.tls.load_cert_chain(Certificate(tmp_path, "engine", authority).path)
    engine.tls.verify_mode = ssl.CERT_REQUIRED
    sending.tell(report(patient=someone()))
    for trusted, taken in (stranger, 0), (authority, 1):
        sending.start(
            oru_ca_file=trusted.path, oru_client_certificate=Certificate(tmp_path, "own", authority).path
        )
        sending.deliver(rounds=2)
        assert len(engine.taken) == taken
