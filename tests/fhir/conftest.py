import pytest

from gateway.settings import Settings
from tests.fhir.relay import Relay


# These load the models, which the tests of the folders below have no need of.
@pytest.fixture
def clinic(db):
    from tests.fhir.clinic import Clinic

    return Clinic(db, Settings())


@pytest.fixture
def hospital(db, hapi_url):
    from tests.fhir.hospital import Hospital

    with Relay(hapi_url) as relay:
        made = Hospital(db, relay, hapi_url)
        yield made
        made.server.close()
