from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gateway.record.chart import fold
from gateway.record.facts import Baseline, Demographics, ExamReport, Exclusion, Merge, Status, Unmerge, Unread
from gateway.record.findings import Layer
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Exam, Eye, Strategy
from ml.clinical.grids import Pattern
from tests.support.charts import facts, picture
from tests.support.facts import DAY, A, B, C, at, field, patch, report, withdrawal

LATER = date(2021, 3, 2)


def mds(*said, patient=A):
    """The chart's exams, which must not depend on the order of arrival."""
    assert picture(fold(said)) == picture(fold(reversed(said)))
    return [(e.exam.eye.value, e.exam.values.get("md")) for e in fold(said)[patient].exams]


def test_exams_are_in_date_order():
    assert mds(report("2", -4, day=LATER), report("1", -1)) == [("OD", -1), ("OD", -4)]


def test_a_final_result_outranks_a_later_preliminary_one():
    assert mds(report(md=-1, minute=9, status=Status.PRELIMINARY), report(md=-2)) == [("OD", -2)]


def test_a_correction_outranks_the_original_resent_with_a_new_time():
    assert mds(report(md=-2, minute=9), patch(values={"md": -3})) == [("OD", -3)]


def test_a_partial_correction_keeps_what_it_does_not_mention():
    original = report(sensitivity=(30.0,) * 54, values={"psd": 2.0, "vfi": 98.0})
    correction = patch(points={Layer.SENSITIVITY: (((-9, 21),), (12.0,))}, erased=["vfi"])
    (entry,) = fold([correction, original])[A].exams
    assert entry.exam.sensitivity == (12.0,) + (30.0,) * 53
    assert entry.exam.values == {"md": -2.0, "psd": 2.0}
    assert entry.observation_id == fold([original])[A].exams[0].observation_id


def test_a_correction_without_its_original_marks_the_chart_incomplete():
    assert fold([patch(values={"md": -3})])[A].incomplete


def test_one_order_number_may_cover_both_eyes_and_several_visits():
    said = report(md=-1), report(md=-2, eye=Eye.OS), report(md=-3, day=LATER)
    assert mds(*said) == [("OD", -1), ("OS", -2), ("OD", -3)]
    assert mds(*said, withdrawal(eye=Eye.OD, day=DAY)) == [("OS", -2), ("OD", -3)]


def test_one_order_may_hold_different_tests_of_one_moment():
    def exam(pattern=None, **values):
        return ExamReport(patient=A, key="K", exam=Exam(Eye.OD, DAY, field().time, values, pattern))

    said = [exam(Pattern.P24_2, md=-2), exam(Pattern.P10_2, md=-4), exam(iop=21), exam(acuity_logmar=0.2)]
    said += [patch(pattern=Pattern.P10_2, values={"md": -5}), patch(values={"iop": 12})]
    chart = fold(said)[A]
    assert len({e.observation_id for e in chart.exams}) == 4
    assert sorted(value for e in chart.exams for value in e.exam.values.values()) == [-5, -2, 0.2, 12]


def test_erasing_an_exams_only_value_withdraws_it():
    chart = fold([report(), patch(erased=["md"])])[A]
    assert (chart.exams, chart.incomplete) == ([], False)


def test_a_withdrawal_dated_otherwise_removes_nothing_and_marks_the_chart():
    said = report(), withdrawal(day=LATER)
    assert (mds(*said), fold(said)[A].incomplete) == ([("OD", -2)], True)


def test_a_correction_that_could_mean_either_eye_changes_neither():
    said = report(md=-1), report(md=-2, eye=Eye.OS), patch(values={"md": -9})
    assert mds(*said) == [("OD", -1), ("OS", -2)]
    assert fold(said)[A].incomplete


def test_a_correction_can_move_an_exam_to_the_other_eye():
    moved = patch(eye=Eye.OS, day=DAY, time=field().time, values={"md": -2})
    assert mds(report(), moved) == [("OS", -2)]


def test_points_are_never_kept_when_a_correction_changes_the_eye():
    said = report(sensitivity=(30.0,) * 54), patch(eye=Eye.OS, day=DAY, time=field().time, values={"md": -2})
    assert mds(*said) == []
    assert fold(said)[A].incomplete


def test_a_correction_can_move_an_exam_to_another_patient():
    said = report(), report(patient=B, minute=1, status=Status.CORRECTED)
    assert (mds(*said), mds(*said, patient=B)) == ([], [("OD", -2)])


def test_a_reused_order_number_takes_no_exam_from_another_patient():
    assert mds(report(), report(patient=B, minute=1, status=Status.CORRECTED, hour=11)) == [("OD", -2)]


def test_a_withdrawn_exam_returns_only_if_it_is_issued_again():
    assert mds(report(minute=9), withdrawal()) == []
    assert mds(report(minute=9, reported=at(9)), withdrawal()) == [("OD", -2)]


def test_the_same_exam_by_two_routes_counts_once_and_keeps_all_its_values():
    said = report("hl7", values={"psd": 3.0}), report("dicom", hour=None, sensitivity=(28.0,) * 54)
    (entry,) = fold(said)[A].exams
    assert (entry.exam.values["psd"], entry.exam.sensitivity[0]) == (3.0, 28.0)


def test_a_repeat_test_on_the_same_day_is_another_exam():
    assert mds(report("1", -2), report("2", -2.6, hour=10)) == [("OD", -2), ("OD", -2.6)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"strategy": Strategy.SITA_STANDARD}, {"strategy": Strategy.SWAP}),
        ({"values": {"false_positive_pct": 35}}, {"values": {"false_positive_pct": 2}}),
        ({"values": {"stimulus_size": 5}}, {"values": {"stimulus_size": 3}}),
    ],
)
def test_an_md_that_agrees_by_chance_does_not_make_two_tests_one(first, second):
    assert len(mds(report("1", **first), report("2", hour=10, **second))) == 2
    points = {"sensitivity": (28.0,) * 54}
    assert len(mds(report("1", **first, **points), report("2", hour=10, **second, **points))) == 1


def test_an_md_joins_points_that_came_without_one_only_if_no_other_could():
    points = ExamReport(patient=A, key="P", exam=Exam(Eye.OD, DAY, None, {}, Pattern.P24_2, (28.0,) * 54))
    assert mds(points, report("1", -2)) == [("OD", -2)]
    assert mds(points, report("1", -2), report("2", -5, hour=10)) == [("OD", None), ("OD", -2), ("OD", -5)]


@pytest.mark.parametrize("hours", [11, -8])
def test_a_copy_in_utc_counts_once_on_the_clinics_day(hours):
    local = datetime(2020, 3, 2, 9 if hours > 0 else 17, tzinfo=timezone(timedelta(hours=hours)))
    utc = local.astimezone(UTC)
    copy = ExamReport(patient=A, key="F", exam=replace(field(values={"psd": 3}), day=utc.date(), time=utc))
    for exam in replace(field(), time=local), field(hour=None, values={"psd": 3}):
        assert [e.exam.day for e in fold([copy, ExamReport(patient=A, key="H", exam=exam)])[A].exams] == [DAY]
    assert len(mds(copy, report("H", -6, hour=None))) == 2


def test_a_correction_by_one_route_puts_right_the_copy_from_another():
    both = report("HFA|1"), report("DICOM|1", hour=None)
    assert mds(*both, both[1], patch("HFA|1", values={"md": -6})) == [("OD", -6)]
    moved = patch("HFA|1", eye=Eye.OS, day=DAY, time=field().time, values={"md": -2})
    assert mds(*both, moved) == [("OS", -2)]
    # The same sender's other test, whose MD was entered for both.
    assert len(mds(both[0], report("HFA|2", hour=10), patch("HFA|1", values={"md": -6}))) == 2


def test_an_exam_with_no_time_of_day_moves_to_another_patient_by_its_day_and_numbers():
    for md, left in (-2, []), (-7, [("OD", -2)]):
        correction = patch(patient=B, eye=Eye.OD, day=DAY, values={"md": md})
        assert mds(report(hour=None), correction) == left


def test_a_correction_sent_after_the_clocks_change_still_moves_its_exam():
    said = {
        "day": DAY,
        "time": field().time.replace(tzinfo=timezone(timedelta(hours=1))),
        "values": {"md": -2},
    }
    assert mds(report(), patch(eye=Eye.OS, **said)) == [("OS", -2)]
    assert mds(report(), patch(patient=B, eye=Eye.OD, **said)) == []


def test_a_correction_that_changes_both_the_eye_and_the_md_marks_the_chart():
    for md, doubtful in (-2.3, False), (-9, True):
        moved = patch(eye=Eye.OS, day=DAY, time=field().time, values={"md": md})
        assert fold([report(), moved])[A].incomplete is doubtful


def test_merges_chain_and_take_in_results_sent_under_a_retired_number():
    said = Merge(patient=A, into=B, at=at(1)), Merge(patient=B, into=C, at=at(2)), report(minute=3)
    assert mds(*said, patient=C) == [("OD", -2)]
    assert (fold(said)[A].merged_into, fold(said)[A].exams) == (C, [])


def test_of_two_opposite_merges_the_later_holds():
    said = Merge(patient=A, into=B, at=at(1)), Merge(patient=B, into=A, at=at(2)), report(patient=B)
    assert mds(*said) == [("OD", -2)]


def test_undoing_a_merge_gives_each_patient_their_own_exams():
    undo = Unmerge(patient=A, into=B, at=at(2), by="admin")
    said = report("1", -1), report("2", -5, patient=B, day=LATER), Merge(patient=A, into=B, at=at(1)), undo
    assert (mds(*said), mds(*said, patient=B)) == ([("OD", -1)], [("OD", -5)])


def test_one_number_from_two_authorities_is_two_patients():
    assert mds(report("1"), report("2", -7, patient=PatientId("CLINIC", A.number), day=LATER)) == [("OD", -2)]


@pytest.mark.parametrize(("update_minute", "conflict"), [(None, True), (1, True), (9, False)])
def test_birth_dates_conflict_until_the_patient_index_settles_them(update_minute, conflict):
    right, wrong = Person(birth_date=date(1950, 1, 2)), Person(birth_date=date(1950, 2, 1))
    said = [report("1", person=right), report("2", minute=5, person=wrong, day=LATER)]
    if update_minute:
        said.append(Demographics(patient=A, at=at(update_minute), person=right))
    assert fold(said)[A].birth_date_conflict is conflict


def test_an_unread_exam_marks_the_chart_until_it_is_read():
    unread = Unread(patient=A, at=at(5), key="K")
    assert fold([unread, report(minute=1)])[A].incomplete
    assert not fold([unread, report(minute=6)])[A].incomplete


def test_decisions_outlive_corrections_and_can_be_undone():
    exam = fold([report()])[A].exams[0].exam.id
    said = [
        report(),
        patch(values={"md": -3}),
        Exclusion(patient=A, at=at(3), by="clinician", exam=exam),
        Baseline(patient=A, at=at(3), by="clinician", eye=Eye.OD, day=DAY),
    ]
    history = fold(said)[A].history(Eye.OD)
    assert (history.excluded, history.baseline) == ({exam}, DAY)
    said.append(Exclusion(patient=A, at=at(4), by="clinician", exam=exam, undone=True))
    assert fold(said)[A].history(Eye.OD).excluded == set()


_routes = st.builds(
    report,
    st.sampled_from(["H|1", "H|2", "D|1", "F"]),
    st.sampled_from([-2.0, -2.04, -2.08, -6.0]),
    minute=st.integers(0, 1),
    status=st.sampled_from([Status.FINAL, Status.CORRECTED]),
    day=st.sampled_from([DAY, DAY + timedelta(1)]),
    hour=st.sampled_from([None, 9, 10]),
    values=st.sampled_from([{}, {"psd": 3.0}]),
)


@given(st.lists(facts, max_size=10) | st.lists(_routes, max_size=8), st.data())
def test_any_order_and_any_duplication_give_one_chart(said, data):
    repeats = data.draw(st.lists(st.sampled_from(said), max_size=4)) if said else []
    assert picture(fold(data.draw(st.permutations(said + repeats)))) == picture(fold(said))
