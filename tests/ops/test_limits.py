import pytest

from gateway.store import tokens
from gateway.web.app import LARGEST_BODY

FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/sign-in", FORM),
        ("/console/messages/replay", FORM),
        ("/fhir/RiskAssessment/_search", FORM),
        ("/cds-services/glaucoma-progression", "application/json"),
    ],
)
def test_no_body_is_read_without_limit(web, sqlite, path, kind, declared):
    token = tokens.create(sqlite, "sample", [tokens.Scope.ADMIN])
    body = b"a=" + b"1" * LARGEST_BODY
    headers = {"Content-Type": kind, "Authorization": f"Bearer {token}"}
    assert web().post(path, content=body if declared else iter([body]), headers=headers).status_code == 413


def test_a_fhir_message_may_be_larger_than_a_form(web):
    assert web().post("/fhir", content=b" " * 2 * LARGEST_BODY).status_code == 401
