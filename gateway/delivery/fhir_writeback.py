"""Writing results to the hospital's FHIR server.

- An eye's resources are written in one transaction, so the server never shows parts of two results.
- No older result can overtake a newer. The server's versions are always learnt before the result is read,
  and every write names the version that it replaces, so a write that lands late is refused.
- After a refusal, the server's versions are read again, and the batch is halved to find the eye at fault.
- A result is written only under the one Patient that has its identifier. No Patient is ever changed.
"""

from collections.abc import Iterator, Mapping, Sequence
from threading import Lock

import msgspec
from pydantic import Field

from gateway.delivery import write_plan
from gateway.delivery.patient_matching import PatientMatch, find_patients
from gateway.delivery.sender import Due
from gateway.delivery.write_plan import Remote, WritePlan, tagged
from gateway.fhir_client import transactions
from gateway.fhir_client.client import Client, Refused, ServerSettings
from gateway.fhir_client.transactions import CONFLICTS, NONE_MATCH, VERSION_ZERO, put, version_of
from gateway.formats.fhir import resources
from gateway.formats.fhir.terms import OWN_TAG, Json
from gateway.record.chart import Chart
from gateway.record.identity import Authorities, PatientId
from gateway.record.results import Destination, Version
from gateway.runtime.outbound import Unavailable
from gateway.settings import Settings
from gateway.store import charts, results, search
from gateway.store.database import Database
from gateway.store.outbox import Attempt, Delivered, Failed, Remedy
from ml.results import Model

# HTTP statuses that may mean either one bad resource or an outage.
_DOUBTFUL = (403, 413, 500)


class WriteBackSettings(ServerSettings):
    fhir_create_patients: bool = False
    fhir_copy_observations: bool = False
    fhir_connections: int = Field(default=4, ge=1, le=16)


class WriteBack:
    destination = Destination.FHIR

    def __init__(
        self, db: Database, settings: Settings, own: WriteBackSettings, models: frozenset[Model]
    ) -> None:
        self._db, self._own, self._models = db, own, models
        self._authorities = Authorities(settings)
        self._client = Client(own)
        self._devices: set[str] = set()  # the bundles whose Device is on the server
        self._device_lock = Lock()
        self._only_new = VERSION_ZERO
        self.connections = own.fhir_connections
        options = own.fhir_create_patients, own.fhir_copy_observations
        self.target = repr(
            (self._client.url, sorted(map(str, models)), options, sorted(settings.authorities.items()))
        )

    def send(self, due: Sequence[Due]) -> Iterator[tuple[str, Attempt]]:
        attempts = self._try(due, {one.eye_id: self._last_known(one) for one in due}, self._only_new)
        if isinstance(attempts, dict):
            yield from attempts.items()
            return
        # The server may have lost its data. If it refuses even the Device, no eye is to blame.
        bundles, self._devices = self._devices, set()
        self._place_devices(bundles)
        yield from self._repair(due)

    def _last_known(self, due: Due) -> Remote:
        known = msgspec.convert(due.remote, Remote) if due.remote else None
        return known if known and known.server == self._client.url else Remote(self._client.url)

    def _repair(self, due: Sequence[Due]) -> Iterator[tuple[str, Attempt]]:
        """Learn what the server holds and try again, halving the batch until each refusal has its eye."""
        attempts = self._try(due, None, self._only_new)
        if isinstance(attempts, dict):
            yield from attempts.items()
        elif len(due) > 1:
            yield from self._repair(due[: len(due) // 2])
            yield from self._repair(due[len(due) // 2 :])
        else:
            yield from self._last_try(due[0], attempts).items()

    def _last_try(self, due: Due, failure: Refused | Unavailable) -> dict[str, Attempt]:
        if isinstance(failure, Unavailable):
            return {due.eye_id: Failed(str(failure), Remedy.WAIT)}
        # Other servers than HAPI refuse to create a resource "at version 0".
        if self._only_new is VERSION_ZERO and failure.status in (400, 404, *CONFLICTS):
            known = self._reread([due])
            done = None if known[due.eye_id].versions else self._try([due], known, NONE_MATCH)
            if isinstance(done, dict):
                self._only_new = NONE_MATCH
                return done
        return {due.eye_id: Failed(str(failure), Remedy.RETRY)}

    def _try(
        self, due: Sequence[Due], known: Mapping[str, Remote] | None, only_new: Json
    ) -> dict[str, Attempt] | Refused | Unavailable:
        """One transaction. It returns a failure that may lie with an eye, and raises an outage."""
        try:
            return self._write(due, known or self._reread(due), only_new)
        except Refused as refusal:
            return refusal
        except Unavailable as outage:
            if outage.status in _DOUBTFUL and outage.retry_after is None:
                return outage
            raise

    def _reread(self, due: Sequence[Due]) -> dict[str, Remote]:
        known = {one.eye_id: self._last_known(one) for one in due}
        own = [reference for eye_id in known for reference in write_plan.own_references(eye_id)]
        found = transactions.read(self._client, own)
        current = results.current(self._db, known)
        exams = {}
        for eye_id, last in known.items():
            # A write whose answer was lost may have copied exams that only its Provenance recalls.
            entities = found.get(write_plan.provenance_of(eye_id), {}).get("entity", [])
            listed = [entity["what"].get("reference", "") for entity in entities]
            if self._own.fhir_copy_observations and eye_id in current:
                listed += [f"Observation/{id}" for id in current[eye_id].result.basis]
            exams[eye_id] = {r for r in (*listed, *last.versions) if r.startswith("Observation/")}
        copies = transactions.read(self._client, set().union(*exams.values()))
        found |= {reference: copy for reference, copy in copies.items() if _is_ours(copy)}
        for eye_id, last in known.items():
            there = [r for r in (*write_plan.own_references(eye_id), *exams[eye_id]) if r in found]
            subjects = [found[r]["subject"].get("reference", "") for r in there if "subject" in found[r]]
            patient = subjects[0].rpartition("Patient/")[2] if subjects else ""
            versions = {reference: version_of(found[reference]) for reference in there}
            known[eye_id] = Remote(last.server, patient=patient, versions=versions)
        return known

    def _write(self, due: Sequence[Due], known: Mapping[str, Remote], only_new: Json) -> dict[str, Attempt]:
        # An eye with no result was erased meanwhile.
        attempts: dict[str, Attempt] = {one.eye_id: Delivered(one.remote, sent=False) for one in due}
        current = results.current(self._db, [id for id in attempts if self._models or known[id].versions])
        self._place_devices({version.result.assessment.bundle for version in current.values()})
        matches = self._match(current, only_new)
        copies = self._charts(current, known)
        plans: dict[str, tuple[WritePlan, str]] = {}
        for one in due:
            if (version := current.get(one.eye_id)) is None:
                continue
            result, last = version.result, known[one.eye_id]
            match = matches[result.patient]
            patient = match.ids[0] if len(match.ids) == 1 else ""
            if result.withdrawn:
                # A result is withdrawn under the Patient it was written to, even one that was since merged.
                patient = last.patient or patient
            elif not patient:
                trouble = match.trouble(resources.patient_identifier(result.patient, self._authorities))
                attempts[one.eye_id] = Failed(trouble, Remedy.PARK)
            if patient:
                if one.revisions > version.number - last.result:  # a resend
                    last = msgspec.structs.replace(last, digests={})
                subject = resources.subject(result.patient, self._authorities, patient)
                copy, chart = self._own.fhir_copy_observations, copies.get(result.patient.id)
                plan = write_plan.plan_writes(version, subject, last, self._models, copy, chart)
                plans[one.eye_id] = plan, patient

        entries = {
            reference: put(reference, resource, known[eye_id].versions.get(reference), only_new)
            for eye_id, (plan, _) in plans.items()
            for reference, resource in plan.writes.items()
        }
        entries |= self._retractions({r for plan, _ in plans.values() for r in plan.strays} - entries.keys())
        # One order for every writer, so that two transactions cannot deadlock on the server.
        written = transactions.write(self._client, [entries[reference] for reference in sorted(entries)])
        for eye_id, (plan, patient) in plans.items():
            versions = {r: known[eye_id].versions[r] for r in plan.unchanged}
            versions |= {r: written[r] for r in plan.writes}
            remote = Remote(
                self._client.url,
                result=current[eye_id].number,
                patient=patient,
                versions=versions,
                digests=plan.digests,
            )
            attempts[eye_id] = Delivered(msgspec.to_builtins(remote), sent=bool(plan.writes))
        return attempts

    def _place_devices(self, bundles: set[str]) -> None:
        with self._device_lock:
            for bundle in sorted(bundles - self._devices):
                device = tagged(resources.device(bundle))
                try:
                    transactions.write(self._client, [put(f"Device/{device['id']}", device, "", {})])
                except Refused as refusal:
                    if refusal.status not in CONFLICTS:  # another worker is writing the same Device
                        raise Unavailable(f"the models' Device cannot be written: {refusal}") from None
                except Unavailable as outage:
                    raise Unavailable(str(outage), outage.retry_after) from None
                self._devices.add(bundle)

    def _match(self, current: Mapping[str, Version], only_new: Json) -> dict[PatientId, PatientMatch]:
        found = [version.result for version in current.values()]
        matches = find_patients(self._client, self._authorities, {result.patient for result in found})
        missing = {
            r.patient for r in found if not r.withdrawn and matches[r.patient] == PatientMatch([], False)
        }
        if missing and self._own.fhir_create_patients and self._models:
            ids = search.Criterion("id", [who.id for who in missing])
            rows = search.registered(self._db, [ids], [], None, len(missing))
            new = [tagged(resources.patient(row.who, row.person, self._authorities)) for row in rows]
            # Under an id of our own, since two conditional creates at once can make two Patients.
            transactions.write(self._client, [put(f"Patient/{p['id']}", p, None, only_new) for p in new])
            matches |= {row.who: PatientMatch([row.who.id], False) for row in rows}
        return matches

    def _charts(self, current: Mapping[str, Version], known: Mapping[str, Remote]) -> dict[str, Chart]:
        wanted = {
            version.result.patient.id
            for eye_id, version in current.items()
            if self._own.fhir_copy_observations
            or any(r.startswith("Observation/") for r in known[eye_id].versions)
        }
        return charts.load(self._db, wanted) if wanted else {}

    def _retractions(self, strays: set[str]) -> dict[str, Json]:
        """Withdraw our copies of exams that no longer stand. One that only moved goes with its new eye."""
        if not strays:
            return {}
        owners = {reference.removeprefix("Observation/").partition("-")[0] for reference in strays}
        standing = {
            f"Observation/{entry.observation_id}"
            for chart in charts.load(self._db, owners).values()
            for entry in chart.exams
        }
        return {
            reference: put(reference, _in_error(copy), version_of(copy), {})
            for reference, copy in transactions.read(self._client, strays - standing).items()
            if copy and _is_ours(copy)
        }


def _is_ours(resource: Json) -> bool:
    tags = [{key: tag.get(key) for key in OWN_TAG} for tag in resource.get("meta", {}).get("tag", [])]
    return resource is transactions.DELETED or OWN_TAG in tags


def _in_error(copy: Json) -> Json:
    return {key: value for key, value in copy.items() if key != "text"} | {"status": "entered-in-error"}
