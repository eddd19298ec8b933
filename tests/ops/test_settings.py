"""Settings are read from the environment once, and passed down."""

import re
from pathlib import Path

import pytest

from gateway.runtime.security import Security
from gateway.settings import Settings, environment
from ml.errors import IsopterError
from tests.support.gateway import TOKEN, Gateway
from tests.support.programs import eventually

ROOT = Path(__file__).parents[2]


def sources_with(pattern):
    files = (file for part in ("isopter", "workers", "gateway", "ml") for file in (ROOT / part).rglob("*.py"))
    return {str(file.relative_to(ROOT)) for file in files if re.search(pattern, file.read_text())}


def test_only_the_settings_module_touches_the_environment_and_only_isopter_asks_it_to():
    assert sources_with(r"\b(environb?|getenvb?|putenv|unsetenv|BaseSettings)\b") == {"gateway/settings.py"}
    callers = sources_with(r"gateway\.settings import .*\benvironment\b|settings\.environment\b")
    assert {caller.partition("/")[0] for caller in callers} == {"isopter"}


def test_variables_reach_settings_only_when_they_are_handed_over(monkeypatch):
    monkeypatch.setenv("ISOPTER_ALLOW_INSECURE", "true")
    monkeypatch.setenv("isopter_authorities", '{"A": "urn:a"}')
    monkeypatch.setenv("ISOPTER_MLLP_PORT", "")
    assert not Settings().section(Security).allow_insecure
    read = Settings(**environment())
    assert read.section(Security).allow_insecure
    assert (read.authorities, read.mllp_port) == ({"A": "urn:a"}, 2575)


def test_a_wrong_setting_stops_only_what_uses_it(tmp_path):
    settings = Settings(tls_cert=tmp_path / "missing.pem")
    with pytest.raises(IsopterError, match="ISOPTER_TLS_CERT"):
        settings.section(Security)


def test_a_table_that_is_not_json_is_named_without_its_value():
    with pytest.raises(IsopterError, match="must be JSON: ISOPTER_AUTHORITIES") as refusal:
        Settings(authorities="hunter2")
    assert "hunter2" not in str(refusal.value)


def test_the_gateways_worker_gets_its_options_and_shows_no_secret(tmp_path):
    with Gateway(tmp_path, "--data-dir", tmp_path / "chosen") as gateway:
        eventually(lambda: gateway.status()["workers"], 120)
        assert TOKEN not in " ".join(gateway.child("workers.embedded").cmdline())
    assert not gateway.settings["data_dir"].exists()
