"""The URLs and small data types that Isopter's resources share."""

import re
from datetime import datetime
from html import escape
from typing import Any

from fhir_profiles import CANONICAL
from gateway.terminology.codes import URIS, Code

Json = dict[str, Any]

ID = r"[A-Za-z0-9.-]{1,64}"
FHIR_JSON = "application/fhir+json"
UCUM = "http://unitsofmeasure.org"
HL7 = "http://terminology.hl7.org/CodeSystem"
DEFINITIONS = f"{CANONICAL}/StructureDefinition"
SYSTEMS = f"{CANONICAL}/CodeSystem"
IDENTIFIERS = f"{CANONICAL}/identifier"

AI_ASSERTED = {
    "system": f"{HL7}/v3-ObservationValue",
    "code": "AIAST",
    "display": "Artificial Intelligence asserted",
}
# On all that is written back, so that Isopter never takes its own copies for new exams.
OWN_TAG = {"system": f"{SYSTEMS}/origin", "code": "isopter"}


def search_token(system: str, value: str) -> str:
    return "|".join(re.sub(r"([\\,|$])", r"\\\1", part) for part in (system, value))


def path_of(resource: Json) -> str:
    return f"{resource['resourceType']}/{resource.get('id')}"


def identifiers_of(resource: Json) -> list[tuple[Any, Any]]:
    return [(one.get("system"), one.get("value")) for one in resource.get("identifier", [])]


def concept(system: str, code: str, text: str | None = None) -> Json:
    coding = [{"system": system, "code": code}]
    return {"coding": coding, "text": text} if text else {"coding": coding}


def coded(code: Code, text: str | None = None) -> Json:
    return concept(URIS[code.system], code.code, text)


def quantity(value: float, unit: str) -> Json:
    return {"value": value, "unit": unit, "system": UCUM, "code": unit}


def instant(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")


def narrative(*paragraphs: str, items: list[str] | None = None) -> Json:
    body = "".join([f"<p>{escape(paragraph, quote=False)}</p>" for paragraph in paragraphs])
    if items:
        body += f"<ul>{''.join([f'<li>{escape(item, quote=False)}</li>' for item in items])}</ul>"
    return {"status": "generated", "div": f'<div xmlns="http://www.w3.org/1999/xhtml">{body}</div>'}


def extension(name: str, **value: Any) -> Json:
    return {"url": f"{DEFINITIONS}/{name}", **value}


def identified(kind: str, id: str, profile: str) -> Json:
    """How each of our resources starts. Its identifier survives a copy to a server that changes ids."""
    return {
        "resourceType": kind,
        "id": id,
        "meta": {"profile": [f"{DEFINITIONS}/{profile}"]},
        "identifier": [identifier(id)],
    }


def identifier(id: str) -> Json:
    return {"system": IDENTIFIERS, "value": id}
