from collections import Counter

import msgspec
import numpy as np
import pytest

from ml.assess import assess
from ml.clinical.anatomy import sectors
from ml.clinical.exams import SECTORS, Eye
from ml.clinical.grids import Pattern
from ml.results import Agreement, Assessment, FlagCode, Priority, Thinning
from ml.simulate import scans
from ml.simulate.cohort import day
from tests.ml.eyes import field, half_years, history, reading, stable

CODES = FlagCode.RNFL_THINNING, FlagCode.GANGLION_CELL_THINNING, FlagCode.POSSIBLE_THINNING
INFEROTEMPORAL = 1.0 * (sectors(Pattern.P24_2) == SECTORS.index("inferotemporal"))
FALLING = (120, 114, 109, 105, 99, 94)


def yearly(measure, values, device="Cirrus", start=0, **more):
    return [reading(start + year, device, **{measure: um}, **more) for year, um in enumerate(values)]


def said(found):
    return {flag.code: flag.priority for flag in found.flags if flag.code in CODES}


def text(found):
    return " ".join(flag.text for flag in found.flags if flag.code in CODES)


def region(found, measure):
    return next(region for region in found.structure if region.measure == measure)


@pytest.mark.parametrize(
    ("measure", "values", "code"),
    [
        ("rnfl_mean", (95, 92, 90, 86, 84), FlagCode.RNFL_THINNING),
        ("rnfl_inferior", FALLING, FlagCode.RNFL_THINNING),
        ("rnfl_temporal", (70, 65, 61, 55, 51, 46), FlagCode.RNFL_THINNING),
        ("rnfl6_superotemporal", FALLING, FlagCode.RNFL_THINNING),
        ("rnfl_superior", (120, 119, 121, 118, 119, 118, 100, 99), FlagCode.RNFL_THINNING),
        ("gcipl_mean", (84, 82, 79, 77, 74), FlagCode.GANGLION_CELL_THINNING),
        ("gcipl_min", (80, 76, 71, 68, 62), FlagCode.GANGLION_CELL_THINNING),
    ],
)
def test_confirmed_thinning_of_one_region_is_reviewed_beside_a_flat_field(judge, measure, values, code):
    found = judge([*stable(11), *yearly(measure, values)])
    assert said(found) == {code: Priority.REVIEW}
    assert found.priority is Priority.REVIEW
    assert f"from {values[0]} to {values[-1]} um" in text(found)


def test_a_region_gives_its_thickness_norm_and_rate(judge):
    found = judge(yearly("rnfl_inferior", FALLING))
    (inferior,) = found.structure
    assert (inferior.name, inferior.device, inferior.scans) == ("Inferior quadrant", "Cirrus", 6)
    assert (inferior.thickness_um, inferior.date, inferior.field) == (94, day(5), None)
    assert (inferior.normal.mean, inferior.normal.low, inferior.within_normal) == (122.8, 97.0, False)
    assert inferior.rate.estimate == pytest.approx(np.polyfit(range(6), FALLING, 1)[0], abs=0.02)
    assert inferior.rate.low < inferior.rate.estimate < inferior.rate.high < -3
    assert msgspec.json.decode(msgspec.json.encode(found), type=Assessment).structure == found.structure


@pytest.mark.parametrize(
    ("device", "born", "measure", "mean"),
    [
        ("Heidelberg Spectralis", -60, "rnfl_mean", 97.3),
        (None, -60, "rnfl_mean", 93.4),
        ("Cirrus", -60, "gcipl_mean", 84.6),
        ("Cirrus", -80, "gcipl_mean", 80.3),
        ("RTVue", -60, "rnfl_mean", None),
    ],
)
def test_the_norm_follows_the_device_and_the_age(judge, device, born, measure, mean):
    (found,) = judge(yearly(measure, [85], device), birth_date=day(born)).structure
    assert (found.normal and found.normal.mean, found.within_normal) == (mean, mean and True)


@pytest.mark.parametrize("earlier", [(120,), (120, 119), (120, 118, 119, 117, 116)])
def test_a_large_fall_seen_once_is_repeated(judge, earlier):
    found = judge(yearly("rnfl_inferior", [*earlier, 92]))
    assert said(found) == {FlagCode.POSSIBLE_THINNING: Priority.REPEAT}


def test_a_second_scan_confirms_or_clears_a_fall_but_not_on_the_same_day(judge):
    exams = yearly("rnfl_mean", (92, 91, 91, 90, 78))
    assert said(judge([*exams, reading(4.3, "Cirrus", rnfl_mean=78)])) == {CODES[0]: Priority.REVIEW}
    assert not judge([*stable(9), *exams, reading(4.3, "Cirrus", rnfl_mean=90)]).priority.opens_task
    assert said(judge([*exams, reading(4, "Cirrus", rnfl_mean=78)])) == {CODES[2]: Priority.REPEAT}


def test_one_thick_first_scan_confirms_nothing(judge):
    assert FlagCode.RNFL_THINNING not in said(judge(yearly("rnfl_mean", (104, 90, 90, 89, 89))))


def test_a_suspicious_slope_opens_no_task_but_is_not_stable(judge):
    found = judge([*stable(11), *yearly("rnfl_inferior", (120, 115, 116, 109, 107))])
    assert said(found) == {FlagCode.POSSIBLE_THINNING: Priority.WATCH}
    assert found.priority is Priority.WATCH


def test_ageing_and_old_damage_are_stable(judge):
    found = judge([*stable(11), *yearly("rnfl_inferior", (80, 80, 78, 77, 77, 75))])
    assert (found.priority, found.structure[0].verdict) == (Priority.STABLE, Thinning.NONE)


def test_thinning_that_stopped_long_ago_or_precedes_the_baseline_is_no_change(judge):
    assert said(judge(yearly("rnfl_inferior", [*FALLING, *[93] * 9]))) == {}
    assert said(judge(yearly("rnfl_inferior", [*FALLING, 93, 93]), baseline=day(5))) == {}


def test_thinning_that_was_never_scanned_again_still_blocks_stable(judge):
    found = judge([*stable(22), *yearly("rnfl_inferior", FALLING)])
    assert said(found) == {FlagCode.RNFL_THINNING: Priority.WATCH}


def test_clock_hours_are_folded_into_quadrants(judge):
    exams = [
        reading(year, **{f"rnfl_clock{hour}": um if hour in (5, 6, 7) else 90 for hour in range(1, 13)})
        for year, um in enumerate(FALLING)
    ]
    found = judge(exams)
    assert region(found, "rnfl_inferior").verdict is Thinning.CONFIRMED
    assert region(found, "rnfl_superior").verdict is Thinning.NONE
    assert region(found, "rnfl_mean").thickness_um == 91


def test_a_weak_scan_neither_makes_a_change_nor_hides_one(judge):
    flat, falling = (yearly("rnfl_inferior", um, oct_signal=8) for um in ([120] * 6, FALLING))
    thin, thick = (reading(6, "Cirrus", rnfl_inferior=um, oct_signal=4) for um in (90, 120))
    assert said(judge([*flat, thin])) == {FlagCode.POSSIBLE_THINNING: Priority.WATCH}
    assert said(judge([*flat, thick])) == {}
    assert said(judge([*falling, thick])) == {FlagCode.RNFL_THINNING: Priority.REVIEW}


def test_a_failed_segmentation_or_an_excluded_scan_is_no_fall(judge):
    assert said(judge(yearly("gcipl_min", (80, 80, 79, 0)))) == {}
    assert said(judge(yearly("gcipl_min", (80, 80, 79, 50)), excluded=frozenset({"reading-3"}))) == {}


def test_a_new_device_neither_makes_a_change_nor_hides_one_until_it_has_its_own_series(judge):
    flat, falling = (yearly("rnfl_inferior", um) for um in ([120] * 6, FALLING))
    new = yearly("rnfl_inferior", [95] * 3, "Spectralis", start=6)
    assert said(judge([*flat, *new[:2]])) == {}
    found = judge([*falling, *new[:2]])
    assert said(found) == {FlagCode.RNFL_THINNING: Priority.REVIEW}
    assert [region.device for region in found.structure] == ["Spectralis", "Cirrus"]
    assert said(judge([*falling, *new])) == {}


def test_two_spellings_of_a_device_are_one_series(judge):
    found = judge([*yearly("rnfl_mean", (95, 94)), *yearly("rnfl_mean", (94, 93), " CIRRUS", start=2)])
    assert ([region.scans for region in found.structure], found.left_out) == ([4], [])


@pytest.mark.parametrize(
    ("measure", "loss", "agreement", "words"),
    [
        ("rnfl_inferior", lambda year: 2 * year, Agreement.BOTH_WORSENING, "serves is worsening too"),
        ("rnfl_inferior", lambda year: 10, Agreement.BOTH_DAMAGED, "serves is damaged too"),
        ("rnfl_superior", lambda year: 10, Agreement.STRUCTURE_ONLY, "does not show it"),
    ],
)
def test_a_region_is_compared_with_the_field_that_it_serves(judge, measure, loss, agreement, words):
    fields = [field(year, loss(year) * INFEROTEMPORAL) for year in half_years(11)]
    found = judge([*fields, *yearly(measure, FALLING)])
    assert region(found, measure).field is agreement
    assert words in text(found)


def shares(bundle, device, thinning, eyes):
    """Of each priority that the OCT calls for, in eyes with six yearly scans."""
    rng, days = np.random.default_rng(7), [day(year) for year in range(6)]
    found = assess([history(scans.series(rng, Eye.OD, days, device, thinning)) for _ in range(eyes)], bundle)
    worst = Counter(max(said(eye).values(), key=lambda p: p.rank, default=None) for eye in found)
    return {priority: worst[priority] / eyes for priority in (*Priority, None)}


@pytest.mark.parametrize("device", [scans.CIRRUS, scans.SPECTRALIS])
def test_few_eyes_that_only_age_open_a_task(bundle, device):
    found = shares(bundle, device, {}, 600)
    assert found[Priority.REVIEW] + found[Priority.REPEAT] < 0.04
    assert found[None] > 0.75


@pytest.mark.parametrize(
    ("thinning", "least"), [({"rnfl_inferior": 5}, 0.8), ({"rnfl_nasal": 5}, 0.8), ({"gcipl_mean": 2}, 0.95)]
)
def test_most_thinning_eyes_are_found_through_the_noise(bundle, thinning, least):
    found = shares(bundle, scans.CIRRUS, thinning, 150)
    assert found[Priority.REVIEW] >= least
    assert found[None] <= 0.03
