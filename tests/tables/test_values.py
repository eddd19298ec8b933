"""What a cell means."""

from datetime import date

import pytest

from ml.clinical.exams import Kind, Strategy
from ml.clinical.grids import GRIDS, Pattern


def table(*rows, **cells):
    """Rows of one right eye, each with the cells given."""
    rows = [
        {"patient_id": 1, "eye": "OD", "date": "2024-03-12", "age": 60} | cells | row for row in rows or [{}]
    ]
    return "".join(";".join(map(str, line)) + "\n" for line in [rows[0], *(row.values() for row in rows)])


def points(count, prefix="s", filled=None):
    return {f"{prefix}{n}": n / 2 if n <= (filled or count) else "" for n in range(1, count + 1)}


def days(loaded):
    assert loaded.failures == []
    return [exam.day.isoformat() for exam in loaded.exams]


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-21", "2024/3/21", "20240321", "21/03/2024", "3/21/2024", "21.03.2024", "21-Mar-24"),
        *("March 21, 2024", "21st March 2024", "21MAR2024", "2024-03-21 00:00:00", "3/21/2024 11:30 PM"),
    ],
)
def test_a_date_is_read_in_its_usual_spellings(load, text):
    assert load(table(date=text, md=-1)).exam.day == date(2024, 3, 21)


def test_one_clear_date_settles_the_order_for_the_table(load):
    assert days(load(table({"date": "01/02/2024"}, {"date": "13/02/2024"}, md=-1))) == [
        "2024-02-01",
        "2024-02-13",
    ]
    assert days(load(table({"date": "01/02/2024"}, {"date": "02/13/2024"}, md=-1))) == [
        "2024-01-02",
        "2024-02-13",
    ]


@pytest.mark.parametrize(
    ("dates", "order", "first"),
    [
        (["01/02/2024", "03/04/2024"], "mdy", "2024-01-02"),
        (["21/03/24"], "dmy", "2024-03-21"),
        (["2024-01-02", "2024-02-03", "2024-03-04", "25/04/2024"], "dmy", "2024-01-02"),
    ],
    ids=["either order", "two-digit year", "half converted by a spreadsheet"],
)
def test_ambiguous_dates_wait_for_the_option(load, dates, order, first):
    text = table(*({"date": day} for day in dates), md=-1)
    assert load(text).charts == []
    assert "line 2" in load(text).failures[0] and "--date-order" in load(text).failures[0]
    assert days(load(text, date_order=order))[0] == first


def test_where_both_orders_are_shown_only_the_clear_dates_load(load):
    loaded = load(table({"date": "13/02/2024"}, {"date": "02/14/2024"}, {"date": "01/02/2024"}, md=-1))
    assert len(loaded.exams) == 2 and "line 4" in loaded.failures[0]


def test_a_time_takes_the_clinics_zone_and_calendar(load):
    assert load(table(time="9:42", md=-1)).exam.time is None
    zone = {"timezone": "America/New_York"}
    assert load(table(time="9:42", md=-1), **zone).exam.time.isoformat() == "2024-03-12T09:42:00-04:00"
    assert load(table(date="2024-03-12T01:00Z", md=-1), **zone).exam.day == date(2024, 3, 11)
    assert load(table(date="2024-03-12T00:00Z", md=-1), **zone).exam.day == date(2024, 3, 12)


def test_a_birth_date_is_estimated_once_from_the_earliest_row(load):
    rows = {"date": "2024-03-12", "age": 64}, {"date": "2020-03-12", "age": 60.5}
    (chart,) = load(table(*rows, md=-1)).charts
    assert (chart.person.birth_date, chart.person.birth_date_estimated) == (date(1959, 9, 12), True)
    (chart,) = load(table(*rows, md=-1, birth_date="14-Feb-56")).charts
    assert (chart.person.birth_date, chart.person.birth_date_estimated) == (date(1956, 2, 14), False)


@pytest.mark.parametrize(
    ("title", "text", "name", "value"),
    [
        ("md", "-7,712", "md", -7.712),
        ("md", "-7.7e0", "md", -7.7),
        ("FL", "3/15", "fixation_loss_pct", 20),
        ("false_positive_pct", "0.5%", "false_positive_pct", 0.5),
        ("duration", "5:32", "duration_s", 332),
        ("Duration (min)", "5.5", "duration_s", 330),
        ("CCT (mm)", "0,54", "cct", 540),
        ("acuity_logmar", "20/40", "acuity_logmar", 0.3),
        ("fovea", "<0", "fovea", -1),
    ],
)
def test_a_number_is_read_in_its_measures_own_unit(load, title, text, name, value):
    assert load(table(**{title: text})).exam.values == {name: value}


def test_fractions_in_a_column_of_percentages_wait_for_the_option(load):
    text = table({"vfi": 0.95}, {"vfi": 1, "date": "2024-06-01"}, false_positive_pct=12)
    assert load(text).charts == [] and "--percentages" in load(text).failures[0]
    assert load(text, percentages="fractions").exams[0].values == {"vfi": 95, "false_positive_pct": 12}
    assert load(text, percentages="points").exams[0].values["vfi"] == 0.95


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"eye": "1"}, "column eye: '1' is not an eye"),
        ({"date": "45363"}, "format the column as dates"),
        ({"date": "2124-03-12"}, "future"),
        ({"birth_date": "2056-02-14"}, "after the exam"),
        ({"birth_date": "14-Feb-20"}, "either century"),
        ({"age": "999"}, "not an age"),
        ({"patient_id": "1.00234E+11"}, "rounded"),
        ({"md": "-99"}, "outside"),
        ({"md": "inf"}, "column md"),
        ({"md": ""}, "no measurement"),
        ({"duration_s": "1,210"}, "thousands"),
        ({"iop (dB)": "15"}, "measured in"),
        ({"pattern": "60-4"}, "not one of the patterns"),
        (points(54) | {"s7": "99"}, "column s7"),
        (points(52), "no pattern has 52 points"),
        (points(52) | {"pattern": "24-2"}, "runs from s1 to s54"),
        (points(68) | {"pattern": "24-2"}, "end at s68"),
        (points(76, filled=54), "add a pattern column"),
    ],
)
def test_a_doubtful_cell_fails_its_row(load, cells, cause):
    loaded = load(table(**{"md": -1} | cells))
    assert loaded.charts == [] and cause in loaded.failures[0]


@pytest.mark.parametrize("pattern", list(Pattern))
@pytest.mark.parametrize("eye", ["OD", "OS"])
def test_points_keep_their_right_eye_order(load, pattern, eye):
    count = len(GRIDS[pattern])
    for cells in points(count), points(76, filled=count) | {"pattern": pattern}:
        exam = load(table(eye=eye, **cells)).exam
        assert (exam.pattern, exam.sensitivity) == (pattern, tuple(n / 2 for n in range(1, count + 1)))


def test_a_point_may_be_unmeasured_or_unseen(load):
    cells = points(54) | {"s1": "", "s2": "<0", "s3": -2, "s4": 0} | points(54, "td") | {"td1": -2}
    del cells["s26"]
    exam = load(table(**cells)).exam
    assert (exam.sensitivity[:4], exam.sensitivity[25:27]) == ((None, -1, -1, 0), (None, 13.5))
    assert exam.total_deviation[0] == -2


def test_a_pattern_filled_down_the_column_does_not_make_a_scan_a_field(load):
    assert load(table(pattern="24-2", strategy="SITA Fast", md="", rnfl_mean=80)).exam.kind is Kind.OCT


def test_an_unknown_strategy_is_held(load):
    loaded = load(table({"strategy": "Rarebit"}, {"strategy": "sita-swap", "eye": "OS"}, md=-1))
    assert [exam.strategy for exam in loaded.exams] == [Strategy.SWAP]
    assert "'Rarebit' is not a known test strategy" in loaded.failures[0]


def test_the_same_number_from_two_authorities_is_two_patients(load):
    loaded = load(table({"authority": "north"}, {"authority": ""}, md=-1), authority="South")
    assert [chart.patient.authority for chart in loaded.charts] == ["NORTH", "SOUTH"]


def test_two_tests_of_one_eye_on_one_day_are_both_kept(load):
    for first, second in (
        ({}, {}),
        ({"time": "9:00"}, {"time": "9:30"}),
        ({"pattern": "24-2"}, {"pattern": "10-2"}),
    ):
        loaded = load(table(first | {"md": -1}, second | {"md": -3}))
        assert sorted(exam.values["md"] for exam in loaded.exams) == [-3, -1]


def test_a_second_test_of_the_day_in_a_table_of_its_own_is_no_correction(load):
    first, second = table(md=-1, psd=2), table(md=-3, psd=4)
    for tables in (first, second), (second, first, second, first):
        assert [exam.values["md"] for exam in load(*tables).exams] == [-1, -3]
    assert load(first, table(md=-3, psd=4, exam_status="corrected")).exam.values["md"] == -3
    assert load(first, second, table(md=-3, psd=4, exam_status="withdrawn")).exam.values["md"] == -1


def test_points_are_corrected_if_few_change_or_they_only_change_places(load):
    def grid(values):
        return table(**{f"s{number}": value for number, value in enumerate(values, 1)})

    first = [10 + number % 20 for number in range(54)]
    for later, exams in ([0, 0, *first[2:]], 1), (first[::-1], 1), ([value + 2 for value in first], 2):
        assert len(load(grid(first), grid(later)).exams) == exams


def test_a_later_table_corrects_its_own_columns_and_keeps_the_others(load):
    first = table(md=-15, iop=15, **points(54))
    assert load(first, table(md=-16, iop="", **points(54))).exam.values == {"md": -16}
    exam = load(first, table(md=-16)).exam
    assert (exam.values, exam.sensitivity[0]) == ({"md": -16, "iop": 15}, 0.5)
