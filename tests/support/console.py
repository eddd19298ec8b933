"""A running gateway with simulated patients, and the people who use its console."""

import itertools
import re
from datetime import date, timedelta
from functools import cache

import httpx
from msgspec.structs import replace

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from gateway.record.results import eye_id
from gateway.settings import Settings
from gateway.store import charts, results, tokens
from gateway.store.database import Database
from gateway.store.tokens import Scope
from ml import simulate
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import Pattern
from ml.simulate.patients import Story


@cache
def stories():
    return dict(zip(Story, simulate.clinic(len(Story), 0, date.today()), strict=True))


def falling(rate=-2.5, tests=8, eye=Eye.OD, ended=0):
    """Fields with MD alone, half a year apart, the last `ended` days ago."""
    days = [date.today() - timedelta(ended + 183 * back) for back in reversed(range(tests))]
    mds = [round(-2 + rate * n / 2 + 0.2 * (n % 2), 2) for n in range(tests)]
    return [
        Exam(eye, day, values={"md": md}, pattern=Pattern.P24_2) for day, md in zip(days, mds, strict=True)
    ]


class Patient:
    def __init__(self, clinic, number, person):
        self.clinic, self.who, self.person = clinic, PatientId("HOSPITAL", number), person
        self.number, self.id, self.url = number, self.who.id, f"/console/patients/{self.who.id}"

    def send(self, exams):
        gateway = self.clinic.gateway
        acks = gateway.send(*(oru(replace(exam, id=""), self.who, self.person) for exam in exams))
        assert all("MSA|AA" in ack for ack in acks)
        gateway.settle()

    @property
    def chart(self):
        return charts.load(self.clinic.db, [self.id])[self.id]

    def version(self, eye=Eye.OD):
        return results.current(self.clinic.db, [eye_id(self.id, eye)])[eye_id(self.id, eye)]

    def result(self, eye=Eye.OD):
        self.clinic.gateway.settle()
        return self.version(eye).result


class Clinic:
    def __init__(self, gateway):
        self.gateway, self._numbers = gateway, itertools.count(500_001)
        self.db = Database.open(Settings(data_dir=gateway.settings["data_dir"]))
        self.tokens = {scope.value: tokens.create(self.db, f"sample-{scope}", [scope]) for scope in Scope}

    def admit(self, exams, family="Sample", **details):
        patient = Patient(
            self, str(next(self._numbers)), Person(family, "Patient", date(1955, 3, 4), **details)
        )
        patient.send(exams)
        return patient

    def admit_story(self, story):
        return self.admit([exam for history in stories()[story] for exam in history.exams])

    def signed_in(self, role):
        """An HTTP client with a browser's cookie. Its `act` posts a form as a page would."""
        client = httpx.Client(base_url=self.gateway.url, timeout=60)
        assert client.post("/sign-in", data={"token": self.tokens[role]}).status_code == 303
        csrf = re.search(r'name="csrf" value="(.*?)"', client.get("/console/model").text)[1]
        client.act = lambda url, **form: client.post(url, data={"csrf": csrf, **form})
        return client
