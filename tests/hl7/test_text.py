"""Character sets, delimiters, escapes, segment ends, frames and files."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.formats.hl7 import acks, files
from gateway.formats.hl7.framing import Framer, frame
from gateway.formats.hl7.message import parse
from gateway.formats.hl7.obx_cache import COMPILED_AFTER
from gateway.formats.hl7.reader import Reader
from gateway.formats.hl7.text import STANDARD, escape, recode, unescape
from gateway.record.findings import Unreadable
from gateway.record.messages import State
from gateway.settings import Settings
from tests.hl7.messages import exam, eye, md, msh, obr, obx, oru, pid, points, problem, read
from tests.support.dialects import EXAMPLES, MAPPINGS

FIELD = oru(eye(), md(), *points())


def named(name, label, codec):
    return oru(header=msh(f18=label), patient=pid(f5=name)).decode().encode(codec)


@pytest.mark.parametrize(
    ("name", "label", "codec"),
    [
        ("Müller", "", "utf-8"),
        ("Müller", "", "latin-1"),
        ("Müller", "ASCII", "latin-1"),
        ("Müller", "UNICODE UTF-8", "utf-8"),
        ("Müller", "UNICODE UTF-8", "utf-8-sig"),
        ("Müller", "8859/1", "latin-1"),
        ("Müller", "UNICODE UTF-16", "utf-16"),
        ("Müller", "UNICODE UTF-16", "utf-16-be"),
        ("Müller", "UNICODE UTF-32", "utf-32"),
        ("Łukasz", "8859/2", "iso8859-2"),
        ("許四", "BIG-5", "big5"),  # their second bytes are \ and |
        ("山田", "~ISO IR87", "iso2022_jp"),
        ("Muller", "KLINGON", "ascii"),
    ],
)
def test_a_name_is_decoded_by_its_character_set(name, label, codec):
    assert read(named(name, label, codec)).facts[0].person.family == name


@pytest.mark.parametrize("label", ["KLINGON", "UNICODE UTF-8"])
def test_text_that_its_label_does_not_fit_is_held_not_garbled(label):
    assert problem(named("Müller", label, "latin-1")).where == "MSH^1^18"


def test_a_mapping_overrides_a_wrong_label(mapped):
    reading = read(named("Müller", "UNICODE UTF-8", "latin-1"), **mapped("charset: latin-1"))
    assert reading.facts[0].person.family == "Müller"


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (r"a\F\b\S\c\T\d\R\e\E\f\P\g", "a|b^c&d~e\\f#g"),
        (r"\E\F\E\ ", "\\F\\ "),
        (r"\H\bold\N\ and\.br\next\Zlocal\.", "bold and\nnext."),
        (r"M\XC3BC\ller M\XFC\ller", "Müller Müller"),
        (r"C:\temp\new", r"C:\temp\new"),
    ],
)
def test_escapes_are_undone_once_from_left_to_right(sent, meant):
    assert unescape(sent) == meant


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r\r", b"\n\n", b"\r  ", b"\n\t", b"|||\r"])
def test_any_segment_end_will_do(end):
    assert exam(FIELD.replace(b"\r", end)) == exam(FIELD) == exam(FIELD.rstrip())


@pytest.mark.parametrize("delimiters", ["!$*/%", "^|&~\\", "#^~\\&", "|^~\\&#", "|^~\\\\&", "|^~"])
def test_a_sender_chooses_its_delimiters(delimiters):
    text = FIELD.decode().replace(STANDARD, "\0", 1)
    body = text.translate(str.maketrans("|^", delimiters[:2])).replace("\0", delimiters).encode()
    assert exam(body) == exam(FIELD)


@given(st.text("a|^~\\&!$*/%FE", max_size=12), st.permutations("|^~\\&!$*/%"))
def test_text_survives_a_change_of_delimiters(text, characters):
    body = recode(f"MSH|^~\\&|A\rNTE|1||x{escape(text)}x^y", STANDARD, "".join(characters[:5]))
    note = parse(body.encode()).segments[1]
    assert (note.text(3), note.text(3, 2)) == (f"x{text}x", "y")


@pytest.mark.parametrize(
    "body",
    [
        FIELD + b"NTE|1\r" * 100_001,
        FIELD + b"NTE" + b"|" * 2_000_001,
        oru(patient=pid(f3="1" * 5000)),
        oru(header=msh(f8="x" * 5000)),
    ],
    ids=["segments", "fields", "field", "header"],
)
def test_a_message_past_a_limit_is_refused_by_name(body):
    assert problem(body).code == "104"


def frames(chunks, limit=2**20):
    framer, found = Framer(limit), []
    for chunk in chunks:
        framer.receive(chunk)
        while each := framer.next_frame():
            found.append(each)
    found += filter(None, [framer.abandon()])
    return [(each.body(), each.awaited, each.oversize) for each in found]


PIECES = st.lists(
    st.sampled_from([b"\x0b", b"\x1c", b"\r", b"MSH", b"M", b"\0", b"abc", b"\x1c\r", b"\x0bMSH|"])
)


@given(PIECES.map(b"".join), st.integers(1, 9), st.sampled_from([8, 2**20]))
def test_frames_do_not_depend_on_how_the_bytes_are_split(stream, size, limit):
    assert frames((stream[i : i + size] for i in range(0, len(stream), size)), limit) == frames(
        [stream], limit
    )


def test_what_is_not_a_whole_frame_keeps_the_bytes_that_show_it():
    stream = frame(b"MSH|a\x0bb") + b"\0\0\nMSH|c\x1c\r\x0bMSH|cut" + frame(b"MSH|d") + b"\x0bMSH|e"
    assert [(body, awaited) for body, awaited, _ in frames([stream])] == [
        (b"MSH|a\x0bb", True),
        (b"MSH|c\x1c\r", True),
        (b"\x0bMSH|cut", False),
        (b"MSH|d", True),
        (b"\x0bMSH|e", True),
    ]


def test_a_message_that_was_cut_off_yields_no_exam_and_marks_its_patient():
    reading = read(b"\x0b" + FIELD[:1500])
    assert (reading.state, [type(fact).__name__ for fact in reading.facts]) == (State.HELD, ["Unread"])


SECOND = oru(eye("OS"), md(), patient=pid(f5="Müller"))
FILES = {
    "plain": FIELD + SECOND,
    "edited": b"\xef\xbb\xbf\r\n" + (FIELD + b"\r" + SECOND).replace(b"\r", b"\r\n").rstrip(),
    "notepad": (FIELD + SECOND).decode().replace("\r", "\r\n").encode("utf-16"),
    "capture": frame(FIELD) + b"\0\n" + frame(SECOND),
    "batch": b"FHS|^~\\&|A\rBHS|^~\\&|A\r" + FIELD + SECOND + b"BTS|2\rFTS|1\r",
    "framed batch": frame(b"BHS|^~\\&|A\r" + FIELD + SECOND + b"BTS\r"),
}


def split(tmp_path, content, **settings):
    path = tmp_path / "messages.hl7"
    path.write_bytes(content)
    return [body for _, body in files.split(path, Settings(**settings))]


@pytest.mark.parametrize("form", FILES)
def test_a_file_gives_its_messages_however_it_was_saved(form, tmp_path):
    assert [read(body) for body in split(tmp_path, FILES[form])] == [read(FIELD), read(SECOND)]


@pytest.mark.parametrize("form", ["plain", "capture", "batch"])
@pytest.mark.parametrize("size", [1, 7, 100])
def test_a_files_messages_do_not_depend_on_its_chunks(form, size):
    content = FILES[form]
    assert list(files.messages((content[i : i + size] for i in range(0, len(content), size)), 10**6)) == [
        FIELD,
        SECOND,
    ]


@pytest.mark.parametrize("form", ["plain", "batch"])
def test_a_batch_in_one_frame_is_read_whole(form):
    assert read(FILES[form]).facts == read(FIELD).facts + read(SECOND).facts


def test_a_file_that_was_cut_short_is_not_taken_as_whole(tmp_path):
    states = [read(body).state for body in split(tmp_path, frame(SECOND) + frame(FIELD)[:1500])]
    assert states == [State.READ, State.HELD]
    with pytest.raises(Unreadable, match="counts 3 messages, and the batch holds 2"):
        split(tmp_path, FILES["batch"].replace(b"BTS|2", b"BTS|3"))


def test_a_message_over_the_limit_is_held_and_the_next_is_read(tmp_path):
    large = oru(eye(), md(), obx("PDF", "A" * 100_000))
    bodies = split(tmp_path, large + SECOND, max_message_bytes=10_000)
    assert [(read(body).state, len(body) <= 10_001) for body in bodies] == [
        (State.HELD, True),
        (State.READ, True),
    ]


DAMAGE = [
    *b"| ^ ~ \\ & \r \x0b \x1c\r 0 9 - . < D W C U X OS".split(b" "),
    *b'"" \\X00\\ \\XFF\\ 99999999 00010101 \rOBX| \rOBR| \rPID| \rMSH| \rMRG|'.split(b" "),
]


def mutated(chance, body):
    body = bytearray(body)
    for _ in range(chance.choice([1, 1, 2, 3, 10])):
        at = chance.randrange(min(len(body), chance.choice([120, 700, 10**6])) + 1)
        other = chance.randrange(len(body) + 1)
        piece = chance.choice([b"", chance.randbytes(1), body[other : other + 30], *DAMAGE])
        body[at : at + chance.choice([0, 0, 1, 1, 4, 40])] = piece
    return bytes(body)


def test_a_layout_that_keeps_coming_is_read_as_it_was_the_first_time():
    settings, chance = Settings(mappings_dir=MAPPINGS), random.Random(2)
    practised = Reader(settings)
    ragged = oru(eye(f14="20240312"), "OBX|1|NM|131249^^DCM", md(f19="x"), order=obr(f7=""))
    for seed in FIELD, ragged, (EXAMPLES / "messages" / "clinic-record.hl7").read_bytes():
        for _ in range(COMPILED_AFTER):
            practised.read(seed)
        novice = Reader(settings)
        for body in seed, *(mutated(chance, seed) for _ in range(COMPILED_AFTER - 2)):
            assert practised.read(body) == novice.read(body), body


def test_no_damage_to_a_message_crashes_the_framer_the_reader_or_the_ack(rounds=3000):
    reader, chance = Reader(Settings(mappings_dir=MAPPINGS)), random.Random(1)
    seeds = [path.read_bytes() for path in sorted(EXAMPLES.glob("messages/*"))] + [FILES["batch"], oru()]
    others = "MRG|9^^^A&1&ISO", "PR1|1||66170^Trab left||20200101"
    seeds += [oru(*others, header=msh(f9=f"ADT^{event}")) for event in ("A08", "A40")]
    for _ in range(rounds):
        for body, _, _ in frames([frame(mutated(chance, chance.choice(seeds)))]):
            outcome = reader.parse(body)
            assert "207" not in [found.code for found in outcome.reading.problems], body
            for reply in acks.answers(outcome):
                assert frames([frame(reply)]) == [(reply, True, False)]
                assert parse(reply).segments[1].name == "MSA", body
