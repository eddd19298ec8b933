import asyncio
import csv
import io
import json
import re
import stat
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated

import pytest
from fastapi import Depends
from fastapi.routing import iter_route_contexts

from gateway.settings import Settings
from gateway.store import audit, record, tokens
from gateway.store.group_commit import GroupCommit
from gateway.web.auth import access
from gateway.web.auth.access import Caller, Scope, require
from gateway.web.auth.credentials import Guesses
from ml.errors import IsopterError
from tests.support.facts import A, B, arrival, report

OPEN = {"/healthz", "/readyz", "/fhir/metadata", "/sign-in"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def guarded(client):
    """Adds a route for each scope, which reads one patient."""
    for scope in Scope:

        def route(caller: Annotated[Caller, Depends(require(scope))]):
            caller.audit("look", [A.id])
            return {"csrf": caller.csrf}

        client.app.add_api_route(f"/needs/{scope}", route, methods=["GET", "POST"])
        client.app.router.routes.insert(0, client.app.router.routes.pop())
    return client


@pytest.fixture
def client(web):
    return guarded(web())


@pytest.fixture
def reader(sqlite):
    return tokens.create(sqlite, "reader", [Scope.READ])


@pytest.mark.parametrize(
    ("held", "allowed"),
    [
        ("send", {"send"}),
        ("read", {"read"}),
        ("review", {"review", "read"}),
        ("monitor", {"monitor"}),
        ("admin", set(Scope)),
    ],
)
def test_a_token_does_only_what_its_scope_allows(client, sqlite, held, allowed):
    headers = bearer(tokens.create(sqlite, "someone", [Scope(held)]))
    answers = {scope: client.get(f"/needs/{scope}", headers=headers).status_code for scope in Scope}
    assert answers == {scope: 200 if scope in allowed else 403 for scope in Scope}


def test_every_route_but_the_open_ones_refuses_a_stranger(web):
    client = web()
    values = {"kind": "Observation", "address": "Observation/1", "eye": "od"}
    tried = 0
    for route in iter_route_contexts(client.app.routes):
        template, methods = route.path_format, route.methods
        if template in OPEN or template.startswith("/console/static/"):
            continue
        path = re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], "1"), template)
        for method in methods:
            reply = client.request(method, path)
            refused = reply.status_code == 401 or reply.headers.get("location", "").startswith("/sign-in")
            assert refused, (method, path, reply.status_code)
            tried += 1
    assert tried > 40


def test_only_a_hash_of_a_token_or_a_session_is_stored(client, sqlite, settings, reader):
    client.post("/sign-in", data={"token": reader})
    stored = b"".join(path.read_bytes() for path in settings.data_dir.iterdir())
    assert tokens.digest(reader).encode() in stored
    assert reader.encode() not in stored
    assert client.cookies[access.COOKIE].encode() not in stored


def test_a_revocation_ends_the_token_and_its_sessions(client, isopter):
    token = isopter("tokens", "create", "Night clinic", "--scope", "Read, send").stdout.strip()
    client.post("/sign-in", data={"token": token})
    assert client.get("/needs/read").status_code == 200
    assert client.get("/needs/send", headers=bearer(token)).status_code == 200
    assert isopter("tokens", "revoke", "Night clinic").returncode == 0
    assert client.get("/needs/read").status_code == 401
    assert client.get("/needs/read", headers=bearer(token)).status_code == 401
    assert re.fullmatch(r"Night clinic +read,send +made .*, revoked .*\n", isopter("tokens", "list").stdout)


def test_a_name_is_never_given_to_a_second_token(db):
    tokens.create(db, "engine", [Scope.SEND])
    tokens.revoke(db, "engine")
    for name in "engine", "admin", "shell:root", "":
        with pytest.raises(IsopterError):
            tokens.create(db, name, [Scope.SEND])
    with pytest.raises(IsopterError, match="No token"):
        tokens.revoke(db, "unknown")


def test_the_first_admin_token_is_kept_in_a_private_file(db, settings):
    token = tokens.ensure_admin(db, settings)
    path = settings.data_dir / "admin-token"
    assert path.read_text().strip() == token == tokens.ensure_admin(db, settings)
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(settings.data_dir.stat().st_mode)) == (
        0o600,
        0o700,
    )


def test_a_new_admin_token_retires_the_last(db, settings):
    made = tokens.ensure_admin(db, settings)
    for chosen in "first", "second":
        tokens.ensure_admin(db, Settings(data_dir=settings.data_dir, admin_token=chosen))
    assert [bool(tokens.find(db, tokens.digest(t))) for t in (made, "first", "second")] == [
        False,
        False,
        True,
    ]


def test_a_restart_never_revives_a_revoked_admin_token(db, settings):
    leaked = tokens.ensure_admin(db, settings)
    tokens.revoke(db, "admin")
    assert tokens.find(db, tokens.digest(tokens.ensure_admin(db, settings)))
    with pytest.raises(IsopterError, match="revoked"):
        tokens.ensure_admin(db, Settings(data_dir=settings.data_dir, admin_token=leaked))
    assert tokens.find(db, tokens.digest(leaked)) is None


def test_a_browser_must_prove_that_a_change_is_its_own(client, reader):
    cookie = client.post("/sign-in", data={"token": reader}).headers["set-cookie"].lower()
    assert "httponly" in cookie and "samesite=lax" in cookie
    csrf = client.get("/needs/read").json()["csrf"]
    assert client.post("/needs/read").status_code == 403
    assert client.post("/needs/read", data={"csrf": "é"}).status_code == 403
    assert (
        client.post("/needs/read", data={"csrf": csrf}, headers={"Sec-Fetch-Site": "cross-site"}).status_code
        == 403
    )
    assert client.post("/needs/read", data={"csrf": csrf}).status_code == 200
    assert client.post("/needs/read", headers={"X-CSRF-Token": csrf}).status_code == 200


def test_a_cookie_is_confined_to_https_behind_a_tls_proxy(web, reader):
    reply = web(public_url="https://isopter.example").post("/sign-in", data={"token": reader})
    assert "; Secure" in reply.headers["set-cookie"]


def test_a_copied_cookie_is_worthless_after_signing_out(client, reader):
    client.post("/sign-in", data={"token": reader})
    copied = {"Cookie": f"{access.COOKIE}={client.cookies[access.COOKIE]}"}
    client.post("/sign-out", data=client.get("/needs/read").json())
    assert client.get("/needs/read", headers=copied).status_code == 401


def test_a_session_expires(client, reader, monkeypatch):
    client.post("/sign-in", data={"token": reader})
    later = time.time() + access.SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert client.get("/needs/read").status_code == 401


def test_a_link_signs_in_once(web, sqlite, reader):
    link = f"/sign-in?code={access.one_time_code(sqlite, reader)}"
    first, second = guarded(web()), guarded(web())
    first.get(link), second.get(link)
    assert [client.get("/needs/read").status_code for client in (first, second)] == [200, 401]


def test_guessing_is_cut_off_without_locking_out_a_strong_token(client, sqlite, settings, reader):
    tokens.ensure_admin(sqlite, Settings(data_dir=settings.data_dir, admin_token="chosen"))
    # A client that keeps sending one stale token is not guessing.
    assert {client.get("/needs/read", headers=bearer("0")).status_code for _ in range(20)} == {401}
    guesses = [client.get("/needs/read", headers=bearer(n)).status_code for n in range(Guesses.LIMIT + 2)]
    assert guesses == [401] * Guesses.LIMIT + [429] * 2
    assert client.get("/needs/read", headers=bearer("chosen")).status_code == 429
    assert client.post("/sign-in", data={"token": "chosen"}).status_code == 429
    assert client.get("/needs/read", headers=bearer(reader)).status_code == 200
    assert len(audit.search(sqlite, audit.Filter(action="sign-in-failed"))) == Guesses.LIMIT


def test_a_read_is_in_the_log_by_the_time_it_is_answered(client, sqlite, reader):
    for count in range(1, 6):
        client.get("/needs/read", headers=bearer(reader))
        assert len(audit.search(sqlite, audit.Filter(actor="reader", patients=(A.id,)))) == count


def test_nothing_is_shown_if_the_read_cannot_be_logged(client, sqlite, reader):
    with sqlite.write() as connection:
        connection.exec_driver_sql("DROP TABLE audit")
    assert client.get("/needs/read", headers=bearer(reader)).status_code == 503


def test_entries_made_at_once_share_commits_and_none_is_lost(db):
    groups = []

    def commit(db, rows):
        groups.append(rows)
        return audit.commit(db, rows)

    async def write():
        log = GroupCommit(db, commit)
        await asyncio.gather(
            *(log.submit(audit.row("a", "read", [A.id], f"{n}\0\ud800")) for n in range(2500))
        )

    asyncio.run(write())
    assert len(groups) < 2500
    assert sorted(int(entry.detail.split()[0]) for entry in audit.export(db, audit.Filter())) == list(
        range(2500)
    )


def test_the_log_is_searched_by_actor_action_patient_and_time(db):
    record.commit(db, [arrival(report(patient=A))])
    audit.record(db, "one", "read", [A.id, B.id])
    audit.record(db, "two", "review", [B.id])
    soon = datetime.now(UTC) + timedelta(minutes=1)

    def actors(**wanted):
        return [entry.actor for entry in audit.search(db, audit.Filter(**wanted))]

    assert actors(until=soon) == actors(patients=audit.patient_ids(db, B.number)) == ["two", "one"]
    assert actors(actor="one") == actors(action="read") == actors(patients=(A.id,)) == ["one"]
    assert actors(since=soon) == actors(patients=()) == actors(patients=("%",)) == []


def test_an_export_keeps_text_as_text_and_is_itself_logged(sqlite, isopter):
    audit.record(sqlite, "=1+1", "read", [A.id], '@one, "two"\nthrée')
    exported = isopter("audit", "--format", "csv", "--action", "read").stdout
    [row] = csv.DictReader(io.StringIO(exported.lstrip("\ufeff")))
    assert (row["actor"], row["patients"], row["detail"]) == ("'=1+1", A.id, '\'@one, "two"\nthrée')
    entries = [json.loads(line) for line in isopter("audit", "--format", "json").stdout.splitlines()]
    assert [entry["action"] for entry in entries] == ["export-audit", "export-audit", "read"]
