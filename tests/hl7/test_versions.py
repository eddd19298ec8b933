"""Preliminary, corrected and withdrawn results, as they end up on the chart in any order of arrival."""

from itertools import permutations

import pytest

from gateway.record.facts import Status
from gateway.record.messages import State
from tests.hl7.messages import (
    SENS,
    charted,
    charts,
    eye,
    grid,
    join,
    md,
    msh,
    obr,
    obx,
    oru,
    pid,
    points,
    read,
)

PSD = "131249^PSD^DCM"
ORIGINAL = oru(eye(), md("-4"), obx(PSD, 3), *points())


def later(*results, day=13, **order):
    return join(msh(f7=f"202403{day}101500-0500"), pid(), obr(**order), *results)


def outcome(*bodies, **settings):
    states = [charted(*order, **settings) for order in permutations(bodies)]
    assert all(state == states[0] for state in states)
    assert not any(chart.incomplete for chart in charts(*bodies, **settings).values())
    return states[0]


@pytest.mark.parametrize(
    ("order", "result", "status"),
    [
        ("F", "F", Status.FINAL),
        ("", "", Status.FINAL),
        ("P", "P", Status.PRELIMINARY),
        ("A", "F", Status.PRELIMINARY),
        ("F", "R", Status.PRELIMINARY),
        ("C", "F", Status.CORRECTED),
        ("F", "C", Status.CORRECTED),
        ("X", "F", Status.WITHDRAWN),
        ("F", "W", Status.WITHDRAWN),
        ("F", "X", Status.WITHDRAWN),
    ],
)
def test_the_order_and_its_results_give_the_status(order, result, status):
    assert [fact.status for fact in read(later(eye(), md(f11=result), f25=order)).facts] == [status]


def test_a_correction_may_hold_only_what_changed():
    point = obx(SENS, 33, f4="-9,21", f11="C")
    (found,) = outcome(ORIGINAL, later(md("-5", f11="C"), f25="C"), later(eye(), point, day=14, f25="C"))
    assert (found.values, found.sensitivity) == ({"md": -5, "psd": 3}, (33, *grid()[1:]))


@pytest.mark.parametrize("removal", [obx(PSD, 3, f11="D"), obx(PSD, '""', f11="C")])
def test_one_deleted_value_leaves_the_exam(removal):
    (found,) = outcome(ORIGINAL, later(removal, f25="C"))
    assert (found.values, found.sensitivity) == ({"md": -4}, grid())


def test_a_sender_that_corrects_by_resending_replaces_the_whole_exam(mapped):
    (found,) = outcome(ORIGINAL, later(eye(), md("-5"), f25="C"), **mapped("corrections: whole"))
    assert (found.values, found.sensitivity) == ({"md": -5}, None)


@pytest.mark.parametrize(
    "withdrawal",
    [
        later(f25="X"),
        later(eye(f11="W"), md("-4", f11="W"), f25="C"),
        later(md("-4", f11="W"), f25="C"),
        later(eye(), md("", f11="D"), *points(f11="D"), f25="C"),
        join(msh(f7="20240313101500-0500"), pid(), "ORC|CA", obr(f25="")),
    ],
)
def test_a_withdrawal_removes_the_exam_even_if_the_original_is_resent(withdrawal):
    assert outcome(ORIGINAL, withdrawal, ORIGINAL) == []


def test_a_withdrawal_leaves_the_other_eye_and_the_other_pattern():
    central = oru(eye(), obx("PATTERN^^99ISO", "10-2"), md("-9"))
    withdrawal = later(eye(f11="D"), obx("PATTERN^^99ISO", "24-2", f11="D"), md(f11="D"), f25="C")
    left = outcome(ORIGINAL, oru(eye("OS"), md()), central, withdrawal)
    assert {(found.eye, found.pattern) for found in left} == {("OS", "24-2"), ("OD", "10-2")}


def test_a_preliminary_result_can_be_made_final_without_its_values():
    preliminary = oru(eye(), md("-4"), *points(), order=obr(f25="P"))
    confirmed = later(
        eye(f11="U"), md("", f11="U"), *(obx(SENS, "", f4=at, f11="U") for at in ("3,3", "9,3"))
    )
    (chart,) = charts(confirmed, preliminary).values()
    assert [(e.status, e.exam.values, e.exam.sensitivity) for e in chart.exams] == [
        ("final", {"md": -4}, grid())
    ]


def test_a_correction_is_checked_as_far_as_it_can_be():
    assert "right eye's grid" in read(later(eye("OS"), *points("OD"), f25="C")).problems[0].cause


@pytest.mark.parametrize("body", [later(f25="I"), later(eye(), md("", f11="I"))])
def test_an_order_with_no_result_yet_is_skipped(body):
    assert read(body).state is State.SKIPPED


def test_a_reused_control_id_is_not_a_duplicate():
    assert len(outcome(ORIGINAL, oru(order=obr(f3="VF2", f7="20230101")))) == 2


def zoneless(time, value, **order):
    return oru(eye(), md(value), header=msh(f7="20240312180000"), order=obr(f7=f"20240312{time}", **order))


def test_two_tests_under_one_order_are_told_apart_by_the_clock_where_no_zone_is_known():
    sent = zoneless("0900", "-4"), zoneless("1100", "-6"), zoneless("110000", "-7", f25="C")
    assert sorted(exam.values["md"] for exam in charted(*sent)) == [-7, -4]


def test_an_exam_keeps_its_id_when_the_gateway_is_given_a_zone():
    body = zoneless("0900", "-4")
    assert charted(body)[0].id == charted(body, timezone="Asia/Tokyo")[0].id
