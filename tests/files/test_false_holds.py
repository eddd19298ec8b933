"""Ordinary input that resembles a misread is still read, and stays in the trend."""

import pytest

from ml.clinical.exams import OFF_SCALE, Strategy
from ml.clinical.grids import BLIND_SPOT, Pattern
from tests.files.test_misreads import WORDED, Site, as_printed, field, table, unread

# HL7 holds any unmapped code that is named like something Isopter reads.
UNMAPPED = ["table", "fhir"]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Fixation target colour", "Green"),
        ("Test type", "Screening"),
        ("Test site", "Matrix House"),
        ("Exam room", "V"),
        ("Exam priority", "Red"),
        ("Type", "II"),
        ("Prior test", "10-2"),
        ("Referral", "Failed FDT"),
        ("Technician", "Needed size V last time"),
        ("Assessment", "10-2 in 6 months"),
        ("Tonometer", "Goldmann II"),
        ("Reliability", "Good; low false positives"),
        ("Reliability", "No concerns"),
        ("Unreliable", "No"),
        ("Low test reliability", "FALSE"),
        ("Maximum luminance", "10000 asb"),
    ],
)
def test_an_ordinary_extra_value_holds_nothing(site, route, title, text):
    assert site.read(route, md=-4, **unread(route, title, text)).values == {"md": -4}


@pytest.mark.parametrize("route", UNMAPPED)
@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Stimulus size used", "III (0.43 deg)"),
        ("Segmentation algorithm", "Auto"),
        ("Disease laterality", "Left"),
        ("False positive trials", "12"),
        ("Program", "Glaucoma service"),
        ("Ordered test", "HVF 10-2"),
        ("Test name", "Central 24-2 Threshold Test"),
    ],
)
def test_nor_does_one_that_the_rest_of_the_exam_settles(site, route, title, text):
    assert site.read(route, md=-4, pattern="24-2C", **unread(route, title, text)).values == {"md": -4}


@pytest.mark.parametrize("route", WORDED)
def test_an_unread_name_is_compared_with_the_pattern_of_the_points(site, route):
    points = field(Pattern.P10_2)[0]
    assert site.read(route, s=points, **unread(route, "Test name", "10-2")).pattern is Pattern.P10_2
    assert "pattern" in site.held(route, s=points, **unread(route, "Test name", "24-2"))


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("title", "text"),
    [
        ("Ordered test", "HVF 10-2"),
        ("Program", "M"),
        ("Unreliable", "Yes"),
        ("Reliable", "No"),
        ("Maximum luminance", "1000"),
        ("Stimulus size used", "Blue III"),
        ("Test type", "FDT screening"),
    ],
)
def test_one_that_nothing_settles_still_holds(site, route, title, text):
    assert "not" in site.held(route, md=-4, **unread(route, title, text))


@pytest.mark.parametrize("route", WORDED)
@pytest.mark.parametrize(
    ("said", "strategy"),
    [
        ({"strategy": "SITA-S"}, Strategy.SITA_STANDARD),
        ({"strategy": "SITA-FR"}, Strategy.SITA_FASTER),
        ({"strategy": "Full Thresh."}, Strategy.FULL_THRESHOLD),
        ({"strategy": "SPARK Precision"}, Strategy.OTHER_THRESHOLD),
        *(({"strategy": text}, None) for text in ("24-2 SITA", "Normal (4-2-1)", "W/W", "Not recorded")),
        ({"pattern": "24-2 SITA Fast screening"}, Strategy.SITA_FAST),
        ({"pattern": "10-2 Plaquenil screening"}, None),
        ({"pattern": "24-2 (top lid taped)", "strategy": "SITA Fast"}, Strategy.SITA_FAST),
        *(({"pattern": text}, None) for text in ("24-2 Green clinic", "24-2 v.2", "24-2 static or kinetic")),
        ({"device": "Matrix Eye Clinic HFA", "strategy": "SITA Fast"}, Strategy.SITA_FAST),
    ],
)
def test_a_white_threshold_test_is_known_however_it_is_spelt(site, route, said, strategy):
    exam = site.read(route, md=-4, **said)
    assert (exam.strategy, exam.values) == (strategy, {"md": -4})


@pytest.mark.parametrize("text", ["SITA-SW", "SITA blue", "FDT screening", "Screening", "Kinetic"])
def test_another_test_is_not_taken_for_one(site, text):
    assert site.read("table", md=-4, strategy=text).strategy in OFF_SCALE


def test_a_loose_title_gives_way_to_a_plain_one(site):
    said = {"Mean deviation": -4, "Mean defect": 4, "Test pattern": "24-2", "Field size": 24}
    exam = site.read("table", **said, false_pos=1, false_pos_rate=8)
    assert exam.values == {"md": -4, "false_positive_pct": 8}


def test_a_mean_defect_that_is_negative_for_loss_is_not_read_as_a_gain(site):
    assert site.load("table", table(mean_defect=-8)) == []
    assert "title the column md" in site.failures[0]


def rows(*fields, **said):
    lines = [
        table("OS", points, date=f"{2000 + year}-01-01", **said).splitlines()
        for year, points in enumerate(fields)
    ]
    return "\n".join([lines[0][0], *(row for _, row in lines)])


def test_one_lone_hole_among_nasal_steps_holds_only_its_row(site):
    step = list(field()[0])
    for index in BLIND_SPOT[Pattern.P24_2]:
        step[index] = 25.0
    hole = step.copy()
    step[27:30], hole[28] = [2.0] * 3, 2.0
    assert len(site.load("table", rows(hole, *[step] * 12))) == 12


def test_a_stated_blind_spot_vouches_for_its_row_in_a_disordered_table(site):
    points = as_printed(field()[0])
    vouched = table("OS", points, blind_spot_x=-15).splitlines()[1]
    assert len(site.load("table", rows(points, blind_spot_x="") + "\n" + vouched)) == 1


@pytest.mark.parametrize("route", WORDED)
def test_high_sensitivities_do_not_turn_a_stated_loss_into_a_gain(site, route):
    assert site.read(route, pattern="G1", s=(29.5,) * 61, md=-2.5).values == {"md": -2.5}


@pytest.mark.parametrize("route", WORDED)
def test_what_was_ordered_gives_way_to_what_was_done(site, route):
    exam = site.read(route, md=-4, pattern="24-2", **unread(route, "Order", "HVF 10-2"))
    assert exam.pattern is Pattern.P24_2
