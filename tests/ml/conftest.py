import pytest

from ml.assess import assess
from ml.models.bundle import ModelBundle
from tests.ml.eyes import history


@pytest.fixture(scope="session")
def bundle():
    return ModelBundle.load()


@pytest.fixture(scope="session")
def judge(bundle):
    """The assessment of one eye with these exams."""
    return lambda exams, **more: assess([history(exams, **more)], bundle)[0]
