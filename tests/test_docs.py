"""The manual's examples run, and its links and settings are real."""

import contextlib
import importlib
import json
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import typer

from gateway.settings import Section
from isopter import cli
from tests.support.gateway import ISOPTER, Gateway, environment
from tests.support.programs import free_port, program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), names)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def every_setting():
    for package in "gateway", "workers":
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)

    def settings(section):
        return set(section.model_fields).union(*map(settings, section.__subclasses__()))

    return settings(Section)


def test_every_setting_is_in_the_manual():
    documented = set(re.findall(r"ISOPTER_(\w+)", "".join(page.read_text() for page in PAGES)))
    assert {name.upper() for name in every_setting()} - documented == set()


def test_the_doctor_knows_every_setting_and_points_out_a_misspelt_one(tmp_path):
    # In a process of its own, which has imported no more than the command does.
    env = environment(**dict.fromkeys(every_setting(), "") | {"retenton_days": 30})
    done = subprocess.run([ISOPTER, "doctor"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert re.findall(r"(\w+) is not a setting", done.stdout) == ["ISOPTER_RETENTON_DAYS"]
    assert "Did you mean ISOPTER_RETENTION_DAYS?" in done.stdout


def test_every_command_option_and_example_file_in_the_manual_exists():
    unknown = []
    for page in PAGES:
        text = page.read_text()
        unknown += [
            path for path in re.findall(r"docs/examples[\w/.-]*\w", text) if not (ROOT / path).exists()
        ]
        for line in re.findall(r"(?:^ *|`|\$\(|uv run )isopter ([a-z][^`#|&\n]*)", text, re.M):
            command, words = typer.main.get_command(cli.app), line.split()
            while words and hasattr(command, "commands"):
                command = command.commands.get(words.pop(0))
            options = {
                name for one in getattr(command, "params", []) for name in one.opts + one.secondary_opts
            }
            if command is None or not set(re.findall(r"--[a-z-]+", line)) <= options:
                unknown.append(f"{page.name}: isopter {line}")
    assert unknown == []


def test_the_engineers_walk_through_ends_with_one_record_from_four_routes(tmp_path):
    program("storescu"), program("curl")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    mllp, http, dicom = free_port(), free_port(), free_port()
    page = (ROOT / "docs/engineers.md").read_text().replace("8080", str(http)).replace("11112", str(dicom))
    setup, *steps, read = re.findall(r"```sh\n(.*?) *```", page, re.S)
    env = environment(mllp_port=mllp, http_port=http, data_dir=tmp_path / "data")
    env["PATH"] = f"{Path(ISOPTER).parent}{os.pathsep}{env['PATH']}"

    def shell(script):
        return subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)

    exported = dict(pair.split("=", 1) for pair in shell(f"{setup}env -0").stdout.split("\0") if pair)
    site = {name[8:].lower(): value for name, value in exported.items() if name.startswith("ISOPTER_")}
    with contextlib.chdir(tmp_path), Gateway(tmp_path, **site) as gateway:
        held = shell(setup + steps[0]).stdout
        assert ": AE " in held and re.search(r"```text\n *(.*)", page)[1] in held
        for step in steps[1:]:
            done = shell(f"set -e\n{setup}{step}")
            assert done.returncode == 0, done.stdout + done.stderr
        gateway.settle()
        assert gateway.status()["held"] == 0
        found = json.loads(shell(setup + read).stdout)
    # For each eye: five rows of the table, the HL7 message, and either the FHIR or the DICOM field.
    assert [len(entry["resource"]["basis"]) >= 7 for entry in found["entry"]] == [True, True]
