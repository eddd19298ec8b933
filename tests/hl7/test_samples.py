"""Public HL7 samples from other projects. None is about eyes."""

import csv
import re
from pathlib import Path

import pytest
from hl7apy.exceptions import HL7apyException
from hl7apy.parser import parse_segment

from gateway.formats.hl7 import acks, files
from gateway.formats.hl7.message import MAX_FIELD, parse
from gateway.formats.hl7.reader import Reader
from gateway.formats.hl7.text import decode
from gateway.record.facts import Demographics, Merge
from gateway.record.findings import Unreadable
from gateway.settings import Settings

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "hl7"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public HL7 samples are not at hand")
# A batch header in the middle of a message leaves segments that belong to none.
HELD = {f"python-hl7/sample_bad_{name}.hl7" for name in ("batch1", "file1", "file2")}
SHORT = HELD | {"reportstream/test-0001-input-covid-19.hl7"}  # their BTS counts more than they hold
DEATHS = {"fhir-converter/ADT-A01-01.hl7", "fhir-converter/ADT-A01-02.hl7"}


def samples():
    with (SAMPLES / "INDEX.csv").open() as index:
        for row in csv.DictReader(index):
            bodies, short = [], False
            try:
                bodies.extend(body for _, body in files.split(SAMPLES / row["file"], Settings()))
            except Unreadable:
                short = True
            yield row, bodies, short


def test_every_sample_gets_the_right_answer_and_none_yields_an_exam():
    reader, wrong = Reader(Settings()), []
    for row, bodies, short in samples():
        outcomes = [reader.parse(body) for body in bodies]
        event = row["type"][4:7]
        update = event in ("A08", "A31") or row["file"] in DEATHS
        kinds = {Merge} if event in ("A40", "A47") else {Demographics} if update else set()
        replies = [parse(reply).segments[1].text(1) for reply in acks.answers(outcomes[0])]
        asked = {"NE,NE": [], "AL,AL": ["CA", "AA"], "AL,NE": ["CA"], "AL,": ["CA"], ",NE": ["CA"]}
        found = (
            sum(outcome.message is not None for outcome in outcomes),
            {type(fact) for outcome in outcomes for fact in outcome.reading.facts},
            any(outcome.reading.problems for outcome in outcomes),
            short,
            replies,
        )
        answer = asked.get(f"{row['msh15']},{row['msh16']}", ["AA"])
        if found != (int(row["messages"]), kinds, row["file"] in HELD, row["file"] in SHORT, answer):
            wrong.append((row["file"], found, [outcome.reading.problems for outcome in outcomes][:2]))
    assert not wrong, "\n".join(map(str, wrong))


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


def test_the_tokenizer_agrees_with_hl7apy():
    compared, differences = 0, []
    for row, bodies, _ in samples():
        lines = [line for line in decode(bodies[0])[0].split("\r") if line.strip()]
        if row["msh2"] not in ("^~\\&", "^~\\&#") or not all(
            re.match(r"\w{3}(\||$)", line) for line in lines
        ):
            continue
        segments = list(parse(bodies[0]).every_segment())
        assert [segment.name for segment in segments] == [line[:3] for line in lines], row["file"]
        # One segment of each name, since hl7apy takes some milliseconds for each.
        for segment, line in {s.name: (s, line) for s, line in zip(segments, lines, strict=True)}.values():
            try:
                theirs = parse_segment(line, row["version"])
            except (HL7apyException, ValueError):
                continue
            for field, position, text in components(theirs):
                # hl7apy leaves escapes and the null value as they are.
                if "\\" not in text and text != '""' and len(segment.fields[field]) <= MAX_FIELD:
                    compared += 1
                    # It also drops a number's leading zeros.
                    if segment.text(field, position).lstrip("0") != text.lstrip("0"):
                        differences.append(
                            (row["file"], segment.name, field, position, text, segment.raw(field))
                        )
    assert (differences, compared > 10_000) == ([], True), (compared, len(differences), differences[:9])
