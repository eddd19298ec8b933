import asyncio
import base64
import re
from datetime import UTC, date, datetime

import httpx
import pytest

from gateway.formats.fhir.terms import SYSTEMS
from gateway.record.facts import ExamReport, Merge, Status
from gateway.record.findings import Findings, Layer, as_tested
from gateway.record.identity import Person
from gateway.record.results import eye_id
from gateway.settings import Settings
from gateway.store import audit, record
from gateway.store.database import Database
from gateway.store.tokens import Scope
from gateway.web.fhir_api.providers import PROVIDERS, observation
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import Pattern
from ml.simulate.patients import Story
from tests.fhir.clinic import Clinic, extensions, found, pages, reports, someone
from tests.support.facts import at, report, review


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def full(request, tmp_path_factory):
    """Every story and a merged record, for tests that only read."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    settings = Settings(data_dir=tmp_path_factory.mktemp("full"), database_url=url)
    clinic = Clinic(Database.open(settings), settings)
    clinic.who = {story: clinic.admit(story, family=f"Ö{story.name.lower()}") for story in Story}
    clinic.retired = clinic.admit(Story.SINGLE_TEST, today=date(2020, 1, 1))
    clinic.tell(Merge(patient=clinic.retired, into=clinic.who[Story.STABLE]))
    clinic.client = clinic.http()
    clinic.every = {kind: found(clinic.client, f"/fhir/{kind}?_count=500") for kind in PROVIDERS}
    yield clinic
    clinic.db.close()


def ids(resources):
    return [resource["id"] for resource in resources]


def model(risk):
    return risk["method"]["coding"][0]["code"]


def chance(risk):
    return risk.get("prediction", [{}])[0].get("probabilityDecimal", -1)


def level(risk):
    return risk["prediction"][0]["qualitativeRisk"]["coding"][0]["code"] if "prediction" in risk else None


def flags(risk):
    return [flag["code"]["code"] for flag in extensions(risk, "flag")]


def number(resource):
    return resource["subject"]["identifier"]["value"]


def test_a_risk_assessment_keeps_the_contract(full):
    who = full.who[Story.HOMONYMOUS]
    stored = full.result(eye_id(who.id, Eye.OS)).result.assessment
    risks = {
        model(r): r
        for r in found(full.client, f"/fhir/RiskAssessment?patient.identifier={who.number}&eye=OS")
    }
    assert risks.keys() == {"progression", "rapid-worsening", "central-field"}
    assert chance(risks["rapid-worsening"]) == pytest.approx(100 * stored.rapid_worsening.probability)
    assert extensions(risks["progression"], "md-rate")[0]["interval"]["low"]["value"] == stored.md_rate.low
    assert risks["central-field"]["status"] == "preliminary"
    left = found(full.client, f"/fhir/Observation?patient={who.id}&eye=OS")
    for risk in risks.values():
        assert [e["valueCode"] for e in risk["extension"] if e["url"].endswith("/eye")] == ["OS"]
        assert {basis["reference"] for basis in risk["basis"]} == {f"Observation/{id}" for id in ids(left)}
        assert risk["occurrenceDateTime"] == str(stored.last_test)
        assert {flag.text for flag in stored.flags} <= {note["text"] for note in risk.get("note", [])}
        assert risk["meta"]["security"][0]["code"] == "AIAST"
        assert (
            full.client.get(f"/fhir/{risk['performer']['reference']}").json()["version"][0]["value"]
            == stored.bundle
        )


def test_a_left_eyes_points_are_placed_as_tested(full):
    who = full.who[Story.RAPID]
    risk = full.client.get(f"/fhir/RiskAssessment/{who.id}-os-progression").json()
    points = extensions(risk, "forecast-field")[0]
    values = dict(zip(points["places"].split(), points["estimate"].split(), strict=True))
    assert [place for place, value in values.items() if value == "NaN"] == ["-15,3", "-15,-3"]

    sent = next(r.exam for r in reports(who, Story.RAPID) if r.exam.eye is Eye.OS and r.exam.pattern)
    field = found(full.client, f"/fhir/Observation?patient={who.id}&eye=OS&code=28629-4")[0]
    shown = {
        (place["x"], place["y"]): -1 if "comparator" in c["valueQuantity"] else c["valueQuantity"]["value"]
        for c in field["component"]
        for place in extensions(c, "point")
    }
    measured = zip(as_tested(Pattern.P24_2, Eye.OS), getattr(sent, Layer.SENSITIVITY), strict=True)
    assert shown == {place: value for place, value in measured if value is not None}
    assert field["bodySite"]["coding"][0]["code"] == "8966001"


def test_a_model_with_no_inputs_gives_the_reason_and_no_probability(full):
    risk = full.client.get(f"/fhir/RiskAssessment/{full.who[Story.MD_ONLY].id}-od-central-field").json()
    assert (chance(risk), level(risk)) == (-1, "indeterminate")
    assert "MD alone" in risk["prediction"][0]["rationale"]


def test_a_merged_record_is_in_error_and_shows_no_numbers(full):
    risks = found(full.client, f"/fhir/RiskAssessment?patient=Patient/{full.retired.id}")
    assert [(r["status"], chance(r), len(r["extension"])) for r in risks] == [("entered-in-error", -1, 1)] * 6
    patient = full.client.get(f"/fhir/Patient/{full.retired.id}").json()
    assert patient["link"][0]["other"]["reference"] == f"Patient/{full.who[Story.STABLE].id}"


def test_each_search_finds_what_a_filter_over_everything_does(full):
    one, two = full.who[Story.RAPID], full.who[Story.STABLE]
    risks = full.every["RiskAssessment"]
    middle = sorted(map(chance, risks))[len(risks) // 2]
    moment = sorted(r["meta"]["lastUpdated"] for r in risks)[len(risks) // 2].replace("+00:00", "Z")
    day = sorted(r["occurrenceDateTime"] for r in risks)[len(risks) // 2]
    system = "https://isopter.example/fhir/sid/HOSPITAL"

    def updated(resource):
        return resource["meta"]["lastUpdated"].replace("+00:00", "Z")

    def year(resource):
        return resource["effectiveDateTime"][:4]

    searches = {
        "RiskAssessment?method=rapid-worsening,central-field": lambda r: model(r) != "progression",
        "RiskAssessment?method:not=progression&eye=os": lambda r: re.search("-os-[^p]", r["id"]),
        f"RiskAssessment?patient.identifier={one.number},{system}|{two.number}": lambda r: (
            number(r) in (one.number, two.number)
        ),
        f"RiskAssessment?subject:Patient.identifier=hospital|{one.number}": lambda r: number(r) == one.number,
        f"RiskAssessment?subject=http://testserver/fhir/Patient/{one.id}": lambda r: number(r) == one.number,
        f"RiskAssessment?probability=gt{middle}": lambda r: chance(r) > middle,
        f"RiskAssessment?probability=ge{middle}&probability=lt99": lambda r: middle <= chance(r) < 99,
        f"RiskAssessment?probability=le{middle}": lambda r: 0 <= chance(r) <= middle,
        "RiskAssessment?risk=high,moderate": lambda r: level(r) in ("high", "moderate"),
        "RiskAssessment?risk=indeterminate": lambda r: level(r) == "indeterminate",
        "RiskAssessment?flag=at-floor,progression": lambda r: {"at-floor", "progression"} & {*flags(r)},
        "RiskAssessment?flag:not=too-few-tests": lambda r: "too-few-tests" not in flags(r),
        "RiskAssessment?status=preliminary": lambda r: r["status"] == "preliminary",
        "RiskAssessment?status:not=entered-in-error": lambda r: r["status"] != "entered-in-error",
        f"RiskAssessment?date=lt{day}": lambda r: r["occurrenceDateTime"] < day,
        f"RiskAssessment?_lastUpdated=gt{moment}": lambda r: updated(r) > moment,
        f"RiskAssessment?_id={risks[4]['id']},{risks[8]['id']}": lambda r: r in (risks[4], risks[8]),
        f"RiskAssessment?performer={risks[0]['performer']['reference']}&eye=OD": lambda r: "-od-" in r["id"],
        f"Observation?patient.identifier={two.number}": lambda r: number(r) == two.number,
        f"Observation?date={date.today().year - 2}&eye=OD": lambda r: (
            year(r) == str(date.today().year - 2) and "Right" in r["bodySite"]["text"]
        ),
        "Observation?code=http://loinc.org|86291-2": lambda r: r["code"]["text"] == "OCT",
        f"Observation?_lastUpdated=gt{moment}": lambda r: updated(r) > moment,
        f"Patient?identifier={system}|{one.number}": lambda r: r["id"] == one.id,
        "Patient?name=öra": lambda r: r["id"] == one.id,
        "Patient?family=ORA&given=pat": lambda r: r["id"] == one.id,
        "Patient?name=o\u0308ra," + ",".join(f"zz.{n}" for n in range(190)): lambda r: r["id"] == one.id,
        f"RiskAssessment?performer:Device={risks[0]['performer']['reference']}&eye=OS": lambda r: (
            "-os-" in r["id"]
        ),
        "RiskAssessment?eye=OD&flag=" + ",".join([f"{SYSTEMS}/flag|"] * 150): lambda r: (
            "-od-" in r["id"] and flags(r)
        ),
        "Patient?gender:not=female&active=true": lambda r: r["gender"] != "female" and r["active"],
        "Patient?birthdate=lt1960": lambda r: r["birthDate"] < "1960",
        "Task?eye=OD&status=requested": lambda r: "-od-" in r["id"] and r["status"] == "requested",
        f"Task?focus={(focus := full.every['Task'][0]['focus'])['reference']}": lambda r: r["focus"] == focus,
        f"Provenance?target=RiskAssessment/{one.id}-od-progression": lambda r: f"{one.id}-od" in r["id"],
    }  # fmt: skip
    for search, wanted in searches.items():
        every = full.every[search.partition("?")[0]]
        expected = ids(filter(wanted, every))
        assert 0 < len(expected) < len(every), search
        assert sorted(ids(found(full.client, f"/fhir/{search}&_count=37"))) == sorted(expected), search
        assert full.client.get(f"/fhir/{search}&_summary=count").json()["total"] == len(expected), search


@pytest.mark.parametrize(
    ("search", "key", "descending"),
    [
        ("RiskAssessment?_sort=-probability", chance, True),
        ("RiskAssessment?_sort=probability", chance, False),
        ("RiskAssessment?_sort=-date", lambda r: r["occurrenceDateTime"], True),
        ("RiskAssessment?_sort=date,-probability", lambda r: (r["occurrenceDateTime"], -chance(r)), False),
        ("RiskAssessment?_sort=_lastUpdated", lambda r: r["meta"]["lastUpdated"], False),
        ("Observation?_sort=-date", lambda r: r["effectiveDateTime"][:10], True),
        ("Patient?_sort=-birthdate", lambda r: r["birthDate"], True),
        ("Patient?_sort=_lastUpdated", lambda r: r["meta"]["lastUpdated"], False),
    ],
)
def test_pages_give_each_resource_once_and_in_order(full, search, key, descending):
    every = full.every[search.partition("?")[0]]
    paged = found(full.client, f"/fhir/{search}&_count={len(every) // 15 + 1}")
    assert sorted(ids(paged)) == sorted(ids(every))
    assert list(map(key, paged)) == sorted(map(key, every), reverse=descending)


@pytest.mark.parametrize("sign", ["", "-"])
def test_a_few_patients_results_sort_by_probability_with_the_absent_lowest(full, sign):
    few = f"/fhir/RiskAssessment?patient={full.who[Story.MD_ONLY].id},{full.who[Story.RAPID].id}"
    expected = sorted(map(chance, found(full.client, few)), reverse=bool(sign))
    assert -1 in expected
    assert list(map(chance, found(full.client, f"{few}&_sort={sign}probability&_count=1"))) == expected


@pytest.mark.parametrize("order", ["date", "-date"])
def test_a_long_search_for_exams_goes_on_from_where_it_was_cut_short(full, monkeypatch, order):
    whole = ids(found(full.client, f"/fhir/Observation?code=86291-2&_sort={order}&_count=500"))
    monkeypatch.setattr(observation, "MOST_VISITS", 7)
    short = list(pages(full.client, f"/fhir/Observation?code=86291-2&_sort={order}&_count=500"))
    assert len(short) > 5
    assert [entry["resource"]["id"] for page in short for entry in page.get("entry", [])] == whole
    assert full.client.get("/fhir/Observation?_summary=count").json()["issue"][0]["code"] == "too-costly"


def test_reads_made_at_once_each_get_their_own_resource(full):
    wanted = [one for every in full.every.values() for one in every[:8] * 2]
    urls = [f"/fhir/{one['resourceType']}/{one['id']}" for one in wanted] + ["/fhir/Task/p1-od-review"]

    async def read_all():
        transport, token = httpx.ASGITransport(full.client.app), dict(full.client.headers)
        async with httpx.AsyncClient(
            transport=transport, base_url="http://testserver", headers=token
        ) as http:
            await http.get(urls[0])
            return await asyncio.gather(*map(http.get, urls))

    *replies, missing = asyncio.run(read_all())
    assert ([reply.json() for reply in replies], missing.status_code) == (wanted, 404)


def test_a_search_can_bring_its_patients_and_be_sent_as_a_form(full):
    who = full.who[Story.RAPID]
    form = {"patient.identifier": who.number, "_include": "RiskAssessment:subject:Patient"}
    page = full.client.post("/fhir/RiskAssessment/_search?method=progression", data=form).json()
    assert [entry["search"]["mode"] for entry in page["entry"]] == ["match", "match", "include"]
    assert (page["total"], page["entry"][2]["resource"]["id"]) == (2, who.id)


def cursor(text):
    return "_cursor=" + base64.urlsafe_b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    ("url", "status", "says"),
    [
        ("RiskAssessment?patinet=1", 400, "patinet is not a parameter"),
        ("RiskAssessment?patient=", 400, "patient takes a value"),
        ("RiskAssessment?patient.identifier=1,", 400, "takes a value"),
        ("RiskAssessment?patient.identifier=|", 400, "system|code"),
        ("RiskAssessment?patient.identifier=%00", 400, "printable"),
        ("RiskAssessment?patient:missing=true", 400, "not a parameter"),
        ("RiskAssessment?patient:Group=1", 400, "not a parameter"),
        ("RiskAssessment?_include=RiskAssessment:patient:Group", 400, "RiskAssessment:patient:Patient"),
        ("Patient?name=" + "a" * 101, 400, "at most 100"),
        ("RiskAssessment?_sort=_lastUpdated&" + cursor('["0001-01-01T00:00:00+09:00","a","b"]'), 400, "next"),
        ("RiskAssessment/-progression/_history", 404, "No RiskAssessment"),
        ("RiskAssessment?date:not=2024", 400, "not a parameter"),
        ("RiskAssessment?method=rapid_worsening", 400, "rapid-worsening"),
        ("RiskAssessment?probability=gt30%25", 400, "a number"),
        ("RiskAssessment?date=03/12/2024", 400, "a date"),
        ("RiskAssessment?_lastUpdated=lt0001", 400, "a date"),
        ("RiskAssessment?_sort=risk", 400, "probability"),
        ("RiskAssessment?_count=-1", 400, "whole number"),
        ("RiskAssessment?_cursor=%E2%98%83", 400, "next link"),
        ("RiskAssessment?" + cursor('["\\u0000","b"]'), 400, "next link"),
        ("RiskAssessment?_sort=date&" + cursor('["a","b"]'), 400, "next link"),
        (
            "RiskAssessment/_history?" + cursor('["2024-01-01T00:00:00Z","a",99999999999999999999,"b"]'),
            400,
            "next link",
        ),
        ("RiskAssessment?_id=" + ",".join("a" * 201), 400, "at most 200"),
        ("RiskAssessment?_format=xml", 406, "JSON"),
        ("RiskAssessment/nothing", 404, "No RiskAssessment"),
        ("RiskAssessment/%00-progression/_history", 404, "No RiskAssessment"),
        (f"Observation/p{20 * '0'}-{20 * '0'}", 404, "No Observation"),
        ("Encounter", 404, "RiskAssessment"),
        ("a/b/c/d/e", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_request_that_cannot_be_answered_as_asked_is_refused_with_the_cause(full, url, status, says):
    reply = full.client.get(f"/fhir/{url}")
    assert (reply.status_code, reply.json()["resourceType"]) == (status, "OperationOutcome")
    assert says in reply.json()["issue"][0]["diagnostics"]


@pytest.mark.parametrize(
    "search", ["patient=Group/1", "patient.identifier=other|", "patient=https://elsewhere.example/Patient/1"]
)
@pytest.mark.parametrize("kind", ["RiskAssessment", "Observation"])
def test_a_search_for_someone_elsewhere_finds_nothing(full, kind, search):
    assert full.client.get(f"/fhir/{kind}?{search}").json()["total"] == 0


def test_only_the_capability_statement_is_open(full):
    stranger = {"Authorization": ""}
    assert full.client.get("/fhir/metadata", headers=stranger).json()["fhirVersion"] == "4.0.1"
    sender = full.http(Scope.SEND)
    for url in "Patient", "Patient/_history", f"Patient/{full.retired.id}", "RiskAssessment/x/_history/1":
        refused = full.client.get(f"/fhir/{url}", headers=stranger)
        assert (refused.status_code, refused.json()["issue"][0]["code"]) == (401, "login")
        assert refused.headers["WWW-Authenticate"] == "Bearer"
        assert sender.get(f"/fhir/{url}").json()["issue"][0]["code"] == "forbidden"
    assert sender.post("/fhir/Patient/_search").status_code == 403


def test_each_read_is_audited_without_the_patients_number(full):
    who = full.who[Story.ADVANCED]
    before = datetime.now(UTC)
    full.client.get(f"/fhir/Observation?patient.identifier={who.number}")
    full.client.get(f"/fhir/Patient/{who.id}")
    full.client.get(f"/fhir/RiskAssessment/{who.id}-od-progression/_history")
    entries = audit.search(full.db, audit.Filter(patients=(who.id,), since=before), 10, None)
    assert [entry.action for entry in entries] == ["fhir-history", "fhir-read", "fhir-search"]
    assert who.number not in repr(entries)


def test_a_new_exam_makes_a_new_version_under_the_same_id(clinic):
    who, http = someone(), clinic.http()
    url = f"/fhir/RiskAssessment/{who.id}-od-progression"
    for year in 2020, 2021, 2022:
        clinic.tell(report(str(year), patient=who, day=date(year, 1, 1)))
    newest = http.get(url)
    assert (newest.headers["ETag"], len(newest.json()["basis"])) == ('W/"3"', 3)
    assert http.get(url, headers={"If-None-Match": 'W/"3"'}).status_code == 304
    assert http.get(url, headers={"If-None-Match": "*"}).status_code == 304
    assert http.get(f"/fhir/RiskAssessment/{who.id}-od/_history").status_code == 404
    assert http.get(url, headers={"If-None-Match": 'W/"2"'}).status_code == 200
    history = found(http, f"{url}/_history?_count=2")
    assert [len(version["basis"]) for version in history] == [3, 2, 1]
    assert http.get(f"{url}/_history/1").json() == history[2]
    assert http.get(f"{url}/_history/4").status_code == 404
    since = history[1]["meta"]["lastUpdated"]
    everything = found(http, f"/fhir/RiskAssessment/_history?_count=4&_since={since}")
    assert [version["meta"]["versionId"] for version in everything] == ["3"] * 3 + ["2"] * 3
    targets = http.get(f"/fhir/Provenance/{who.id}-od-provenance/_history/2").json()["target"]
    assert http.get(f"/fhir/{targets[0]['reference']}").json() == history[1]


def test_paging_loses_nothing_while_results_arrive(clinic):
    clinic.tell(*(report(patient=someone()) for _ in range(6)))
    http = clinic.http()
    before, seen = ids(found(http, "/fhir/RiskAssessment")), []
    for page in pages(http, "/fhir/RiskAssessment?_count=7"):
        seen += [entry["resource"]["id"] for entry in page["entry"]]
        clinic.tell(report(patient=someone()))
    assert set(before) <= set(seen) and len(seen) == len(set(seen))


def test_any_name_can_be_searched_for_and_can_end_a_page(clinic):
    families = ["de\N{NO-BREAK SPACE}Vries", "Mu\u0308ller", "MÜLLER", "Miller", "O'Neill (2)", "Ёлкин", "김"]
    for family in families:
        clinic.tell(report(patient=someone(), person=Person(family, "Patient")))
    http = clinic.http()

    def named(search):
        return sorted(one["name"][0]["family"] for one in found(http, f"/fhir/Patient?{search}"))

    assert named("_sort=family&_count=1") == sorted(families)
    assert named("family=muller") == named("name=Müll") == sorted(families[1:3])
    assert named("given=muller") == named("family=uller") == named("family=M.ller") == []
    for family in families[0], *families[3:]:
        assert named(f"family={family.lower()}") == [family]


def test_a_corrected_exam_is_found_under_its_new_date_alone(clinic):
    who, http = someone(), clinic.http()
    first = ExamReport(
        patient=who, at=at(0), key="K", exam=Exam(Eye.OD, date(2020, 1, 2), values={"iop": 20.0})
    )
    moved = Findings(day=date(2020, 2, 1))
    clinic.tell(first, ExamReport(patient=who, at=at(1), key="K", status=Status.CORRECTED, patch=moved))
    assert [(o["effectiveDateTime"], o["status"]) for o in found(http, "/fhir/Observation")] == [
        ("2020-02-01", "corrected")
    ]
    assert not found(http, "/fhir/Observation?date=2020-01")


def test_a_review_closes_the_task(clinic):
    who, http = clinic.admit(Story.HOMONYMOUS), clinic.http()
    url = f"/fhir/Task/{who.id}-od-review"
    assert [http.get(url).json()[key] for key in ("status", "priority")] == ["requested", "urgent"]
    seen = clinic.result(eye_id(who.id, Eye.OD)).result
    record.decide(clinic.db, review(seen, agrees=False, note="Old stroke"))
    clinic.assess()
    task = http.get(url).json()
    assert (task["status"], task["note"][0]["text"]) == ("completed", "Old stroke")
    assert task["businessStatus"]["coding"][0]["code"] == "disagreed"
