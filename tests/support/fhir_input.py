"""Short ways to write simulated FHIR, as a sender would."""

import json
import uuid

from fhir_profiles import CANONICAL
from gateway.formats.fhir.reader import Reader
from gateway.record.chart import fold
from gateway.record.identity import PatientId
from gateway.settings import Settings

SCT, LOINC = "http://snomed.info/sct", "http://loinc.org"
DCM, OURS = "http://dicom.nema.org/resources/ontology/DCM", f"{CANONICAL}/CodeSystem/exam"
MRN = "urn:oid:2.999.1"
WHEN = "2021-03-02T09:42:00-05:00"
# Spelt out here, since one public project has these two swapped.
SITES = {"OD": "18944008", "OS": "8966001"}
CODES = {
    "md": (SCT, "422859007", "dB"),
    "psd": (SCT, "421362004", "dB"),
    "fp": (DCM, "131251", "%"),
    "iop": (SCT, "41633001", "mm[Hg]"),
}


def coded(system, code, **more):
    return {"coding": [{"system": system, "code": code}], **more}


def ref(target):
    return {"reference": target if isinstance(target, str) else f"{target['resourceType']}/{target['id']}"}


def mrn(number="100234"):
    return {"identifier": {"system": MRN, "value": number}}


def who(number="100234"):
    return PatientId(MRN, number)


def resource(kind, **elements):
    """An element given as None is left out."""
    return {"resourceType": kind} | {name: value for name, value in elements.items() if value is not None}


def patient(number="100234", **more):
    details = {"name": [{"family": "Sample", "given": ["Patient"]}], "birthDate": "1956-02-14"}
    return resource("Patient", **{"identifier": [mrn(number)["identifier"]], **details, **more})


def measure(name, value):
    system, code, unit = CODES[name]
    return {"code": coded(system, code), "valueQuantity": {"value": value, "unit": unit}}


def point(x, y, value):
    place = [{"url": "x", "valueDecimal": x}, {"url": "y", "valueDecimal": y}]
    extension = [{"url": f"{CANONICAL}/StructureDefinition/point", "extension": place}]
    return {"extension": extension, "code": coded(OURS, "SENS"), "valueQuantity": {"value": value}}


def _result(kind, eye=None, **more):
    usual = {"status": "final", "subject": mrn(), "effectiveDateTime": WHEN}
    return resource(kind, **usual | {"bodySite": eye and coded(SCT, SITES[eye])} | more)


def field(md=-4.1, eye="OD", **more):
    """A whole exam in one Observation."""
    return _result(
        "Observation", eye, **{"code": coded(LOINC, "28629-4"), "component": [measure("md", md)]} | more
    )


def piece(name, value, eye="OD", **more):
    return _result("Observation", eye, **measure(name, value) | more)


def report(*members, **more):
    results = [ref(member) for member in members] or None
    return _result("DiagnosticReport", **{"code": coded(SCT, "103752008"), "result": results} | more)


def blood_pressure(**more):
    return _result("Observation", code=coded(LOINC, "8480-6"), valueQuantity={"value": 120}, **more)


def operation(text="Trabeculectomy", eye="OD", **more):
    usual = {
        "status": "completed",
        "subject": mrn(),
        "performedDateTime": "2020-05-01",
        "code": {"text": text},
    }
    return resource("Procedure", **usual | {"bodySite": eye and [coded(SCT, SITES[eye])]} | more)


def structure(side="24028007", subject="Patient/1", **more):
    place = {"location": coded(SCT, "244486005"), "locationQualifier": [coded(SCT, side)]}
    return resource("BodyStructure", patient=ref(subject), **place, **more)


def behind(target):
    """The Eye Care guide's way of naming the eye."""
    return {
        "extension": [
            {"url": "http://hl7.org/fhir/StructureDefinition/bodySite", "valueReference": ref(target)}
        ]
    }


def urn():
    return f"urn:uuid:{uuid.uuid4()}"


def entry(one, method="POST", url=None, full_url=None):
    url = url or (ref(one)["reference"] if method == "PUT" else one["resourceType"])
    listed = {"resource": one, "fullUrl": full_url, "request": {"method": method, "url": url}}
    return {name: value for name, value in listed.items() if value}


def bundle(*entries, type="collection"):
    listed = [{"resource": one} if "resourceType" in one else one for one in entries]
    return resource("Bundle", type=type, entry=listed)


def read(sent, **settings):
    return Reader(Settings(**settings)).read(sent if isinstance(sent, bytes) else json.dumps(sent).encode())


def chart(*sent, number="100234"):
    readings = [read(one) for one in sent]
    assert [reading.problems for reading in readings] == [[]] * len(sent)
    return fold(fact for reading in readings for fact in reading.facts)[who(number)]


def shown(chart):
    """Each exam's eye and values."""
    return [(entry.exam.eye.value, entry.exam.values) for entry in chart.exams] if chart else []
