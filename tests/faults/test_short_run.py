"""Each fault once, on a small clinic. `run` itself asserts that nothing is lost, doubled or stale."""

import pytest

from tests.faults.run import run
from tests.faults.site import NoDisk
from tests.support.programs import lacking


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("postgresql", "faults"), [(False, 6), (True, 11)], ids=["sqlite", "postgresql"])
def test_no_fault_loses_a_message_or_changes_a_result(tmp_path, postgresql, faults):
    size = {"messages": 1200, "faults": faults, "outage_seconds": 0, "workers": 2}
    try:
        report = run(tmp_path, postgresql=postgresql, hapi=False, **size)
    except NoDisk:
        lacking("only root can mount a disk to fill")
    assert len(report["faults"]) == faults
    assert report["answers"]["AA"] == report["messages"]
    assert report["answers"]["none"] > 0
