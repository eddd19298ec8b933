"""The classical analysis beside PyVisualFields: agreement, then speed, then false alarms on real retests.

uv run --with PyVisualFields==2.0.9 python benchmarks/classical.py DATA_DIR
"""

import contextlib
import io
import sys
import time
import timeit
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PyVisualFields import visualFields as peer

from ml.clinical.analysis import analyse
from ml.clinical.events import Alert, events
from ml.clinical.exams import Exam, Eye, History
from ml.clinical.fitting import Sample, fit_change_limits
from ml.clinical.grids import Pattern
from ml.clinical.indices import indices
from ml.clinical.norms import LEVELS, normal
from ml.clinical.regression import POINT_EXCESS, fit_lines, point_changes, poplr
from ml.clinical.staging import STAGES, stage

P24 = Pattern.P24_2
NUMBERS = range(1, 55)


def columns(prefix):
    return [f"{prefix}{n}" for n in NUMBERS]


def read(path):
    table = pd.read_csv(path, parse_dates=["date"]).rename(columns={f"s{n}": f"l{n}" for n in NUMBERS})
    table[columns("l")] = table[columns("l")].clip(lower=0)
    return table[["patient_id", "eye", "date", "age", *columns("l")]]


def eyes_of(table):
    return [eye.reset_index(drop=True) for _, eye in table.groupby(["patient_id", "eye"])]


def as_history(eye):
    exams = tuple(
        Exam(Eye.OD, day.date(), pattern=P24, sensitivity=tuple(points))
        for day, points in zip(eye.date, eye[columns("l")].to_numpy().tolist(), strict=True)
    )
    return History(Eye.OD, exams, exams[0].day - timedelta(round(eye.age[0] * 365.25)))


def peer_indices(table):
    td, tdp, _, _, pattern, pdp, _ = peer.py_getallvalues(table)
    parts = td[columns("td")], tdp[columns("tdp")], pattern[columns("pd")], pdp[columns("pdp")]
    points = pd.concat([table, *parts], axis=1)
    with contextlib.redirect_stdout(io.StringIO()):
        return points, peer.getgl(points)


def peer_series(eye, with_poplr):
    points, overall = peer_indices(eye)
    trends = peer.glr(overall, "md"), peer.glr(overall, "vfi"), peer.plr(points, "td")
    return trends, peer.poplr(points, "td") if with_poplr else None


def our_series(history, with_poplr):
    analysis = analyse(history)
    return analysis, analysis.pointwise.poplr() if with_poplr else None


def compare(name, ours, theirs):
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    both = np.isfinite(ours + theirs)
    gap, r = (ours - theirs)[both], np.corrcoef(ours[both], theirs[both])[0, 1]
    print(f"| {name} | {gap.mean():+.2g} | {gap.std():.2g} | {r:.4f} |")


def agreement(table):
    print(f"\n| Ours less theirs, {len(table):,} fields | Mean | SD | Correlation |\n|---|---|---|---|")
    points, overall = peer_indices(table)
    ours = indices(P24, table[columns("l")], table.age)
    compare("Total deviation, dB", ours.td, points[columns("td")])
    compare("Pattern deviation, dB", ours.pd, points[columns("pd")])
    for name, column in ("md", "tmd"), ("psd", "psd"), ("vfi", "vfi"):
        compare(name.upper(), getattr(ours, name), overall[column])
    rates, slopes, point_p, eye_p = [], [], [], []
    for eye in eyes_of(table)[::5]:
        (md, _, pointwise), permuted = peer_series(eye, with_poplr=True)
        line = analyse(as_history(eye)).md[0].line
        rates += [(line.rate, md["sl"])] if line else []
        # Given the same deviations, the statistics themselves must agree.
        lines = fit_lines(pointwise["years"], pointwise["data"])
        slopes.append((lines.slope, list(pointwise["sl"].values())))
        point_p.append((lines.p, list(pointwise["pval"].values())))
        eye_p.append((poplr(pointwise["years"], pointwise["data"]), permuted["cslp"]))
    named = {"MD rate, dB/y": rates, "Point rate": slopes, "Point p": point_p, "PoPLR p": eye_p}
    for name, pairs in named.items():
        compare(f"{name}, {len(pairs)} eyes", *zip(*pairs, strict=True))
    seeing = ~np.isnan(ours.td)
    for name, levels in ("tdp", ours.td_level), ("pdp", ours.pd_level):
        theirs = (points[columns(name)].to_numpy()[..., None] <= LEVELS).sum(axis=-1)
        same, near = ((abs(levels - theirs) <= gap)[seeing].mean() for gap in (0, 1))
        print(f"{name}: the same level at {same:.1%} of points, within one at {near:.1%}")


def milliseconds(call):
    call()
    return 1000 * min(timeit.repeat(call, timer=time.process_time, number=3, repeat=7)) / 3


def speed(table, long_eye):
    print("\n| CPU time | PyVisualFields, ms | Isopter, ms | Times faster |\n|---|---|---|---|")
    ten_times = pd.concat([long_eye] * 10, ignore_index=True)
    ten_times["date"] = long_eye.date[0] + pd.to_timedelta(30 * ten_times.index, unit="D")
    jobs = {
        f"{len(eye)} tests{', with PoPLR' * with_poplr}": (
            partial(peer_series, eye, with_poplr),
            partial(our_series, as_history(eye), with_poplr),
        )
        for with_poplr in (False, True)
        for eye in (long_eye[:5], long_eye, ten_times)
    }
    arrays = table[columns("l")].to_numpy(), table.age.to_numpy()
    jobs[f"Indices of {len(table):,} fields"] = partial(peer_indices, table), partial(indices, P24, *arrays)
    for name, calls in jobs.items():
        theirs, ours = map(milliseconds, calls)
        print(f"| {name} | {theirs:.1f} | {ours:.2f} | {theirs / ours:.0f} |")


def false_alarms(retest):
    """Each eye in 100 orders, half a year apart, under change limits fitted without it."""
    random, years, alarms = np.random.default_rng(0), np.arange(12) / 2, []
    for patient in np.unique(retest.patients):
        own = retest.patients == patient
        limits = fit_change_limits(Sample(P24, *(part[~own] for part in retest[1:])))
        ages = retest.ages[own]
        for _ in range(100):
            found = indices(P24, random.permutation(retest.sensitivity[own]), ages)
            alerts = events(found, normal(P24, ages), limits).alerts
            rule = point_changes(fit_lines(years, found.td)).sum() <= -POINT_EXCESS
            p_values = fit_lines(years, found.md).p, poplr(years, found.td)
            alarms.append([Alert.POSSIBLE in alerts, Alert.LIKELY in alerts, rule, *np.less(p_values, 0.05)])
    names = (
        "GPA-style possible, ever",
        "GPA-style likely, ever",
        "Pointwise rule",
        "MD p < 0.05",
        "PoPLR p < 0.05",
    )
    print("\n| 12 tests of a stable eye | False alarms |\n|---|---|")
    for name, share in zip(names, np.mean(alarms, axis=0), strict=True):
        print(f"| {name} | {share:.1%} |")


def healthy_stages(healthy):
    stages = stage(indices(P24, healthy.sensitivity, healthy.ages), healthy.sensitivity)
    print("\nStages of healthy fields:", dict(Counter(STAGES[n].value for n in stages)))


if __name__ == "__main__":
    data = Path(sys.argv[1])
    fields = read(data / "uwhvf_fields.csv")
    adult = fields.groupby("patient_id").age.transform("min") >= 18
    agreement(fields[adult].reset_index(drop=True))
    speed(fields, max(eyes_of(read(data / "long_series_24-2.csv")), key=len))
    false_alarms(Sample.read(data / "retest_24-2.csv", P24))
    healthy_stages(Sample.read(data / "healthy_24-2.csv", P24))
