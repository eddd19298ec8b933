import pytest

from gateway.settings import Settings


@pytest.fixture
def clinic(db):
    from tests.fhir.clinic import Clinic

    return Clinic(db, Settings())
