"""The checks that need torch: the device, and the model bundle that a worker here would load."""

import contextlib
import shutil
from collections.abc import Iterator

import torch

from gateway.doctor import Check, Finding, Level, connect
from gateway.settings import Settings
from gateway.store import bundles, health
from gateway.store.database import StoreUnavailable
from ml.models.bundle import Bundle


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
        fix = (
            f"Update the driver for CUDA {torch.version.cuda}"
            if torch.version.cuda
            else "Install torch with CUDA"
        )
        yield Finding(Level.WARN, "An NVIDIA driver is installed, but torch sees no GPU.", f"{fix}.")
    else:
        yield Finding(Level.OK, "None: the models run on the CPU.")


def _bundle(settings: Settings) -> Iterator[Finding]:
    files = None
    if db := connect(settings):
        # The database's own check reports an outage.
        with contextlib.closing(db), contextlib.suppress(StoreUnavailable):
            if not health.inspect(db).behind and (active := bundles.active(db)):
                files = bundles.content(db, active)
    bundle = Bundle.load(device="cpu") if files is None else Bundle.from_files(files, "cpu")
    yield Finding(
        Level.OK, f"The {'shipped' if files is None else 'active'} bundle, {bundle.version}, loads."
    )


CHECKS: dict[str, Check] = {"GPU": _gpu, "models": _bundle}
