"""Which ACKs a message gets, and what they say."""

import pytest

from gateway.formats.hl7 import acks, conformance
from gateway.formats.hl7.message import parse
from gateway.formats.hl7.reader import Reader
from gateway.formats.hl7.text import STANDARD, recode
from gateway.record.messages import State
from gateway.settings import Settings
from tests.hl7.messages import eye, md, msh, obr, obx, oru


def outcome(body, **settings):
    return Reader(Settings(**settings)).parse(body)


def codes(found):
    return " ".join(parse(reply).segments[1].text(1) for reply in acks.answers(found))


def test_an_ack_swaps_the_parties_and_names_the_message():
    first, second = (parse(acks.answers(outcome(oru()))[0]).segments for _ in range(2))
    expected = ["ISOPTER", "HOSPITAL", "PERIMETER", "EYECLINIC", "ACK^R01^ACK", "P", "2.5.1"]
    assert [first[0].raw(field) for field in (3, 4, 5, 6, 9, 11, 12)] == expected
    assert first[1].fields == ["MSA", "AA", "M1"]
    assert first[0].raw(10) != second[0].raw(10)


@pytest.mark.parametrize(
    ("commit", "application", "read", "held", "rejected", "outage"),
    [
        ("", "", "AA", "AE", "AR", "AR"),
        ("AL", "NE", "CA", "CE", "CR", "CE"),
        ("AL", "", "CA", "CE", "CR", "CE"),
        ("", "NE", "CA", "CE", "CR", "CE"),
        ("AL", "AL", "CA AA", "CA AE", "CR", "CE"),
        ("AL", "ER", "CA", "CA AE", "CR", "CE"),
        ("NE", "AL", "AA", "AE", "AR", "AR"),
        ("ER", "AL", "AA", "AE", "CR", "CE"),
        ("ER", "NE", "", "CE", "CR", "CE"),
        ("SU", "NE", "CA", "", "", None),
        ("NE", "NE", "", "", "", None),
        ("YES", " ", "AA", "AE", "AR", "AR"),
    ],
)
def test_a_sender_gets_the_acks_that_it_asks_for(commit, application, read, held, rejected, outage):
    asks = {"f15": commit, "f16": application}
    good = outcome(oru(header=msh(**asks)))
    assert codes(good) == read
    assert codes(outcome(oru(md(), header=msh(**asks)))) == held
    assert codes(outcome(oru(header=msh(f11="T", **asks)))) == rejected
    refusal = acks.outage(good)
    assert (refusal and parse(refusal).segments[1].text(1)) == outage


def test_a_mapping_can_change_the_answers(mapped):
    settings = mapped("acknowledge: {mode: original, held: accept, outage: close}")
    held = outcome(oru(md(), header=msh(f15="NE", f16="NE")), **settings)
    assert (codes(held), held.reading.state, acks.outage(held)) == ("AA", State.HELD, None)


def test_an_ack_is_never_answered():
    assert codes(outcome(acks.answers(outcome(oru()))[0])) == ""


@pytest.mark.parametrize("version", ["2.3", "2.3.1", "2.4", "2.5", "2.5.1", "2.6", "2.7", "2.8"])
def test_an_error_names_its_place_and_cause_in_the_senders_version(version):
    (reply,) = acks.answers(outcome(oru(eye(), md("a\\F\\b"), header=msh(f12=version))))
    error = parse(reply).segments[2]
    cause = "'a\\F\\b' is not a value of mean deviation"
    if version < "2.5":
        assert error.fields[1:] == [f"OBX^2^5^102&{cause}&HL70357"]
    else:
        assert error.fields[1:] == ["", "OBX^2^5", "102^Data type error^HL70357", "E", "", "", "", cause]
    assert conformance.violations(parse(reply)) == []


def test_an_ack_is_in_the_senders_delimiters_and_character_set():
    text = recode(oru(header=msh(f3="GERÄT", f18="8859/1")).decode(), STANDARD, "!$*/%")
    (reply,) = acks.answers(outcome(text.encode("latin-1")))
    assert reply.startswith(b"MSH!$*/%!ISOPTER!HOSPITAL!GER\xc4T!")


@pytest.mark.parametrize(
    ("body", "code", "state"),
    [
        (oru(header=msh(f11="T")), "AR", State.SKIPPED),
        (oru(header=msh(f11="D^T")), "AR", State.SKIPPED),
        (oru(header=msh(f11="P^A")), "AA", State.READ),
        (oru(header=msh(f11="")), "AR", State.HELD),
        (oru(header=msh(f12="3.0")), "AR", State.HELD),
        (oru(header=msh(f9="")), "AR", State.HELD),
        (oru(header=msh(f7="yesterday")), "AE", State.HELD),
        (oru(obx("GLU", 5), header=msh(f11="T"), order=obr(f4="GLU")), "AA", State.SKIPPED),
        (oru(header=msh(f9="ORM^O01")), "AA", State.SKIPPED),
        (b"hello", "AR", State.HELD),
    ],
)
def test_only_production_results_become_exams(body, code, state):
    found = outcome(body)
    assert (codes(found), found.reading.state) == (code, state)
    assert any(getattr(fact, "exam", None) for fact in found.reading.facts) == (state is State.READ)


def test_a_test_gateway_can_take_test_data():
    found = [outcome(oru(header=msh(f11=mode)), hl7_processing_ids="T, D") for mode in "TDP"]
    assert list(map(codes, found)) == ["AA", "AA", "AR"]


@pytest.mark.parametrize(
    ("allowed", "code"),
    [("PAS, perimeter", "AA"), ("PERI*|EYECLINIC", "AA"), ("PERIMETER|OTHER", "AR"), ("PAS", "AR")],
)
def test_only_listed_senders_are_let_in(allowed, code):
    found = outcome(oru(), hl7_senders=allowed)
    assert (codes(found), bool(found.reading.facts)) == (code, code == "AA")
