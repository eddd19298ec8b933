"""A flag or a model that is only half added stops the import, and never borrows another's behaviour."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ml

END = "    # fmt: on\n"
MODEL = (
    '    DRIVING = "driving", ModelSpec("Driving", "Risk", "Fails", "it fails", (0, "1"), 0.1, 0.5, 0.9)\n'
)
FIELD = "    central_field: CentralField | None = None\n"
WITH_MODEL = ("results/model_table.py", END, MODEL)
WITH_RESULT = ("results/__init__.py", FIELD, "    driving: Risk | None = None\n")
WITH_PROBABILITY = [
    ("models/predictor.py", "    central_field: Floats", "    driving: Floats\n"),
    ("models/estimates.py", "    central_field: float\n", "    driving: float\n"),
]


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ([("results/flag_table.py", END, '    NEW = "new"\n')], "The flag new needs a FlagSpec"),
        (
            [("results/flag_table.py", END, '    NEW = "new", FlagSpec("New")\n')],
            "no rule in ml/verdict: new",
        ),
        ([WITH_MODEL], "lacks {'driving'}"),
        ([WITH_MODEL, WITH_RESULT], "Predictions and Estimates need a field"),
        ([WITH_MODEL, WITH_RESULT, *WITH_PROBABILITY], "No module named 'ml.models.driving'"),
    ],
)
def test_a_missing_part_fails_at_import(tmp_path, edits, complaint):
    copy = shutil.copytree(Path(ml.__file__).parent, tmp_path / "ml")
    for name, before, line in edits:
        (copy / name).write_text((copy / name).read_text().replace(before, line + before))
    run = subprocess.run([sys.executable, "-c", "import ml.assess"], cwd=tmp_path, capture_output=True)
    assert complaint in run.stderr.decode()
