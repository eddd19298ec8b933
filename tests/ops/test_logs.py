"""What libraries log, and what is raised where nothing can catch it."""

import json
import subprocess
import sys

PROGRAM = """
import logging, sys, warnings
from gateway.runtime import logs
from gateway.settings import Settings
logs.configure(Settings())
logs.log_crashes()
name, library = sys.argv[1], logging.getLogger("library")

class Broken:
    def __del__(self):
        raise ValueError(name)

library.warning("Cannot read %s", name)
library.warning("Invalid request received.")
library.warning(f"Cannot read {name}")
library.warning(f"Cannot read {name} in %s", "a file")
library.error(ValueError(name))
warnings.warn(name)
Broken()
raise ValueError(name)
"""


def test_only_a_librarys_own_words_are_logged(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    log = subprocess.run([sys.executable, program, "Unmistakable"], capture_output=True, text=True).stderr
    lines = [json.loads(line) for line in log.splitlines()]
    assert "Unmistakable" not in log
    assert [line["event"] for line in lines] == ["library"] * 6 + ["cleanup_failed", "crashed"]
    assert [line["text"] for line in lines[:3]] == ["Cannot read %s", "Invalid request received.", ""]
    assert lines[2]["line"] == "program:15"
