import json
from datetime import date

import pytest

from gateway.formats.registry import PatientSearch, Readers
from gateway.ingest.replay import Replay
from gateway.record.facts import Merge, Status, Unmerge, Unread
from gateway.record.identity import Authorities, PatientId, Person
from gateway.record.messages import Arrival, Format, Problem
from gateway.settings import Settings
from gateway.store import audit, charts, erasure, record, resources, results
from gateway.store.messages import Selection, bodies, find
from ml.errors import IsopterError
from tests.ops.records import assess, meaning, rows
from tests.support.facts import B, arrival, at, report

NAMES = Authorities(Settings(authorities={"HOSPITAL": "https://hospital.example/mrn"}))
GONE, ALIAS = PatientId("HOSPITAL", "7700431"), PatientId("HOSPITAL", "7700432")
NAMESAKE = PatientId("CLINIC", GONE.number)
PERSON = Person("Forgettable", "Patient", date(1956, 2, 14))


def erase(db, patient=GONE):
    plan = erasure.plan(db, NAMES, patient)
    erasure.erase(db, plan, "someone")
    return plan


def hl7(*patients, kind="28629-4^Perimetry study^LN", md="-4.12"):
    segments = ["MSH|^~\\&|PERIMETER|EYE|ISOPTER|HOSPITAL|20240312101500-0500||ORU^R01^ORU_R01|M1|P|2.5.1"]
    for patient in patients:
        family = PERSON.family if patient in (GONE, ALIAS) else "Sample"
        segments += [
            f"PID|1||{patient.number}^^^{patient.authority}^MR||{family}^Patient||19560214|F",
            f"OBR|1||VF{patient.id[-6:]}{md}^PERIMETER|{kind}|||20240312094200-0500||||||||||||||||||F",
            "OBX|1|CWE|EYE^Eye^99ISO||18944008^Right eye^SCT||||||F",
            f"OBX|2|NM|131248^Mean deviation^DCM||{md}|dB|||||F",
        ][: 4 if "Perimetry" in kind else 2]
    return "\r".join(segments).encode()


def receive(db, *sent):
    readers = Readers(Settings())
    arrivals = [Arrival(Format.HL7, body, readers.read(Format.HL7, body), reply=body[:200]) for body in sent]
    return [receipt.message_id for receipt in record.commit(db, arrivals)]


def traces(db):
    words = GONE.number, ALIAS.number, GONE.id, ALIAS.id, PERSON.family
    found = {table: repr(content) for table, content in rows(db).items() if table != "audit"}
    return {(table, word) for table, text in found.items() for word in words if word in text}


def test_nothing_of_the_patient_is_left_and_nothing_brings_them_back(db, settings):
    sent = [
        hl7(GONE),
        hl7(ALIAS, md="-5"),
        hl7(GONE, B, md="-6"),
        hl7(GONE, md="unreadable"),
        hl7(ALIAS, kind="2345-7^Glucose^LN") + b"\rNTE|1||" + b"Forgettable " * 5000,
        b"no header\rPID|1||7700431||Forgettable",
        hl7(B),
    ]
    *_, other = receive(db, *sent)
    record.commit(db, [arrival(Merge(patient=ALIAS, into=GONE))])
    content = {"resourceType": "Observation", "subject": {"identifier": {"value": GONE.number}}}
    kept = [("Patient/1", GONE.id, b"Forgettable"), ("Observation/1", None, json.dumps(content).encode())]
    resources.keep(
        db, [resources.StoredResource(name, who, at(0), b"", b"", text) for name, who, text in kept], {}, 0
    )
    assess(db)
    before = meaning(db)
    assert {table for table, _ in traces(db)} >= {
        "messages",
        "facts",
        "patients",
        "eyes",
        "results",
        "outbox",
    }

    plan = erase(db, ALIAS)
    assert (plan.patients, len(plan.shared)) == ([GONE, ALIAS], 1)
    assert traces(db) == set()
    if db.is_sqlite:
        stored = b"".join(path.read_bytes() for path in settings.data_dir.iterdir())
        assert b"Forgettable" not in stored and GONE.number.encode() not in stored
    list(Replay(db, Settings(), Selection()))
    receive(db, *sent)
    assess(db)
    assert traces(db) == set()
    assert list(bodies(db, range(99))) == [other]
    assert meaning(db) == {
        part: {k: v for k, v in found.items() if k.startswith(B.id)} for part, found in before.items()
    }
    assert [entry.action for entry in audit.search(db, audit.Filter(patients=(GONE.id,)))] == ["erase"]


def test_the_same_number_under_another_authority_is_someone_else(db):
    _, *theirs = receive(db, hl7(GONE), hl7(NAMESAKE), hl7(NAMESAKE, kind="2345-7^Glucose^LN"))
    with pytest.raises(IsopterError, match="CLINIC, HOSPITAL"):
        erasure.identify(db, NAMES, GONE.number, None)
    erase(db, erasure.identify(db, NAMES, GONE.number, "hospital"))
    assert set(bodies(db, range(99))) == set(theirs)
    assert list(charts.load(db, [GONE.id, NAMESAKE.id])) == [NAMESAKE.id]


def test_another_patients_unread_exam_is_still_owed_afterwards(sqlite):
    record.commit(
        sqlite, [arrival(report(patient=GONE), Unread(patient=B), problems=[Problem("", "Forgettable")])]
    )
    erase(sqlite)
    [message] = find(sqlite, Selection(), 9)
    assert (message.state, message.size) == ("held", None) and "Ask the sender" in message.cause
    assert charts.load(sqlite, [B.id])[B.id].incomplete


def test_an_exam_first_filed_under_the_wrong_patient_does_not_go_back_to_them(db):
    wrong, corrected = report("K", patient=B), report("K", patient=GONE, minute=5, status=Status.CORRECTED)
    record.commit(
        db, [arrival(wrong), arrival(corrected), arrival(report("L", -9.0, B, day=date(2021, 1, 4)))]
    )
    erase(db)
    assert [entry.exam.values["md"] for entry in charts.load(db, [B.id])[B.id].exams] == [-9.0]


def test_a_merge_that_was_undone_spares_the_other_patient(db):
    theirs = report("L", -9.0, B, day=date(2021, 1, 4))
    record.commit(db, [arrival(report(patient=GONE)), arrival(theirs), arrival(Merge(patient=GONE, into=B))])
    assess(db)
    record.decide(db, Unmerge(patient=GONE, into=B, by="admin", at=at(9)))
    assess(db)
    assert erase(db).patients == [GONE]
    assess(db)
    assert traces(db) == set()
    assert [len(version.result.basis) for version in results.history(db, f"{B.id}-od")] == [1]


def test_a_worker_that_was_assessing_the_patient_stores_nothing(db, monkeypatch):
    record.commit(db, [arrival(report(patient=GONE, person=PERSON)), arrival(report("L", patient=B))])
    save = results.save
    monkeypatch.setattr(results, "save", lambda *given: (erase(db), save(*given))[1])
    assess(db)
    assert traces(db) == set()
    assert [row[0] for row in rows(db)["eyes"]] == [f"{B.id}-od"]


def test_a_message_that_comes_while_the_admin_decides_is_erased_too(sqlite):
    receive(sqlite, hl7(GONE))
    plan = erasure.plan(sqlite, NAMES, GONE)
    receive(sqlite, hl7(GONE, md="-7"))
    erasure.erase(sqlite, plan, "someone")
    assert traces(sqlite) == set()


def test_the_command_asks_first(sqlite, isopter):
    receive(sqlite, hl7(GONE))
    declined = isopter("erase", GONE.number, answer="n\n")
    assert declined.returncode == 1 and "Messages  1," in declined.stdout and traces(sqlite)
    assert isopter("erase", GONE.number, answer="y\n").returncode == 0
    assert traces(sqlite) == set()


def subject(**given):
    return json.dumps(
        {"resourceType": "Observation", "identifier": [{"value": "27"}], "subject": given}
    ).encode()


@pytest.mark.parametrize(
    ("format", "body", "named"),
    [
        (Format.HL7, b"MSH#$!\\&#A\nPID#1##9$$$CLINIC!27$$$HOSPITAL", True),
        (Format.HL7, b"MSH|^~\\&|A\rPID|1||9\rMRG|27^^^A-NAME-OF-ITS-OWN", True),
        (Format.HL7, b"MSH|^~\\&|A\rPID|27||127~27^^^CLINIC\rOBX|27|NM|SENS||27", False),
        (Format.FHIR, subject(identifier={"system": "https://hospital.example/mrn", "value": "27"}), True),
        (Format.FHIR, subject(reference="Patient?identifier=https://hospital.example/mrn%7C27"), True),
        (Format.FHIR, b"{}\n" + subject(reference="Patient/abc/_history/2"), True),
        (Format.FHIR, subject(reference="https://elsewhere.example/Patient/abc"), False),
        (Format.FHIR, subject(identifier={"system": "CLINIC", "value": "27"}), False),
        (Format.FHIR, b'{"resourceType":"Patient","identifier":[{"value":"27"}],"na', True),
        (Format.TABLE, b'{"cells":{"patient_id":"27"}}', True),
        (Format.TABLE, b'{"cells":{"patient_id":"9","age":"27"}}', False),
        (Format.DICOM, b"\x10\x00\x20\x00LO\x02\x0027", True),
        (Format.DICOM, b"\x10\x00\x20\x00\x02\x00\x00\x0027", True),
        (Format.DICOM, b"\x10\x00\x20\x00LO\x04\x00271 ", False),
    ],
)
def test_a_number_counts_only_where_a_patient_is_named(format, body, named):
    mentions = PatientSearch(
        [PatientId("HOSPITAL", "27")], ["file:Patient/abc"], ["HOSPITAL", "CLINIC"], NAMES
    )
    assert mentions.found(format, body) is named
