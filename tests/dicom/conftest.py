from datetime import date, datetime, timedelta, timezone

import pytest

from ml.clinical.exams import Exam, Eye, Strategy
from ml.clinical.grids import Pattern


@pytest.fixture(scope="session")
def exam():
    """A left eye whose points all differ, so that a misplaced one shows."""
    return Exam(
        Eye.OS,
        date(2024, 3, 12),
        datetime(2024, 3, 12, 9, 42, tzinfo=timezone(timedelta(hours=-5))),
        {"md": -4.12, "psd": 6.3, "vfi": 88, "fovea": 35, "duration_s": 332, "false_positive_pct": 3},
        Pattern.P24_2,
        (-1.0, 0.0, *(n / 2 for n in range(10, 62))),
        tuple(None if n in (25, 34) else -n / 2 for n in range(54)),
        Strategy.SITA_FASTER,
    )
