"""Where the API finds each type of resource."""

from gateway.fhir.shelves.exams import Observations
from gateway.fhir.shelves.registers import Devices, Patients
from gateway.fhir.shelves.results import Provenances, RiskAssessments, Tasks
from gateway.fhir.shelves.shelf import Shelf

SHELVES: dict[str, Shelf] = {
    shelf.kind: shelf
    for shelf in (RiskAssessments(), Observations(), Patients(), Devices(), Tasks(), Provenances())
}
