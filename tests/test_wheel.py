import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.gateway import environment
from tests.support.programs import program

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_the_demo_away_from_the_checkout(tmp_path):
    subprocess.run(
        [program("uv"), "build", "--wheel", "--quiet", "--out-dir", tmp_path], cwd=ROOT, check=True
    )
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    env = environment(mllp_port=0, http_port=0) | {"PYTHONPATH": str(site)}
    script = (
        "from gateway.store.migrations import SCRIPTS; print(SCRIPTS); from isopter.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "demo", "--exit", "--patients", "3"]
    shown = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert shown.startswith(str(site / "gateway/store/alembic"))
    assert "The most pressing eyes" in shown

    kept = subprocess.run(
        ["git", "ls-files", "gateway", "ml", "fhir_profiles"], cwd=ROOT, capture_output=True, text=True
    )
    assert [name for name in kept.stdout.split() if not (site / name).exists()] == []
