"""The checks that need a worker's modules: every setting, the device, and the model bundle."""

import contextlib
import difflib
import os
import shutil
from collections.abc import Iterator

import torch

from gateway.doctor import Check, Finding, Level, connect
from gateway.settings import Section, Settings
from gateway.store import health, model_bundles
from gateway.store.database import StoreUnavailable
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from workers.worker import WorkerSettings

# Read by `isopter move` and by Docker Compose.
_OTHER_VARIABLES = {"MOVE_TO", "ENV_FILE", "TLS_DIR"}


def _sections(parent: type[Section] = Section) -> Iterator[type[Section]]:
    for section in parent.__subclasses__():
        yield section
        yield from _sections(section)


def _settings(settings: Settings) -> Iterator[Finding]:
    """A misspelt name is otherwise ignored, and its default stands."""
    known = {name.upper() for section in _sections() for name in section.model_fields}
    for name in sorted({name.upper() for name in settings.given} - known - _OTHER_VARIABLES):
        meant = difflib.get_close_matches(name, known, 1)
        fix = f"Did you mean ISOPTER_{meant[0]}?" if meant else ""
        yield Finding(Level.WARN, f"ISOPTER_{name} is not a setting, and is ignored.", fix)
    for section in _sections():
        try:
            settings.section(section)
        except IsopterError as fault:
            yield Finding(Level.FAIL, str(fault))


def _threads(settings: Settings) -> Iterator[Finding]:
    threads, cores = settings.section(WorkerSettings).worker_threads, os.cpu_count() or 1
    text = f"Threads for each worker: {threads}. Cores here: {cores}."
    if threads > cores:
        yield Finding(Level.WARN, text, "Lower ISOPTER_WORKER_THREADS.")
    else:
        yield Finding(Level.OK, text)


def _gpu(_: Settings) -> Iterator[Finding]:
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").sum().item()
        except RuntimeError as error:
            fix = "Install a build of torch for this GPU, or hide it with CUDA_VISIBLE_DEVICES=''."
            yield Finding(Level.FAIL, f"The GPU cannot compute: {str(error).splitlines()[0]}", fix)
        else:
            yield Finding(Level.OK, f"{torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}.")
    elif shutil.which("nvidia-smi"):
        cuda = torch.version.cuda
        fix = f"Update the driver for CUDA {cuda}" if cuda else "Install torch with CUDA"
        yield Finding(Level.WARN, "An NVIDIA driver is installed, but torch sees no GPU.", f"{fix}.")
    else:
        yield Finding(Level.OK, "None: the models run on the CPU.")


def _bundle(settings: Settings) -> Iterator[Finding]:
    files = None
    if db := connect(settings):
        # The database's own check reports an outage.
        with contextlib.closing(db), contextlib.suppress(StoreUnavailable):
            if not health.inspect(db).behind and (active := model_bundles.active(db)):
                files = model_bundles.content(db, active)
    bundle = ModelBundle.load(device="cpu") if files is None else ModelBundle.from_files(files, "cpu")
    which = "shipped" if files is None else "active"
    yield Finding(Level.OK, f"The {which} bundle, {bundle.version}, loads.")


CHECKS: dict[str, Check] = {"settings": _settings, "worker": _threads, "GPU": _gpu, "models": _bundle}
