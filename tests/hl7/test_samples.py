"""Public HL7 samples from other projects. None is about eyes."""

import csv
from pathlib import Path

import pytest

from gateway.formats.hl7 import acks, files
from gateway.formats.hl7.message import parse
from gateway.formats.hl7.reader import Reader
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
