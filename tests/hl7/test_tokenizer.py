"""The listener's tokenizer, held to hl7apy."""

import random
import re
from datetime import date

import pytest
from hl7apy.exceptions import HL7apyException
from hl7apy.parser import parse_segment

from gateway.formats.hl7 import acks, files
from gateway.formats.hl7.message import MAX_FIELD, parse
from gateway.formats.hl7.reader import Reader
from gateway.formats.hl7.text import decode
from gateway.record.identity import PatientId
from gateway.settings import Settings
from isopter.demo import clinic_messages
from tests.hl7.test_samples import SAMPLES, samples
from tests.support.dialects import DIALECTS, EXAMPLES
from tests.support.orus import adt_merge, fields

VERSIONS = "2.3", "2.3.1", "2.4", "2.5", "2.5.1", "2.6", "2.7"
AWKWARD = (
    "",
    "A",
    " padded ",
    "0042",
    "Müller",
    "two words",
    "-4.5",
    '""',
    "a&b&c",
    "&b",
    "x\\S\\y",
    "MSH",
    "#",
)


def awkward(chance, body):
    """The same segments in another version, with odd components, repetitions and empty fields."""
    header, *lines = decode(body)[0].strip().split("\r")
    head = header.split("|")
    head[11] = chance.choice(VERSIONS)
    changed = ["|".join(head[:17])]
    for line in lines:
        name, *cells = line.split("|")
        cells += [""] * chance.randrange(12)
        for index in range(len(cells)):
            if chance.random() < 0.5:
                repeats = range(chance.choice([1, 1, 2]))
                cells[index] = "~".join(
                    "^".join(chance.choices(AWKWARD, k=chance.randint(1, 5))) for _ in repeats
                )
        changed.append("|".join([name, *cells]))
    return chance.choice(["\r", "\n", "\r\n", "\r\r"]).join(changed).encode()


def generated():
    chance = random.Random(1)
    bodies = chance.sample(clinic_messages(4), 12)
    bodies += [write(fields(1), "100234", date(1956, 2, 14)) for write in DIALECTS.values()]
    for path in sorted(EXAMPLES.glob("messages/*")):
        bodies += [body for _, body in files.split(path, Settings())]
    bodies.append(adt_merge(PatientId("HOSPITAL", "1"), PatientId("HOSPITAL", "2")).encode())
    reader = Reader(Settings())
    bodies += [reply for body in bodies for reply in acks.answers(reader.parse(body))]
    plain = [body for body in bodies if body.startswith(b"MSH|")]
    return enumerate(bodies + [awkward(chance, chance.choice(plain)) for _ in range(250)])


def public():
    if not SAMPLES.is_dir():
        pytest.skip("the public HL7 samples are not at hand")
    return ((row["file"], bodies[0]) for row, bodies, _ in samples())


def components(segment):
    """What hl7apy finds in the first repetition of each field, by number. It shifts those it cannot name."""
    for field in segment.children:
        if field.name and field.name not in ("MSH_1", "MSH_2") and field is getattr(segment, field.name)[0]:
            for part in field.children:
                position = (part.name or "").rpartition("_")[2]
                if position.isdecimal() or (len(field.children) == 1 and part.name == field.datatype):
                    text = part.to_er7().partition("&")[0].strip()
                    yield (
                        int(field.name.partition("_")[2]),
                        int(position) if position.isdecimal() else 1,
                        text,
                    )


@pytest.mark.parametrize("messages", [generated, public])
def test_the_tokenizer_agrees_with_hl7apy(messages):
    compared, differences = 0, []
    for name, body in messages():
        lines = [line for line in re.split("[\r\n]", decode(body)[0]) if line.strip()]
        if not re.match(r"MSH\|\^~\\&#?\|", lines[0]) or not all(
            re.match(r"\w{3}(\||$)", line) for line in lines
        ):
            continue
        segments = list(parse(body).every_segment())
        assert [segment.name for segment in segments] == [line[:3] for line in lines], name
        version = lines[0].split("|")[11].partition("^")[0]
        # One segment of each name, since hl7apy takes some milliseconds for each.
        for segment, line in {s.name: (s, line) for s, line in zip(segments, lines, strict=True)}.values():
            try:
                theirs = parse_segment(line, version)
            except (HL7apyException, ValueError):
                continue
            for field, position, text in components(theirs):
                # hl7apy leaves escapes and the null value as they are.
                if "\\" not in text and text != '""' and len(segment.fields[field]) <= MAX_FIELD:
                    compared += 1
                    # It also drops a number's leading zeros.
                    if segment.text(field, position).lstrip("0") != text.lstrip("0"):
                        differences.append((name, segment.name, field, position, text, segment.raw(field)))
    assert (differences, compared > 10_000) == ([], True), (compared, len(differences), differences[:9])
