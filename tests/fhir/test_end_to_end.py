import httpx
import pytest

from tests.support.gateway import Gateway
from tests.support.orus import fields, new_patient, orus, risk
from tests.support.programs import eventually


def test_fields_sent_over_mllp_can_be_read_from_the_hospitals_server(tmp_path, hapi_url):
    patient = new_patient()
    with Gateway(tmp_path, fhir_url=hapi_url, fhir_create_patients=True) as gateway:
        gateway.send(*orus(patient, fields(5)))
        gateway.settle()
        eventually(lambda: gateway.status()["undelivered"] == 0, 120)
        search = f"{hapi_url}/RiskAssessment?patient.identifier={patient.number}&method=progression"
        (entry,) = httpx.get(search, timeout=60).json()["entry"]
        assert entry["resource"]["prediction"] == risk(gateway, patient)["prediction"]
        assert gateway.run("replay", "--resend").stdout.startswith("1 ")
    assert patient.number not in gateway.log and gateway.events("delivered")


@pytest.mark.parametrize(
    ("settings", "says"),
    [({"silent_models": "rapid"}, "rapid-worsening"), ({"fhir_ca_file": __file__}, "PEM")],
)
def test_a_wrong_setting_stops_the_start_and_names_the_cause(tmp_path, settings, says):
    gateway = Gateway(tmp_path, fhir_url="https://127.0.0.1:1/fhir", **settings)
    assert says in gateway.run("serve", "--no-worker", check=False).stderr
