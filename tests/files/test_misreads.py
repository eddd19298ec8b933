"""A field is read rightly or held, and alike by every route. Each test sends one exam by several."""

import json
import random
from datetime import date
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from gateway.formats.hl7 import drafting
from gateway.formats.hl7.message import parse
from gateway.ingest.files import Files
from gateway.record.chart import fold
from gateway.record.findings import as_tested, reading_order
from gateway.settings import Settings
from isopter.cli import app
from ml.clinical.exams import Exam, Eye, Operation, Strategy
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.norms import normal
from ml.selection import select
from tests.hl7 import messages as hl7
from tests.support import fhir_input as fhir
from tests.support.opv import code, encoded, item, opv

DAY = date(2024, 3, 12)
WORDED = ["table", "hl7", "fhir"]
ROUTES = [*WORDED, "dicom"]


def field(pattern=Pattern.P24_2, loss=0.0, upper_loss=0.0, seed=0):
    """The sensitivities and total deviations of an eye with a dark blind spot."""
    chance = random.Random(seed)
    sensitivity, deviation = [], []
    for index, (healthy, (_, y)) in enumerate(zip(normal(pattern, 60), GRIDS[pattern], strict=True)):
        lost = round(chance.gauss(0, 1) - loss - upper_loss * (y > 0))
        blind = index in BLIND_SPOT[pattern]
        sensitivity.append(0.0 if blind else max(float(round(healthy) + lost), 0.0))
        deviation.append(None if blind else sensitivity[-1] - round(healthy))
    return tuple(sensitivity), tuple(deviation)


def table(eye="OD", s=(), td=(), device="", **said):
    cells = {"patient_id": 100234, "eye": eye, "date": DAY, "age": 60, "device": device} | said
    for prefix, points in ("s", s), ("td", td):
        cells |= {f"{prefix}{n}": "" if value is None else value for n, value in enumerate(points, 1)}
    return ",".join(cells) + "\n" + ",".join(map(str, cells.values())) + "\n"


def placed(eye, s, td):
    grid = next((p for p in Pattern if len(GRIDS[p]) == len(s or td)), None)
    for name, points in ("SENS", s), ("TD", td):
        places = as_tested(grid, Eye(eye)) if points else ()
        yield from ((name, *at, value) for at, value in zip(places, points, strict=True) if value is not None)


def oru(eye="OD", s=(), td=(), device="", more=(), **said):
    results = [
        hl7.obx(f"{name.upper()}^^99ISO", value, kind="ST", f18=device) for name, value in said.items()
    ]
    results += [hl7.obx(f"{name}^^99ISO", v, f4=f"{x},{y}") for name, x, y, v in placed(eye, s, td)]
    return hl7.oru(hl7.eye(eye), *results, *more)


def observation(eye="OD", s=(), td=(), device="", more=(), **said):
    parts = [{"code": fhir.coded(fhir.OURS, name.upper()), "valueString": str(v)} for name, v in said.items()]
    for name, x, y, value in placed(eye, s, td):
        place = fhir.point(x, y, 0)["extension"]
        parts.append({"extension": place, "code": fhir.coded(fhir.OURS, name), "valueString": str(value)})
    named = {"display": device} if device else None
    return json.dumps(fhir.field(eye=eye, component=[*parts, *more], device=named))


def dicom(eye="OD", s=(), td=(), device="", pattern="24-2", md=None, max_luminance=None, **changes):
    values = {} if md is None else {"md": md}
    exam = Exam(Eye(eye), DAY, None, values, Pattern(pattern), s, td or None)
    if acuity := changes.pop("acuity_logmar", None):
        measured = item(VisualAcuityMeasurementSequence=[item(DecimalVisualAcuity=acuity)])
        changes[f"OphthalmicPatientClinicalInformation{Eye(eye).side.title()}EyeSequence"] = [measured]
    candelas = max_luminance and max_luminance / 3.14159265
    return encoded(opv(exam, **{"Manufacturer": device, "MaximumStimulusLuminance": candelas} | changes))


WRITERS = {
    "table": (table, "csv"),
    "hl7": (oru, "hl7"),
    "fhir": (observation, "json"),
    "dicom": (dicom, "dcm"),
}


class Site:
    def __init__(self, folder):
        self.folder, self.settings = folder, {}

    def load(self, route, *bodies):
        paths = [self.folder / f"{number}.{WRITERS[route][1]}" for number in range(len(bodies))]
        for path, body in zip(paths, bodies, strict=True):
            path.write_bytes(body.encode() if isinstance(body, str) else body)
        self.failures = []
        files = Files(Settings(**self.settings), fail=self.failures.append, notify=print)
        arrivals = [arrival for found in files.find(paths) for arrival in files.arrivals(*found)]
        self.charts = list(fold(fact for arrival in arrivals for fact in arrival.reading.facts).values())
        return [entry.exam for chart in self.charts for entry in chart.exams]

    def read(self, route, **said):
        exams = self.load(route, WRITERS[route][0](**said))
        assert self.failures == []
        (exam,) = exams
        return exam

    def held(self, route, **said):
        assert self.load(route, WRITERS[route][0](**said)) == []
        assert self.charts[0].incomplete
        return self.failures[0]

    def map(self, rules):
        (self.folder / "mapping.yaml").write_text(f"sender: {{}}\n{rules}")
        self.settings = {"mappings_dir": self.folder / "mapping.yaml"}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_every_route_agrees_on_deviations_acuities_signs_and_scales(site):
    sensitivity, deviation = field(Pattern.G1, loss=3, upper_loss=6)
    # As an Octopus with a brighter stimulus writes it: defects, with 0 in the blind spot.
    sent = {
        "eye": "OS",
        "device": "Octopus 900",
        "pattern": "G1",
        "max_luminance": 10_000,
        "s": tuple(value and value + 3.98 for value in sensitivity),
        "td": tuple(-(value or 0) for value in deviation),
        "md": 5.9,
    }
    for route in ROUTES:
        exam = site.read(route, **sent, acuity_logmar=0.5 if route == "dicom" else "6/12")
        assert exam.values == {"md": -5.9, "acuity_logmar": 0.3}, route
        assert exam.total_deviation == deviation, route
        assert exam.sensitivity == tuple(value or -1 for value in sensitivity), route


@pytest.mark.parametrize("route", WORDED)
def test_a_deviation_that_was_not_seen_is_severe_loss(site, route):
    found = site.read(route, td=[-1] * 27 + ["<0"] * 27).total_deviation
    assert (found[0], found[25], found[34]) == (-1, None, None)
    assert all(-34 <= value <= -25 for value in found[27:] if value is not None)


def test_so_is_one_below_the_range_of_a_fhir_series(site):
    series = {"origin": {"value": 0}, "period": 1, "dimensions": 1, "data": " ".join(["0"] * 27 + ["L"] * 27)}
    exam = site.read("fhir", more=[{"code": fhir.coded(fhir.OURS, "TD"), "valueSampledData": series}])
    assert exam.total_deviation[-1] <= -25


def test_a_senders_code_for_not_seen_does_not_swallow_a_mild_deviation(site):
    site.map('points: {not_seen: ["-1", "NS"]}')
    assert site.read("hl7", td=[-1, "NS", *[0] * 52]).total_deviation[:2] == (-1, -27)


def octopus_table(mds, title="md"):
    rows = [f"9,OD,{2015 + year}-03-01,Octopus 900,G1,{md}" for year, md in enumerate(mds)]
    return "\n".join([f"patient_id,eye,date,device,pattern,{title}", *rows])


def test_a_table_of_mean_defects_is_held_whole_until_it_says_so(site):
    defects = [0.4, 1.3, 2.5, 3.4, 5.8]
    assert site.load("table", octopus_table(defects)) == []
    assert "mean_defect" in site.failures[0]
    exams = site.load("table", octopus_table([-0.5, 0, *defects], "Mean defect"))
    assert [exam.values["md"] for exam in exams] == [0.5, 0, *(-md for md in defects)]


def test_an_octopus_table_that_is_negative_for_loss_is_read_as_it_is(site):
    mds = [1.2, 0.4, -1.3, -5.8]
    assert [exam.values["md"] for exam in site.load("table", octopus_table(mds))] == mds


@pytest.mark.parametrize("route", WORDED)
def test_an_octopus_md_too_good_to_be_a_deviation_is_held(site, route):
    assert "mean defect" in site.held(route, device="Octopus 900", md=8.4)


def test_a_local_code_from_an_octopus_needs_its_scale_and_the_draft_proposes_one(site):
    sent = {"more": [hl7.obx("MD^MD^L", 0.4, "dB", f18="Octopus 900")]}
    site.map("codes: {MD: md}")
    assert "mean defect" in site.held("hl7", **sent)
    for scale in 1, -1:
        site.map(f"codes: {{MD: {{is: md, scale: {scale}}}}}")
        assert site.read("hl7", **sent).values == {"md": 0.4 * scale}
    assert "{is: md, scale: -1}" in drafting.draft([parse(oru(**sent))])


@pytest.mark.parametrize("loss", [1, 2, 2.9, 3.1, 9])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_octopus_object_takes_its_sign_from_its_points(site, loss, sign):
    s, td = field(Pattern.G1, upper_loss=2 * loss)
    sent = tuple(value and sign * value for value in td)
    exam = site.read("dicom", pattern="G1", s=s, td=sent, md=-sign * loss)
    assert (exam.values, exam.total_deviation) == ({"md": -loss}, td)


def test_without_deviations_a_mild_md_is_as_the_standard_has_it_or_left_to_the_points(site):
    s, _ = field(Pattern.G1, loss=1)
    assert site.read("dicom", pattern="G1", s=s, md=-1).values == {"md": -1}
    assert site.read("dicom", pattern="G1", s=s, md=1).values == {}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("md", "loss", "cause"), [(5, 5, "sign"), (-1, 15, "one test"), (-20, 0, "one test")]
)
def test_an_md_that_its_points_contradict_is_held(site, route, md, loss, cause):
    assert cause in site.held(route, md=md, s=field(loss=loss)[0])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("pattern", "asb", "shift"),
    [("24-2", 1000, 10), ("24-2", 4800, 3.19), ("24-2", 10_000, 0), ("G1", 10_000, -3.98), ("G1", 4000, 0)],
)
def test_the_scale_follows_the_luminance(site, route, pattern, asb, shift):
    exam = site.read(route, pattern=pattern, max_luminance=asb, s=(20.0,) * len(GRIDS[pattern]))
    assert (exam.sensitivity[0], exam.values) == (pytest.approx(20 + shift), {})


def test_a_correction_is_put_on_the_scale_without_moving_the_other_points(site):
    first = oru(max_luminance=1000, s=(20.0,) * 54)
    point, luminance = hl7.obx(hl7.SENS, 10, f4="-9,21"), hl7.obx("MAX_LUMINANCE^^99ISO", 1000)
    (exam,) = site.load("hl7", first, hl7.oru(hl7.eye(), point, luminance, order=hl7.obr(f25="C")))
    assert exam.sensitivity[:2] == (20, 30)


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    "said",
    [
        *({"pattern": name} for name in ("24-2 SITA-SWAP", "SSW-24-2 Thr", "24-2 Size V", "24-2 FDT")),
        {"pattern": "24-2 blue-yellow", "strategy": "Full Threshold"},
        {"strategy": "Full Threshold size V"},
        {"pattern": "24-2", "device": "Humphrey Matrix"},
    ],
)
def test_a_test_on_another_scale_is_left_out_of_the_trend(site, route, said):
    assert site.read(route, md=-8, **said).pattern is Pattern.P24_2
    chosen = select(site.charts[0].history(Eye.OD))
    assert (chosen.fields, len(chosen.left_out)) == ([], 1)


@pytest.mark.parametrize("route", WORDED)
def test_a_remark_beside_the_pattern_changes_nothing(site, route):
    exam = site.read(route, md=-8, pattern="Central 24-2 SITA-Fast size III (repeat)")
    assert (exam.pattern, exam.strategy, exam.values) == (Pattern.P24_2, Strategy.SITA_FAST, {"md": -8})


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ({"strategy": "Rarebit"}, "not a known test strategy"),
        ({"pattern": "24-2 and 10-2"}, "more than one pattern"),
        ({"stimulus_size": "III red"}, "not a white stimulus"),
    ],
)
def test_a_test_that_cannot_be_told_is_held(site, route, said, cause):
    assert cause in site.held(route, md=-8, **said)


def test_an_orders_title_gives_the_stimulus_size(site):
    (exam,) = site.load("hl7", hl7.oru(order=hl7.obr(f4="VF5^Visual field 24-2 size V^L")))
    assert exam.values["stimulus_size"] == 5


@pytest.mark.parametrize(
    ("title", "stated", "strategy"),
    [
        ("Visual field SWAP", "Full Threshold", Strategy.SWAP),
        ("Visual field SWAP", "SITA Fast", Strategy.SITA_FAST),
        ("Visual field, Blue clinic", "Full Threshold", Strategy.FULL_THRESHOLD),
    ],
)
def test_a_title_may_give_the_colour_that_a_strategy_leaves_open(site, title, stated, strategy):
    results = hl7.eye(), hl7.md(), hl7.obx("STRATEGY^^99ISO", stated, kind="ST")
    titled = fhir.field(code=fhir.coded(fhir.LOINC, "28629-4", text=title), method={"text": stated})
    for route, body in (
        ("hl7", hl7.oru(*results, order=hl7.obr(f4=f"VF^{title}"))),
        ("fhir", json.dumps(titled)),
    ):
        assert [exam.strategy for exam in site.load(route, body)] == [strategy]


def unread(route, title, text):
    """A value under a name that Isopter does not read."""
    if route == "table":
        return {title: text}
    local = {"code": {"text": title}, "valueString": text}
    return {"more": [local if route == "fhir" else hl7.obx(f"X1^{title}^L", text, kind="ST")]}


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Programme", "10-2"),
        ("Extra", "HVF 10-2"),
        ("Test type", "SWAP"),
        ("Stimulus colour", "Blue"),
        ("Target size", "V"),
        ("False positive errors", "41"),
        ("Reliability", "Low"),
    ],
)
def test_what_is_not_read_holds_a_field_that_it_may_change(site, route, title, text):
    assert "not" in site.held(route, md=-4, **unread(route, title, text))


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Comment", "Do a 10-2 with size V next"),
        ("Test type", "24-2 threshold"),
        ("Pupil", "10.2"),
        ("Booked", "2023-10-2"),
        ("Source", "Screening"),
        ("Group", "G1"),
        ("Iris colour", "Blue"),
        ("Reliability", "Good"),
    ],
)
def test_remarks_and_what_agrees_do_not(site, route, title, text):
    assert site.read(route, md=-4, **unread(route, title, text)).values == {"md": -4}


def test_a_reports_member_with_a_local_code_holds_its_field(site):
    local = fhir.piece("fp", 41, id="b", code={"text": "False positive errors"})
    members = fhir.piece("md", -4, id="a"), local
    site.load("fhir", json.dumps(fhir.bundle(fhir.report(*members), *members)))
    assert "false positives" in site.failures[0]
    assert site.charts[0].incomplete


def test_a_column_of_field_sizes_is_the_pattern(site):
    exam = site.read("table", md=-4, field_size="10-2", false_pos="41%")
    assert (exam.pattern, exam.values["false_positive_pct"]) == (Pattern.P10_2, 41)


def as_printed(points, pattern=Pattern.P24_2):
    by_place = dict(zip(as_tested(pattern, Eye.OS), points, strict=True))
    return [by_place[place] for place in reading_order(pattern, Eye.OS)]


def test_points_in_the_other_eyes_order_are_held(site):
    s, td = field(upper_loss=10)
    assert "blind spot" in site.held("table", eye="OS", s=as_printed(s))
    assert "blind spot" in site.held("table", eye="OS", td=as_printed(td))
    listed = " ".join(map(str, as_printed(s)))
    assert "blind spot" in site.held("hl7", more=[hl7.obx(hl7.SENS, listed, kind="ST")])
    series = {"origin": {"value": 0}, "period": 1, "dimensions": 1, "data": listed}
    grid = {"code": fhir.coded(fhir.OURS, "SENS"), "valueSampledData": series}
    assert "blind spot" in site.held("fhir", more=[grid])
    assert site.read("fhir", eye="OS", more=[grid]).sensitivity == s


def test_a_stated_blind_spot_vouches_for_the_order(site):
    points = as_printed(field()[0])
    assert site.read("table", eye="OS", s=points, blind_spot_x=-15).sensitivity == tuple(points)


def test_a_tables_clear_rows_show_the_order_of_its_others(site):
    s, _ = field()
    header, clear = table("OS", as_printed(s)).splitlines()
    unclear = table("OS", as_printed(field(loss=15)[0]), date="2023-01-01").splitlines()[1]
    right = table("OD", s).splitlines()[1]
    exams = site.load("table", "\n".join([header, clear, unclear, right]))
    assert ([exam.eye for exam in exams], len(site.failures)) == ([Eye.OD], 2)


@pytest.mark.parametrize("spot", [0.0, None, 25.0])
def test_a_24_2c_with_its_extra_points_last_is_held(site, spot):
    grid = GRIDS[Pattern.P24_2C]
    s = [value if value else spot for value in field(Pattern.P24_2C, upper_loss=20)[0]]
    assert site.read("table", s=s).sensitivity == tuple(s)
    last = [s[grid.index(at)] for at in sorted(grid, key=lambda at: at not in GRIDS[Pattern.P24_2])]
    assert "extra points" in site.held("table", s=last)


def test_a_uid_that_is_used_again_keeps_both_exams_and_a_resend_keeps_one(site):
    def sent(created, day, **said):
        stamp = {"InstanceCreationDate": created, "InstanceCreationTime": "120000", "StudyDate": day}
        return dicom(SOPInstanceUID="1.2.3", **stamp, **said)

    first = sent("20230101", "20230101", s=field()[0])
    (alone,) = site.load("dicom", first)
    for other in {"pattern": "30-2", "s": field(Pattern.P30_2)[0]}, {"s": field(loss=3)[0]}:
        earlier, later = site.load("dicom", first, sent("20240601", "20240601", **other))
        assert earlier == alone and later.id != alone.id
    redated = sent("20240601", "20230102", s=field()[0])
    assert site.load("dicom", first, redated) == [replace(alone, day=date(2023, 1, 2))]


def test_the_device_is_the_perimeter_and_not_the_station_that_wrote_the_object(site):
    purpose = [code("109101", meaning="Acquisition Equipment")]
    perimeter = item(
        Manufacturer="Zeiss", ManufacturerModelName="HFA 3", PurposeOfReferenceCodeSequence=purpose
    )
    assert (
        site.read("dicom", s=field()[0], device="FORUM", ContributingEquipmentSequence=[perimeter]).device
        == "Zeiss HFA 3"
    )


@pytest.mark.parametrize(
    ("coded", "strategy"),
    [
        ("111837", Strategy.SCREENING),
        ("111820", Strategy.FULL_THRESHOLD),
        ("111831", Strategy.OTHER_THRESHOLD),
    ],
)
def test_the_standards_strategies_are_known(site, coded, strategy):
    protocol = [code("111814"), code(coded)]
    assert site.read("dicom", s=field()[0], PerformedProtocolCodeSequence=protocol).strategy is strategy
    assert site.read("hl7", md=-1, strategy=f"{coded}^^DCM").strategy is strategy


def test_a_g_test_is_read_without_its_peripheral_points(site):
    s, _ = field(Pattern.G1)
    assert site.read("hl7", pattern="G", s=s, more=[hl7.obx(hl7.SENS, 12, f4="44,-12")]).sensitivity == s


@pytest.mark.parametrize(
    ("procedure", "expected"),
    [
        (("66170", "Knee arthroscopy", "L"), []),
        (("66170", "", "C4"), [Operation.GLAUCOMA]),
        (("1", "Right eye SLT", "L"), [Operation.GLAUCOMA]),
        (("1", "SLT", "L"), [Operation.GLAUCOMA]),
    ],
)
def test_an_operation_is_known_by_its_code_in_its_system_or_by_its_name(site, procedure, expected):
    pr1 = hl7.segment("PR1", {1: 1, 3: "^".join(procedure), 5: "20200501", 16: "RT"}, {})
    number, name, system = procedure
    uri = {"L": "https://hospital.example/codes", "C4": "http://www.ama-assn.org/go/cpt"}[system]
    coded = fhir.coded(uri, number, **({"text": name} if name else {}))
    for route, body in ("hl7", oru(md=-1, more=[pr1])), ("fhir", json.dumps(fhir.operation(code=coded))):
        site.load(route, body)
        assert [one.operation for chart in site.charts for one in chart.surgeries] == expected


@pytest.mark.parametrize(
    ("label", "name", "read"), [("8859/2", "\\XA3\\uk", "Łuk"), ("8859", "Jörg", "Jörg")]
)
def test_text_is_in_the_character_set_that_the_message_names(site, label, name, read):
    site.load("hl7", hl7.oru(header=hl7.msh(f18=label), patient=hl7.pid(f5=name)).decode().encode("latin-1"))
    assert site.charts[0].person.family == read


def test_an_update_deletes_a_birth_date_and_a_sex_until_they_are_sent_again(site):
    def update(day, **fields):
        return hl7.join(hl7.msh(f7=f"202404{day}120000+0000", f9="ADT^A08"), hl7.pid(**fields))

    deleted = update(10, f7='""', f8='""')
    for bodies, born in ((deleted,), None), ((deleted, update(11, f8="")), date(1956, 2, 14)):
        site.load("hl7", hl7.oru(), *bodies)
        assert (site.charts[0].person.birth_date, site.charts[0].person.sex) == (born, None)


@pytest.mark.parametrize("route", WORDED)
def test_a_fovea_of_minus_99_is_refused_and_one_of_minus_2_was_not_seen(site, route):
    assert "outside" in site.held(route, md=-1, fovea=-99)
    assert site.read(route, md=-1, fovea=-2).values["fovea"] == -1


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("words", "logmar"),
    [
        ("Count fingers (CF)", 1.9),
        ("CF 3ft", 1.9),
        ("LA24679-5", 1.9),
        ("Hand motion", 2.3),
        ("Perceives light only", 2.7),
        ("No light perception", 3),
    ],
)
def test_an_acuity_may_be_in_words(site, route, words, logmar):
    assert site.read(route, acuity_logmar=words).values == {"acuity_logmar": logmar}


def test_an_acuity_may_be_a_code_or_a_ratio_and_the_best_of_two_counts(site):
    acuity = {"code": fhir.coded(fhir.SCT, "260246004")}
    coded = acuity | {"valueCodeableConcept": fhir.coded(fhir.SCT, "260295004")}
    ratio = acuity | {"valueRatio": {"numerator": {"value": 6}, "denominator": {"value": 12}}}
    first, second = (hl7.obx("260246004^^SCT", value, kind="ST") for value in ("260295004^^SCT", "6/12"))
    for route, poor, good in ("fhir", coded, ratio), ("hl7", first, second):
        assert site.read(route, md=-1, more=[poor]).values["acuity_logmar"] == 2.3
        assert site.read(route, md=-1, more=[poor, good]).values["acuity_logmar"] == 0.3


def test_a_resource_whose_type_is_not_a_string_is_still_fhir(site):
    site.load("fhir", json.dumps(fhir.resource("Device", id="hfa", type={"text": "Perimeter"})))
    assert site.failures == []


def test_inspect_takes_the_option_that_its_error_recommends(tmp_path):
    (tmp_path / "a.csv").write_text(table(md=-1, fp=0.05))
    done = CliRunner().invoke(app, ["inspect", str(tmp_path / "a.csv"), "--percentages", "fractions"])
    assert done.exit_code == 0 and "False positives" in done.output


def test_a_workbook_with_too_much_text_is_refused_before_it_is_opened(tmp_path):
    openpyxl.Workbook().save(tmp_path / "a.xlsx")
    with (
        ZipFile(tmp_path / "a.xlsx", "a", ZIP_DEFLATED) as book,
        book.open("xl/sharedStrings2.xml", "w") as text,
    ):
        for _ in range(129):
            text.write(bytes(2**20))
    failures = []
    Files(Settings(), fail=failures.append, notify=print).charts([tmp_path / "a.xlsx"])
    assert "128 MiB of text" in failures[0]
