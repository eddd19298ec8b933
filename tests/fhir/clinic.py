"""A store of simulated patients, assessed by the real models in this process."""

import uuid
from datetime import date
from functools import cache

from fastapi.testclient import TestClient

from gateway.record.facts import ExamReport
from gateway.record.identity import PatientId, Person
from gateway.store import record, results, tokens
from gateway.web.app import create_app
from gateway.web.context import Gateway
from ml.simulate.patients import Story, clinic
from tests.support.facts import arrival, at
from workers.assess import Assessor


@cache
def _stories(today):
    return dict(zip(Story, clinic(len(Story), 0, today), strict=True))


def someone():
    """Numbers are never used twice, since tests share one FHIR server. All digits, as many MRNs are."""
    return PatientId("HOSPITAL", str(uuid.uuid4().int)[:15])


def reports(who, story, today=None, family="Sample"):
    """Both eyes' exams, oldest first."""
    histories = _stories(today or date.today())[story]
    person = Person(family, "Patient", histories[0].birth_date, sex=histories[0].sex)
    exams = sorted((exam for history in histories for exam in history.exams), key=lambda exam: exam.day)
    return [
        ExamReport(patient=who, at=at(0), person=person, key=f"{who.number}|{n}", exam=exam, exact_key=True)
        for n, exam in enumerate(exams)
    ]


class Clinic:
    def __init__(self, db, settings, destinations=()):
        self.db, self.settings = db, settings
        self._assessor = Assessor(db, destinations)

    def tell(self, *facts):
        record.commit(self.db, [arrival(fact) for fact in facts])
        self.assess()

    def assess(self):
        while self._assessor.run():
            pass

    def admit(self, story=Story.STABLE, **options):
        who = someone()
        self.tell(*reports(who, story, **options))
        return who

    def result(self, eye_id):
        return results.current(self.db, [eye_id])[eye_id]

    def http(self, scope=tokens.Scope.READ):
        token = tokens.create(self.db, uuid.uuid4().hex, [scope])
        app = create_app(Gateway(self.settings, self.db, None, lambda: None))
        return TestClient(app, headers={"Authorization": f"Bearer {token}"}, raise_server_exceptions=False)


def pages(http, url):
    while url:
        reply = http.get(url)
        assert reply.status_code == 200, reply.text
        yield (page := reply.json())
        url = next((link["url"] for link in page["link"] if link["relation"] == "next"), None)


def found(http, url):
    return [entry["resource"] for page in pages(http, url) for entry in page.get("entry", [])]


def extensions(resource, name):
    """Each extension of that name: its value, or a dict of its parts' values."""

    def value(extension):
        if "extension" in extension:
            return {part["url"]: value(part) for part in extension["extension"]}
        return next(held for key, held in extension.items() if key.startswith("value"))

    return [value(one) for one in resource.get("extension", []) if one["url"].endswith(f"/{name}")]
