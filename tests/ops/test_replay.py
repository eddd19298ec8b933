"""`isopter replay` and `isopter parked`, as an admin uses them."""

from datetime import UTC, datetime

import pytest

from gateway.formats.hl7.reader import Reader
from gateway.ingest import replay
from gateway.record.facts import Merge
from gateway.record.messages import Arrival, Format
from gateway.settings import Settings
from gateway.store import audit, charts, messages, record, results
from gateway.store.messages import Selection
from gateway.store.queue import PARKED
from gateway.store.schema import messages as stored
from gateway.store.schema import outbox, patients
from gateway.store.status import status
from tests.ops.records import assess, rows
from tests.support.facts import A, B, C, arrival, at

MAPPING = "sender: {application: '*'}\ncodes:\n  AVG: %s\n"


def exam(order, code="131248^MD^DCM", eye="18944008^Right eye^SCT"):
    return (
        f"OBR|1||{order}|28629-4^Perimetry^LN|||202403{order:02}||||||||||||||||||F\r"
        f"OBX|1|CWE|EYE^Eye^99ISO||{eye}||||||F\rOBX|2|CWE|PATTERN^Pattern^99ISO||111800^24-2^DCM||||||F\r"
        f"OBX|3|NM|{code}||1.5|dB|||||F\r"
    )


def receive(db, patient, *exams, sender="PERIMETER", settings=None):
    body = (
        f"MSH|^~\\&|{sender}||ISOPTER||20240401120000+0000||ORU^R01|M1|P|2.5.1\r"
        f"PID|1||{patient.number}^^^{patient.authority}^MR\r{''.join(exams)}"
    ).encode()
    (receipt,) = record.commit(db, [Arrival(Format.HL7, body, Reader(settings or Settings()).read(body))])
    return receipt.message_id


def chart(db, patient=A):
    return charts.load(db, [patient.id])[patient.id]


def states(db):
    return [message.state for message in messages.find(db, Selection(), 99)]


def values(db, patient=A):
    return [entry.exam.values for entry in chart(db, patient).exams]


@pytest.fixture
def admin(db, isopter):
    """Runs a command on either database."""
    url = {} if db.is_sqlite else {"database_url": db.engine.url.render_as_string(hide_password=False)}
    return lambda *arguments, **variables: isopter(*arguments, **url | variables)


@pytest.fixture
def mapped(tmp_path):
    """Writes a mapping in which the sender's code AVG has this meaning."""

    def write(meaning):
        (tmp_path / "mappings").mkdir(exist_ok=True)
        (tmp_path / "mappings" / "sender.yaml").write_text(MAPPING % meaning)
        return tmp_path / "mappings"

    return write


def test_a_held_message_is_read_once_its_mapping_is_fixed_but_not_by_a_dry_run(db, admin, mapped):
    receive(db, A, exam(1))
    held = receive(db, A, exam(2, "AVG"))
    assert admin("parked", "list").stdout.startswith(f"message {held}  ") and chart(db).incomplete
    assert "0 of 1 messages changed" in admin("replay", "--state", "held").stdout

    before, folder = rows(db), mapped("md")
    said = admin("replay", "--state", "HELD", "--dry-run", mappings_dir=folder).stdout
    assert "1 of 1 messages would change" in said and "from held to read" in said
    assert rows(db) | {"audit": []} == before | {"audit": []}

    assert "1 of 1 messages changed" in admin("parked", "retry", "message", held, mappings_dir=folder).stdout
    assert (values(db), chart(db).incomplete) == ([{"md": 1.5}] * 2, False)
    assert admin("parked", "list").stdout == "Nothing is parked.\n"
    actions = [entry.action for entry in reversed(audit.search(db, audit.Filter()))]
    assert actions == ["view-parked", "replay", "replay-preview", "retry-message", "view-parked"]


def test_messages_are_chosen_by_time_sender_patient_and_state(db, admin, mapped):
    sent = [(A, "ONE"), (B, "ONE"), (B, "TWO"), (C, "TWO")]
    for day, (patient, sender) in enumerate(sent, 1):
        number = receive(
            db, patient, exam(day, "AVG"), sender=sender, settings=Settings(mappings_dir=mapped("md"))
        )
        with db.write() as connection:
            moment = datetime(2024, 5, day, 12, tzinfo=UTC)
            connection.execute(stored.update().where(stored.c.id == number).values(received=moment))
    receive(db, A, exam(5, "AVG"), sender="TWO")
    record.commit(db, [arrival(Merge(patient=C, into=B, at=at(1)))])
    with db.write() as connection:
        connection.execute(stored.update().where(stored.c.id == 6).values(body=None))
    assess(db)
    for options, chosen in {
        "": [1, 2, 3, 4, 5],
        "--since 2024-05-02T12:00Z --until 2024-05-04T14:00+02:00": [2, 3],
        "--sender one": [1, 2],
        f"--patient {B.number}": [2, 3, 4],
        f"--patient {A.number} --sender TWO": [5],
        "--state held": [5],
        "--message 1 --message 4": [1, 4],
    }.items():
        said = admin("replay", "--dry-run", *options.split(), mappings_dir=mapped("psd")).stdout.splitlines()
        assert [int(line.split()[1]) for line in said if line.startswith("message ")] == chosen, options
    assert "1 left as read, since the body has expired" in admin("replay", "--message", 6).stdout
    assert admin("replay", "--sender", "THREE").stdout == "No stored message matches.\n"


@pytest.mark.parametrize(
    ("meaning", "options", "left"), [("md", [], 2), ("md", ["--restart"], 3), ("psd", [], 3)]
)
def test_an_interrupted_replay_resumes_unless_the_mapping_has_changed_since(
    db, admin, mapped, monkeypatch, meaning, options, left
):
    for day in 1, 2, 3:
        receive(db, A, exam(day, "AVG"))
    monkeypatch.setattr(replay, "_BATCH", 1)
    next(iter(replay.Replay(db, Settings(mappings_dir=mapped("md")), Selection())))
    assert states(db) == ["read", "held", "held"]
    said = admin("replay", *options, mappings_dir=mapped(meaning)).stdout
    assert f" of {left} messages changed" in said and ("Resuming" in said) == (left == 2)
    assert values(db) == [{meaning: 1.5}] * 3
    assert "0 of 3 messages changed" in admin("replay", mappings_dir=mapped(meaning)).stdout


def test_a_shell_without_the_gateways_settings_cannot_drop_its_exams(sqlite, isopter, mapped):
    gateways = Settings(mappings_dir=mapped("md"), timezone="Europe/London")
    replay.note_settings(sqlite, gateways)
    receive(sqlite, A, exam(1, "AVG"), settings=gateways)
    refused = isopter("replay")
    assert refused.returncode == 1 and "ISOPTER_MAPPINGS_DIR, ISOPTER_TIMEZONE" in refused.stderr
    assert values(sqlite) == [{"md": 1.5}]
    assert isopter("replay", mappings_dir=gateways.mappings_dir, timezone="Europe/Paris").returncode == 0


def test_a_dismissed_message_stays_so_until_it_reads_differently(db, admin, mapped):
    both = exam(2, eye="40638003^Both eyes^SCT")
    number = receive(db, A, exam(1, "AVG"), both, settings=Settings(mappings_dir=mapped("psd")))
    receive(db, B, both)
    assess(db)
    assert admin("parked", "dismiss", "message", number).stdout == "1 dismissed.\n"
    assert (chart(db).incomplete, chart(db, B).incomplete, status(db).pending) == (False, True, 1)
    admin("replay", mappings_dir=mapped("psd"))
    assert (states(db), values(db)) == (["dismissed", "held"], [{"psd": 1.5}])
    admin("replay", mappings_dir=mapped("md"))
    assert (states(db), values(db)) == (["held", "held"], [{"md": 1.5}])
    assert admin("parked", "dismiss", "message", "--all").stdout == "2 dismissed.\n"


def delivered(db):
    receive(db, A, exam(1))
    receive(db, B, exam(1))
    assess(db)
    with db.write() as connection:
        connection.execute(outbox.update().values(delivered=outbox.c.revision))


@pytest.mark.parametrize(
    ("option", "queue", "each"), [("--reassess", "pending", 1), ("--resend", "undelivered", 2)]
)
def test_reassess_and_resend_queue_one_patient_or_everyone(db, admin, option, queue, each):
    delivered(db)
    for options, count, waiting in (["--dry-run"], 2, 0), (["--patient", A.number], 1, 1), ([], 2, 2):
        assert admin("replay", option, *options).stdout.startswith(f"{count * each} ")
        assert getattr(status(db), queue) == waiting * each
    assess(db)
    assert len(results.history(db, f"{A.id}-od")) == 1


def test_parked_eyes_and_deliveries_are_retried_or_dismissed_by_the_ids_listed(db, admin):
    delivered(db)
    with db.write() as connection:
        for table in patients, outbox:
            stuck = {"revision": table.c.revision + 1, "not_before": PARKED, "cause": "no\x1b[2J luck"}
            connection.execute(table.update().values(stuck))
    listed = [line.split() for line in admin("parked", "list").stdout.splitlines()]
    assert sorted(words[0] for words in listed) == ["delivery"] * 4 + ["eye"] * 2 and "\x1b" not in str(
        listed
    )
    assert "oldest 1 of each kind" in admin("parked", "list", "--most", 1).stdout

    assert admin("parked", "retry", "eye", A.id).stdout == "1 queued again.\n"
    assert admin("parked", "retry", "delivery", f"fhir:{A.id}-od").stdout == "1 queued again.\n"
    assert admin("parked", "dismiss", "delivery", "--all").stdout == "3 dismissed.\n"
    now = status(db)
    assert (now.pending, now.parked_eyes, now.undelivered, now.parked_deliveries) == (2, 1, 1, 0)
    assert admin("parked", "dismiss", "eye", B.id).stdout == "1 dismissed.\n"
    assert results.history(db, f"{B.id}-od")[0].result.withdrawn
    assert audit.search(db, audit.Filter(action="dismiss-eye"))[0].patients == [B.id]


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("replay --patient 404", "No patient has the number"),
        ("replay --since 12/03/2024", "2024-03-12"),
        ("replay --resend --sender ONE", "only --patient"),
        (f"replay --message {10**30}", "Invalid value"),
        ("parked dismiss message", "either ids or --all"),
        (f"parked dismiss message {10**30}", "named nothing parked"),
        ("parked retry eye 100234", "named nothing parked"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(sqlite, isopter, command, says):
    receive(sqlite, A, exam(1, "AVG"))
    before, done = rows(sqlite), isopter(*command.split())
    assert done.returncode and says in done.stderr
    assert rows(sqlite) | {"audit": []} == before and "100234" not in str(rows(sqlite)["audit"])


def test_a_replay_that_achieves_nothing_says_why(sqlite, isopter):
    receive(sqlite, A, exam(1, eye="both"))
    assert "Still held: 1." in isopter("replay", "--state", "held").stdout
    assert "ISOPTER_FHIR_URL" in isopter("replay", "--resend").stdout
