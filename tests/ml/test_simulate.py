import subprocess
import sys
from datetime import date

import msgspec
import pytest

from ml.assess import assess
from ml.clinical.exams import MEASURES
from ml.results import FlagCode
from ml.simulate import clinic
from ml.simulate.patients import Story
from tests.ml.eyes import codes

TODAY = date(2026, 6, 1)


def test_a_clinic_is_seeded_storable_and_within_every_limit():
    patients = clinic(30, 4, TODAY)
    assert msgspec.json.encode(patients) == msgspec.json.encode(clinic(30, 4, TODAY))
    exams = [exam for patient in patients for eye in patient for exam in eye.exams]
    assert max(exam.day for exam in exams) <= TODAY
    assert len({exam.id for exam in exams}) == len(exams)
    assert all(
        MEASURES[name].low <= v <= MEASURES[name].high for exam in exams for name, v in exam.values.items()
    )


@pytest.fixture(scope="module")
def clinics():
    return [clinic(len(Story), seed, TODAY) for seed in range(5)]


@pytest.mark.parametrize(
    ("story", "code"),
    [
        (Story.RAPID, FlagCode.RAPID_WORSENING),
        (Story.ACCELERATING, FlagCode.ACCELERATION),
        (Story.ADVANCED, FlagCode.AT_FLOOR),
        (Story.CATARACT, FlagCode.POSSIBLY_CATARACT),
        (Story.HOMONYMOUS, FlagCode.POSSIBLY_NEUROLOGICAL),
        (Story.UNRELIABLE, FlagCode.TEST_LEFT_OUT),
        (Story.STRATEGY_CHANGE, FlagCode.STRATEGY_CHANGE),
    ],
)
def test_a_story_mostly_raises_its_flag(clinics, bundle, story, code):
    number = list(Story).index(story)
    assert (
        sum(any(code in codes(eye) for eye in assess(patients[number], bundle)) for patients in clinics) >= 3
    )


def test_the_simulator_does_not_load_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, ml.simulate; sys.exit('torch' in sys.modules)"], check=True
    )
