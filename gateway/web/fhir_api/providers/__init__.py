"""Where the API finds each type of resource."""

from gateway.web.fhir_api.providers.base import Provider
from gateway.web.fhir_api.providers.observation import Observations
from gateway.web.fhir_api.providers.patient_device import Devices, Patients
from gateway.web.fhir_api.providers.results import Provenances, RiskAssessments, Tasks

PROVIDERS: dict[str, Provider] = {
    provider.kind: provider
    for provider in (RiskAssessments(), Observations(), Patients(), Devices(), Tasks(), Provenances())
}
