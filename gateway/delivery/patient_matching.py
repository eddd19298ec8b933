"""Finding the hospital's own Patient for each of ours. A Patient on the server is never changed."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice
from typing import NamedTuple

from gateway.fhir_client.client import Client
from gateway.formats.fhir.resources import patient_identifier
from gateway.formats.fhir.terms import identifiers_of, search_token
from gateway.record.identity import Authorities, PatientId
from gateway.runtime.outbound import Unavailable

# A server that ignores the parameter would otherwise have us page through all its patients.
_MOST_PAGES = 10


class PatientMatch(NamedTuple):
    ids: list[str]
    replaced: bool  # a Patient has the identifier, but was merged into another

    def trouble(self, identifier: Mapping[str, str]) -> str:
        named = f"{identifier['system']}|{identifier['value']}"
        if self.ids:
            return f"{len(self.ids)} Patients on the FHIR server are {named}. Merge them, and retry."
        if self.replaced:
            return f"The Patient {named} was merged into another on the FHIR server. Send Isopter that merge."
        return (
            f"No Patient on the FHIR server has the identifier {named}. "
            "Check ISOPTER_AUTHORITIES, or register the patient, and retry."
        )


def find_patients(
    client: Client, authorities: Authorities, who: Collection[PatientId]
) -> dict[PatientId, PatientMatch]:
    identifiers = {one: patient_identifier(one, authorities) for one in who}
    wanted = {(named["system"], named["value"]): one for one, named in identifiers.items()}
    tokens = ",".join(search_token(system, value) for system, value in wanted)
    search = {"identifier": tokens, "_elements": "identifier,link", "_count": 200}
    ids: dict[PatientId, set[str]] = defaultdict(set)
    replaced = set()
    for page in islice(client.search("Patient", search), _MOST_PAGES) if wanted else ():
        if page.get("type") != "searchset":
            raise Unavailable("the FHIR server did not answer a search with a searchset")
        for entry in page.get("entry", []):
            patient = entry.get("resource", {})
            retired = any(link.get("type") == "replaced-by" for link in patient.get("link", []))
            # The server's matching may be looser than ours, so each identifier is compared again.
            for identifier in identifiers_of(patient) if patient.get("resourceType") == "Patient" else ():
                if one := wanted.get(identifier):
                    replaced.add(one) if retired else ids[one].add(patient["id"])
    return {one: PatientMatch(sorted(ids[one]), one in replaced) for one in who}
