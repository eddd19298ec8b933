"""Facts that collide as often as possible, and what of a chart must come out the same."""

from datetime import date

from hypothesis import strategies as st

from gateway.record.facts import Demographics, Merge, Status
from gateway.record.identity import Person
from ml.clinical.exams import Eye
from tests.support.facts import DAY, A, B, C, at, field, patch, report, withdrawal

_patients, _minutes, _keys = st.sampled_from([A, B, C]), st.integers(0, 3), st.sampled_from("KL")
_eyes, _days = st.sampled_from(Eye), st.sampled_from([DAY, date(2021, 3, 2)])
_mds = st.sampled_from([-1.0, -2.0, -6.0])
_people = st.builds(Person, birth_date=st.sampled_from([None, date(1950, 1, 2), date(1950, 2, 1)]))
_statuses = st.sampled_from([Status.PRELIMINARY, Status.FINAL, Status.CORRECTED])

facts = st.one_of(
    st.builds(report, _keys, _mds, _patients, _minutes, _statuses, _people, eye=_eyes, day=_days),
    st.builds(report, _keys, _mds, _patients, _minutes, person=_people, eye=_eyes, day=_days),
    st.builds(
        patch,
        _keys,
        _patients,
        _minutes,
        eye=st.none() | _eyes,
        day=st.just(DAY),
        time=st.just(field().time),
        values=st.fixed_dictionaries({"md": _mds}),
    ),
    st.builds(withdrawal, _keys, _patients, _minutes, eye=st.none() | _eyes),
    st.builds(Merge, patient=_patients, into=_patients, at=_minutes.map(at)),
    st.builds(Demographics, patient=_patients, at=_minutes.map(at), person=_people),
)


def picture(charts):
    return {
        patient: (chart.merged_into, chart.person, [e.observation_id for e in chart.exams], chart.histories())
        for patient, chart in charts.items()
    }
