"""Hard eyes go through a real gateway, and every output must tell the same story as the Python API."""

import csv
import html
import io
import re
from datetime import date

import pytest
from msgspec.structs import replace

import isopter
from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from gateway.web.console import wording
from ml.clinical.exams import Exam, Eye
from ml.results import Priority
from ml.simulate import cases
from tests.fhir.clinic import extensions
from tests.support.console import falling
from tests.support.gateway import Gateway
from tests.support.programs import eventually
from tests.support.receiver import receiving

MRN = "https://hospital.example/mrn"
MODELS = "progression", "rapid-worsening"
BORN = date(1955, 3, 4)


def laid(kind):
    """A textbook case, moved in time so that its last test was today."""
    history = cases.lay(kind, cases.stable_eyes(1, 0)[0], 0)
    since = date.today() - history.exams[-1].day
    return history.birth_date + since, [replace(exam, day=exam.day + since) for exam in history.exams]


def accelerating():
    flat = falling(0, tests=24)
    return [replace(e, values={"md": e.values["md"] - 1.5 * max(n - 18, 0)}) for n, e in enumerate(flat)]


def hard_eyes():
    """Each with its birth date, its exams and the priority that it should have."""
    pressure = Exam(Eye.OD, date.today(), values={"iop": 18.0})
    return {
        "accelerating": (BORN, accelerating(), "review"),
        "confirmed-fall": (*laid("confirmed fall"), "review"),
        "one-field": (BORN, falling(tests=1), "watch"),
        "pressure-alone": (BORN, [pressure], "watch"),
        "pressure-of-50": (BORN, [*falling(0), replace(pressure, values={"iop": 50.0})], "urgent"),
        "ten-twos": (*laid("10-2s worsen"), "review"),
        "false-positives": (*laid("false positives hide loss"), "review"),
        "md-alone": (*laid("newest fields as MD alone"), "review"),
        "artefact": (*laid("cloverleaf"), "repeat"),
        "calm": (BORN, falling(0, tests=12), "stable"),
    }


def text(markup):
    return " ".join(html.unescape(re.sub(r"<svg.*?</svg>|<[^>]*>", " ", markup, flags=re.S)).split())


def part(markup, start, end):
    return text(re.search(f"{start}(.*?){end}", markup, re.S)[1])


def number(cell):
    return None if cell in (None, "") else float(cell)


def close(value, to):
    return None if value is None else pytest.approx(value, abs=to)


class Story:
    """One eye's figures, as the Python API gives them, and the check of each other output against them."""

    def __init__(self, eye):
        self.eye, self.row, self.priority = eye, eye.to_row(), eye.priority
        self.md, self.slope, self.rate = (
            self.row[key] for key in ("measured_md", "measured_md_slope", "md_rate")
        )
        self.risks = self.row["progression"], self.row["rapid_worsening"]
        self.id = PatientId("HOSPITAL", eye.patient_id).id
        self.eye_id = f"{self.id}-{eye.eye.lower()}"
        self.reasons = [flag for flag in eye.flags if flag.opens_task]
        self.lead = f"{self.priority.capitalize()} {wording.prose(eye.headline)} {self.priority.action}"

    def check_figures(self, shown):
        assert self.lead in shown
        assert f"Measured MD {wording.signed(self.md)} " in shown
        assert f"Modelled rate {wording.signed(self.rate, 2)} " in shown
        assert self.slope is None or f"measured {wording.signed(self.slope, 2)} Progression" in shown
        for name, risk in zip(("Progression", "Rapid worsening"), self.risks, strict=True):
            assert f"{name} {wording.percent(risk)}" in shown
        assert all(wording.prose(flag.text) in shown for flag in self.reasons[:1])

    def check_pages(self, http):
        page = http.get(f"/console/patients/{self.id}").raise_for_status().text
        self.check_figures(part(page, 'id="summary"', "</section>"))
        self.check_figures(text(http.get(f"/console/patients/{self.id}/report").text.partition("<body>")[2]))
        if self.slope is not None:
            drawn = re.search(r">(?:regression|early estimate) (\S+) a year", page)[1]
            assert float(drawn.replace("\N{MINUS SIGN}", "-")) == close(self.slope, 0.06)
        assert (
            self.md is None or f"{wording.day(self.eye.measured.date)}: {wording.number(self.md)} dB" in page
        )
        newest = part(page.partition('id="history"')[2], "</thead>", "</tr>")
        figures = [wording.signed(self.md), *([] if self.slope is None else [wording.signed(self.slope, 2)])]
        figures += [wording.signed(self.rate, 2), *map(wording.percent, self.risks)]
        assert newest.startswith(self.priority.capitalize())
        assert newest.replace(" lately", "").endswith(" ".join(figures))

    def check_list(self, shown, row):
        assert self.lead in shown and wording.percent(self.risks[1]) in shown
        assert f" {wording.signed(self.rate, 2)} " in shown
        assert self.md is None or f"{wording.signed(self.md)} dB" in shown
        for name in "priority", "headline", "action", "flags":
            assert row[name] == self.row[name]
        for name in (
            "measured_md",
            "measured_md_slope",
            "modelled_md",
            "md_rate",
            "progression",
            "rapid_worsening",
        ):
            assert number(row[name]) == self.row[name]
        assert number(row["md"]) == self.md

    def check_fhir(self, gateway):
        risks = [
            gateway.search(f"RiskAssessment?_id={self.eye_id}-{m}&priority={self.priority}")[0]
            for m in MODELS
        ]
        for resource, risk in zip(risks, self.risks, strict=True):
            assert extensions(resource, "priority") == [self.priority]
            assert self.priority.action in resource["note"][0]["text"]
            assert resource["prediction"][0].get("probabilityDecimal") == close(risk and 100 * risk, 1e-3)
        measured, rationale = extensions(risks[0], "measured"), risks[0]["prediction"][0]["rationale"]
        assert [one["md"]["value"] for one in measured] == ([] if self.md is None else [self.md])
        assert self.slope is None or measured[0]["slope"]["value"] == self.slope
        assert self.rate is None or extensions(risks[0], "md-rate")[0]["estimate"]["value"] == self.rate
        assert bool(extensions(risks[0], "ten-two-trend")) == bool(self.eye.ten_two)
        self.check_sentence(rationale)

        tasks = gateway.search(f"Task?patient={self.id}")
        assert len(tasks) == self.priority.opens_task
        for task in tasks:
            assert task["priority"] == ("urgent" if self.priority is Priority.URGENT else "routine")
            assert task["description"].startswith("Book a repeat") == (self.priority is Priority.REPEAT)
            assert all(flag.text in task["description"] for flag in self.reasons)
            self.check_sentence(task["description"])
            wanted = (
                f"priority={task['priority']}&priority={self.priority}&focus={task['focus']['reference']}"
            )
            assert gateway.search(f"Task?{wanted}") == [task]

    def check_sentence(self, said):
        assert self.md is None or f"Measured MD {self.md:+z.1f} dB" in said
        assert self.slope is None or f"a slope of {self.slope:+z.2f} dB a year" in said
        assert "a year (" not in said if self.rate is None else f"changing by {self.rate:+z.2f} dB" in said

    def check_oru(self, message):
        rows = {
            str(obx[3]).partition("^")[0]: str(obx[5]).partition("^")[0] for obx in message.segments("OBX")
        }
        assert rows["PRIORITY"] == self.priority
        for code, value in (
            ("MEASURED-MD", self.md),
            ("MEASURED-MD-SLOPE", self.slope),
            ("MD-RATE", self.rate),
        ):
            assert number(rows.get(code)) == close(value, 0.006)
        for code, risk in zip(MODELS, self.risks, strict=True):
            sent = rows[code.upper()]
            assert sent.startswith("Not assessed") if risk is None else float(sent) == close(100 * risk, 0.06)

    def check_card(self, http):
        identifier = {"system": MRN, "value": self.eye.patient_id}
        body = {"hook": "patient-view", "hookInstance": "1", "context": {"patientId": "7"}}
        body["prefetch"] = {"patient": {"resourceType": "Patient", "id": "7", "identifier": [identifier]}}
        (card,) = http.post("/cds-services/glaucoma-progression", json=body).json()["cards"]
        assert f"eye, {self.priority}: {self.eye.headline}" in card["summary"]
        assert self.priority.action in card["detail"]
        indicators = {"urgent": "critical", "review": "warning", "repeat": "warning"}
        assert card["indicator"] == indicators.get(self.priority, "info")
        self.check_sentence(card["detail"])


def check_orders(http, stories):
    keys = {
        "urgency": lambda story: -story.priority.rank,
        "rate": lambda story: 99 if story.rate is None else story.rate,
        "md": lambda story: 99 if story.md is None else story.md,
    }
    for order, key in keys.items():
        wanted = {"view": "everyone", "order": order}
        table = http.get("/console/worklist.csv", params=wanted).content.decode("utf-8-sig")
        rows = list(csv.DictReader(io.StringIO(table)))
        listed = [stories[row["number"]] for row in rows]
        assert [key(story) for story in listed] == sorted(map(key, stories.values()))
        shown = re.findall("<tr>.*?</tr>", http.get("/", params=wanted).text.partition("<tbody>")[2], re.S)
        for story, line, row in zip(listed, shown, rows, strict=True):
            assert story.id in line
            story.check_list(text(line), row)
    for priority in Priority:
        page = http.get("/", params={"view": "everyone", "priority": priority}).text
        assert all((story.id in page) == (story.priority is priority) for story in stories.values())


def test_every_output_tells_the_same_story_of_each_hard_eye(tmp_path):
    eyes = hard_eyes()
    messages = [
        oru(replace(exam, id=""), PatientId("HOSPITAL", name), Person("Sample", "Patient", born))
        for name, (born, exams, _) in eyes.items()
        for exam in exams
    ]
    (tmp_path / "hard.hl7").write_bytes(b"\n".join(messages))
    stories = {eye.patient_id: Story(eye) for eye in isopter.assess(tmp_path / "hard.hl7")}
    assert {name: story.priority for name, story in stories.items()} == {n: eye[2] for n, eye in eyes.items()}
    assert stories["accelerating"].rate < stories["accelerating"].eye.overall_md_rate.estimate - 1
    assert (stories["one-field"].rate, stories["pressure-alone"].risks) == (None, (None, None))

    with receiving() as engine:
        receiver = {"oru_host": "127.0.0.1", "oru_port": engine.server_address[1]}
        with Gateway(tmp_path, authorities=f'{{"HOSPITAL": "{MRN}"}}', **receiver) as gateway:
            assert all("MSA|AA" in ack for ack in gateway.send(*messages))
            gateway.settle()
            eventually(lambda: gateway.status()["undelivered"] == 0, 120)
            sent = {message["PID.3"]: message for message in engine.taken}
            check_orders(gateway.http, stories)
            for name, story in stories.items():
                story.check_pages(gateway.http)
                story.check_fhir(gateway)
                story.check_oru(sent[name])
                story.check_card(gateway.http)
