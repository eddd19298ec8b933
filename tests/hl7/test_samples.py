"""Public HL7 samples from other projects. None is about eyes."""

import csv
import re
from pathlib import Path

import pytest
from hl7apy.exceptions import HL7apyException
from hl7apy.parser import parse_segment

from gateway.facts import Demographics, Merge
from gateway.findings import Unreadable
from gateway.hl7 import acks, files
from gateway.hl7.message import parse
from gateway.hl7.reader import Reader
from gateway.settings import Settings

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "hl7"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public HL7 samples are not at hand")
# A batch header in the middle of a message leaves segments that belong to none.
HELD = {"python-hl7/sample_bad_batch1.hl7", "python-hl7/sample_bad_file1.hl7"}
SHORT = {"reportstream/test-0001-input-covid-19.hl7"}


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
        outcomes = [reader.outcome(body) for body in bodies]
        event = row["type"][4:7]
        kinds = {Merge} if event in ("A40", "A47") else {Demographics} if event in ("A08", "A31") else set()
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
    assert wrong == []


def test_the_tokenizer_agrees_with_hl7apy():
    compared = 0
    for row, bodies, _ in samples():
        lines = [line for line in bodies[0].decode("utf-8-sig").split("\r") if line.strip()]
        segments = list(parse(bodies[0]).every_segment())
        if row["msh2"] not in ("^~\\&", "^~\\&#") or not all(
            re.match(r"\w{3}(\||$)", line) for line in lines
        ):
            continue
        assert [segment.name for segment in segments] == [line[:3] for line in lines], row["file"]
        # One segment of each name, since hl7apy takes some milliseconds for each.
        for segment, line in {s.name: (s, line) for s, line in zip(segments, lines, strict=True)}.values():
            try:
                theirs = parse_segment(line, row["version"])
            except (HL7apyException, ValueError):
                continue
            for field in theirs.children:
                if (
                    not field.name
                    or field.name in ("MSH_1", "MSH_2")
                    or field is not getattr(theirs, field.name)[0]
                ):
                    continue
                number = int(field.name.partition("_")[2])
                for position, text in enumerate(field.to_er7().split("^"), 1):
                    leaf = text.partition("&")[0].strip()
                    if "\\" not in leaf and leaf != '""' and len(segment.fields[number]) < 4096:
                        assert segment.text(number, position) == leaf, (row["file"], field.name, position)
                        compared += 1
    assert compared > 10_000
