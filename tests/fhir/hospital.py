"""A clinic that writes back to the real HAPI server, by way of a relay that tests can break."""

import httpx
import sqlalchemy as sa

from gateway.delivery.destinations import configured
from gateway.formats.fhir.resources import patient_identifier
from gateway.record.identity import Authorities
from gateway.record.results import Destination
from gateway.settings import Settings
from gateway.store import notes, parked
from gateway.store.queue import PARKED
from gateway.store.schema import outbox
from tests.fhir.clinic import Clinic, extensions, someone
from workers.deliver import Route


class Outgoing(Clinic):
    """`start(**settings)` makes a Route, as a worker does when it starts."""

    def __init__(self, db, destination, **defaults):
        super().__init__(db, Settings(), [destination])
        self._defaults = defaults

    def start(self, **settings):
        (sender,) = configured(self.db, Settings(**self.settings.given | self._defaults | settings))
        self.route = Route(self.db, sender)
        return self.route

    def deliver(self, rounds=1):
        """Each round after the first comes as if every pause had passed."""
        for number in range(rounds):
            if number:
                self.skip_pauses()
            while self.route.run():
                pass

    def skip_pauses(self):
        with self.db.write() as connection:
            connection.execute(outbox.update().where(outbox.c.not_before != PARKED).values(not_before=0))
        for name, outage in notes.starting_with(self.db, "outage:").items():
            notes.put(self.db, f"outage:{name}", outage | {"until": 0})

    @property
    def waiting(self):
        with self.db.read() as connection:
            return sorted(
                connection.scalars(sa.select(outbox.c.eye_id).where(outbox.c.revision > outbox.c.delivered))
            )

    @property
    def parked(self):
        return {item.patient_id: item.cause for item in parked.listing(self.db, parked.Work.DELIVERY)}


class Hospital(Outgoing):
    def __init__(self, db, relay, hapi_url):
        # A server that has only just started can be slow.
        super().__init__(db, Destination.FHIR, fhir_url=relay.url, fhir_timeout_seconds=60)
        self.relay = relay
        self.server = httpx.Client(base_url=hapi_url, headers={"Cache-Control": "no-cache"}, timeout=120)
        self.ids = {}
        self.start()

    def register(self, who=None, **details):
        """Give the server a Patient of its own."""
        who = who or someone()
        identifier = patient_identifier(who, Authorities(self.settings))
        patient = {"resourceType": "Patient", "identifier": [identifier], "name": [{"family": "Registered"}]}
        self.ids[who] = self.server.post("Patient", json=patient | details).raise_for_status().json()["id"]
        return who

    def get(self, reference):
        reply = self.server.get(reference)
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def risk(self, who, model="progression", eye="od"):
        return self.get(f"RiskAssessment/{who.id}-{eye}-{model}")

    def search(self, query):
        page = self.server.get(f"{query}&_count=500").raise_for_status().json()
        return [entry["resource"] for entry in page.get("entry", [])]

    def result_number(self, who):
        return extensions(self.get(f"Provenance/{who.id}-od-provenance"), "result-number")[0]
