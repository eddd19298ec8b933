"""Tables as people save them."""

import struct
import zipfile
from datetime import date, datetime, time
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.ingest.files import read_histories
from gateway.settings import Settings
from ml.clinical.exams import Eye, Sex
from ml.clinical.grids import Pattern

LINK = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
HEADER = "patient_id,eye,date,age,md\n"
FIRST, SECOND = "007,OD,2020-03-04,60,-1.5\n", "007,OS,2021-04-25,61,-2.125\n"
CLEAN = HEADER + FIRST + SECOND
DATA = Path(__file__).parents[3] / "shared/data"


def workbook(*rows, **sheets):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for name, others in sheets.items():
        sheet = book.create_sheet(name)
        for row in others:
            sheet.append(row)
    return book


def assert_clean(loaded):
    assert loaded.failures == []
    (chart,) = loaded.charts
    assert (chart.patient.number, chart.person.birth_date) == ("007", date(1960, 3, 4))
    assert [(exam.eye, exam.day, exam.values) for exam in loaded.exams] == [
        (Eye.OD, date(2020, 3, 4), {"md": -1.5}),
        (Eye.OS, date(2021, 4, 25), {"md": -2.125}),
    ]


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "padding": CLEAN.replace(",", " , "),
    "title": "Fields, by eye; 2021\n\n# Exported\n" + CLEAN + ",,,,\n  \n",
    "titles in words": "MRN,Laterality,Exam Date,Age (years),Mean Deviation [dB]\n" + FIRST + SECOND,
    "row of units": HEADER + ",,,years,dB\n" + FIRST + SECOND,
    "totals": CLEAN + "Total,,,121,-3.625\n",
    "joined files": HEADER + FIRST + "md,age,date,eye,patient_id\n-2.125,61,2021-04-25,OS,007\n",
    "separator after each row": HEADER + (FIRST + SECOND).replace("\n", ",\n"),
    "note without a title": CLEAN.replace("\n", ",\n").replace("-1.5,", '-1.5,"tired,\nslow"'),
    "typographic": CLEAN.replace("-1.5", "\u2212\uff11.5 dB").replace("OS", "Left"),
    "row given twice": CLEAN + FIRST,
    "other encoding in an unread cell": CLEAN.replace("\n", ",\xe9\n").encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(load, form):
    assert_clean(load(SAVED[form]))


def test_a_stray_far_cell_is_refused_before_it_fills_the_memory(load):
    book = workbook(["patient_id", "eye", "date", "md"], [1, "OD", "2021-03-02", -4])
    book.active["XFD3000"].number_format = "0.0"
    assert load(book).exam.values == {"md": -4}
    book.active["XFD3000"] = "x"
    assert "column XFD and row 3000" in load(book).failures[0]


def binary_workbook(path, far_cell):
    """An .xlsb with one exam, a chart sheet, and a record of this type at XFD3000."""

    def record(kind, content=b""):
        return (
            bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7]) + bytes([len(content)]) + content
        )

    def wide(text):
        return struct.pack("<L", len(text)) + text.encode("utf-16-le")

    def row(number, texts, first=0, kind=6):
        cells = (record(kind, struct.pack("<2L", n, 0) + wide(text)) for n, text in enumerate(texts, first))
        return record(0, struct.pack("<L21x", number)) + b"".join(cells)

    cells = row(0, ["patient_id", "eye", "date", "md"]) + row(1, ["1", "OD", "2021-03-02", "-4"])
    cells += row(2999, ["x"], 16383, far_cell)
    size = record(148, struct.pack("<4L", 0, 2999, 0, 16383))
    parts = {
        "worksheet": record(129) + size + record(145) + cells + record(146) + record(130),
        "chartsheet": record(129) + record(130),
    }
    listed = b"".join(record(156, bytes(8) + wide(kind) + wide(kind)) for kind in parts)
    links = "".join(
        f'<Relationship Id="{kind}" Type="{LINK}/{kind}" Target="{kind}s/1.bin"/>' for kind in parts
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.bin", record(131) + record(143) + listed + record(144) + record(132))
        archive.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{links}</Relationships>")
        for kind, content in parts.items():
            archive.writestr(f"xl/{kind}s/1.bin", content)
    return path


def test_a_binary_workbook_is_read_past_its_charts_and_has_the_same_limit(load, tmp_path):
    only_formatted, filled = 1, 6
    assert load(binary_workbook(tmp_path / "a.xlsb", only_formatted)).exam.values == {"md": -4}
    assert "column XFD and row 3000" in load(binary_workbook(tmp_path / "b.xlsb", filled)).failures[0]


def test_a_workbook_reads_like_its_csv(load):
    book = workbook(
        ["Exported from the clinic"],
        Right=[[], [None, *HEADER.strip().split(",")], [None, "007", "OD", datetime(2020, 3, 4), 60, -1.5]],
        Left=[HEADER.strip().split(","), ["007", "OS", date(2021, 4, 25), 61.0, "-2.125"]],
        Old=[HEADER.strip().split(","), ["007", "OS", date(2019, 1, 1), 59, -9]],
    )
    book["Old"].sheet_state = "hidden"
    loaded = load(book)
    assert_clean(loaded)
    assert [notice.split()[2] for notice in loaded.notices] == ["Sheet", "Old"]


def test_a_merged_cell_holds_for_each_of_its_rows_and_an_empty_one_does_not(load):
    book = workbook(
        [],
        [None, *HEADER.strip().split(",")],
        [None, "007", "OD", date(2020, 3, 4), 60, -1.5],
        [None, None, "OS", date(2021, 4, 25), 61, -2.125],
    )
    assert load(book).failures == ["0.xlsx, sheet Sheet, row 4: column patient_id: it is empty"]
    book.active.merge_cells("B3:B4")
    assert_clean(load(book))


def test_what_a_spreadsheet_does_to_cells_is_undone_or_refused(load):
    header = ["patient_id", "eye", "date", "pattern", "md", "duration_s"]
    loaded = load(
        workbook(
            header,
            [100234, "OD", date(2020, 3, 4), date(2026, 2, 24), -1, time(0, 5, 32)],
            [100234, "OS", date(2020, 3, 4), date(2026, 10, 2), -1],
            [100234, "OD", date(2021, 3, 4), "24-2", "#DIV/0!"],
            [100234, "OD", date(2022, 3, 4), "24-2", -1, time(5, 32)],
            [12345678901234567, "OD", date(2020, 3, 4), "24-2", -1],
        )
    )
    assert [chart.patient.number for chart in loaded.charts] == ["100234"]
    assert [exam.pattern for exam in loaded.exams] == [Pattern.P24_2, Pattern.P10_2, Pattern.P24_2]
    assert [exam.values.get("duration_s") for exam in loaded.exams] == [332, None, 332]
    causes = "#DIV/0!", "rounded"
    assert all(cause in failure for cause, failure in zip(causes, loaded.failures, strict=True))


def test_failed_rows_are_listed_by_line_and_the_rest_load(load):
    loaded = load(f"Title\n{HEADER}\n008,OU,2020-02-30,60,low\n{FIRST}007,OD,2022-01-01,62,-1,5\n{SECOND}")
    assert loaded.failures == [
        "0.csv, line 4: column eye: 'OU' names both eyes, and an exam is of one; column date: 2020-02-30 is"
        " not a date of the calendar; column md: 'low' is not a value of mean deviation",
        "0.csv, line 6: the row has 6 cells, but the header has 5 columns",
    ]
    assert [(len(chart.exams), chart.incomplete) for chart in loaded.charts] == [(2, True)]


def test_a_stray_comma_is_noticed_even_where_the_last_cell_is_empty(load):
    loaded = load("patient_id,eye,date,md,psd\n1,OD,2020-01-01,-3,5,\n1,OD,2021-01-01,-3.5,\n")
    assert len(loaded.exams) == 1 and "line 2: the row has one cell more" in loaded.failures[0]


def test_a_shifted_cell_is_not_taken_for_a_patient(load):
    loaded = load("eye,date,md,patient_id\nOD,2020-01-01,-3.5,5\nOD,2020-01-01,-3,5,6\n")
    assert len(loaded.failures) == 1 and not loaded.charts[0].incomplete


def test_unknown_columns_are_named(load):
    loaded = load("patient_id,eye,date,age,md,Remarks,PD_1,PD_2,PD_3\n1,OD,2020-01-01,60,-1,,,,\n")
    assert loaded.notices == ["0.csv: columns not read: Remarks, PD_1 to PD_3"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("", "no header row"),
        (HEADER, "no rows"),
        ("patient_id,side,date,md\n1,R,2020-01-01,-1\n", "no column for eye. Not known: side"),
        ("patient_id,eye,date,defect\n1,R,2020-01-01,1\n", "a measurement such as md"),
        ("patient_id,eye,date,md,MD\n1,R,2020-01-01,1,2\n", "two columns hold md"),
        ("patient_id,eye,date,s0,s1\n1,R,2020-01-01,1,2\n", "numbered from 1"),
        (HEADER + FIRST.replace("-1.5", '"-1.5') + SECOND, "line 2: a quotation mark"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("x" * 2**21, "longer than 1 MB"),
    ],
    ids=range(9),
)
def test_a_table_that_cannot_be_read_says_why_and_gives_nothing(load, table, cause):
    loaded = load(table)
    assert loaded.charts == [] and cause in loaded.failures[0]


def test_another_encoding_is_an_option_and_never_a_garbled_patient(load):
    table = CLEAN.replace("007", "\xc5-1").encode("cp1252")
    assert load(table).charts == [] and "--encoding cp1252" in load(table).failures[0]
    assert load(table, encoding="cp1252").charts[0].patient.number == "\xc5-1"
    assert_clean(load(CLEAN.encode("utf-16"), encoding="utf-16"))


def test_the_uwhvf_release_is_read_by_age_with_its_sensitivities_alone(load):
    titles = "PatID Gender Eye FieldN Age Time_from_Baseline MS MTD PSD GH".split()  # noqa: SIM905
    titles += [f"{layer}_{number}" for layer in ("Sens", "TD", "PD") for number in range(1, 55)]
    deviations = ",".join("NA" if number in (26, 35) else "-2" for number in range(1, 55))
    visits = ("Right", 52.5, 0), ("Right", 54.5, 2), ("Left", 53.5, 0)
    points = ",".join([*(str(n / 2) for n in range(54)), deviations, deviations])
    rows = [f'647,"F","{eye}",1,{age},{years},25,-4,2,1,{points}' for eye, age, years in visits]
    loaded = load("\n".join([",".join(f'"{title}"' for title in titles), *rows]))
    (chart,) = loaded.charts
    assert (chart.patient.authority, chart.patient.number, chart.person.sex) == ("UWHVF", "647", Sex.FEMALE)
    ages = [
        (history.eye, round(history.age(e.day), 1)) for history in chart.histories() for e in history.exams
    ]
    assert ages == [(Eye.OD, 52.5), (Eye.OD, 54.5), (Eye.OS, 53.5)]
    exam = loaded.exams[0]
    assert (exam.sensitivity, exam.total_deviation, exam.values) == (
        tuple(n / 2 for n in range(54)),
        None,
        {},
    )


@pytest.mark.parametrize(
    ("name", "eyes", "exams"),
    [("grape", 186, 790), ("healthy_10-2", 55, 55), ("retest_24-2", 30, 360), ("uwhvf_fields", 1496, 7124)],
)
def test_public_data_sets_load_whole(name, eyes, exams):
    if not DATA.exists():
        pytest.skip("the public data sets are not at hand")
    histories = [history for _, history in read_histories([DATA / f"{name}.csv"], Settings())]
    assert (len(histories), sum(len(history.exams) for history in histories)) == (eyes, exams)


CELLS = st.sampled_from(
    [
        "",
        "OD",
        "1",
        "0.5",
        "-1",
        "1e999",
        "2020-01-01",
        "1/2/20",
        "9999-12-31 23:00-12",
        "0001-01-01",
        '"',
        "24-2",
    ]
) | st.text(max_size=6)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(CELLS, min_size=10, max_size=11), max_size=4))
def test_any_cells_give_exams_or_causes_and_never_a_crash(load, rows):
    header = "time,birth_date,age,pattern,md,vfi,s1,patient_id,eye,date\n"
    loaded = load(header + "\n".join(map(",".join, rows)), timezone="Europe/London")
    assert loaded.exams or loaded.failures
