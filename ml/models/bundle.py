"""A model bundle: a folder with the weights, and a manifest that says what they are."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError

from ml.errors import IsopterError
from ml.models.predictor import Predictor

FORMAT = 1  # raised whenever the features or the networks change their meaning
SHIPPED = Path(__file__).parents[1] / "bundle"
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"


class BundleError(IsopterError):
    """The bundle is missing, corrupt or made for another version of Isopter."""


class Cohort(msgspec.Struct, frozen=True):
    """Counts alone: a bundle holds nothing about any one patient."""

    patients: int
    eyes: int
    fields: int
    fields_with_points: int
    central_pairs: int  # real 24-2s with a 10-2 within 30 days


class Provenance(msgspec.Struct, frozen=True):
    seed: int
    trained_on: Cohort
    validated_on: Cohort
    simulated_eyes: int
    central_validated: bool  # on real 24-2/10-2 pairs
    tuned_from: str | None = None  # the version of the bundle that training started from

    def __str__(self) -> str:
        eyes = self.trained_on.eyes + self.validated_on.eyes
        origin = f"tuned from {self.tuned_from}" if self.tuned_from else "trained"
        return f"{origin} on {eyes:,} eyes; 10-2 {'validated' if self.central_validated else 'preliminary'}"


class _Format(msgspec.Struct):
    format: int


class Manifest(_Format):
    version: str
    sha256: str  # of the weights
    provenance: Provenance


def _read_manifest(text: bytes) -> Manifest:
    found = msgspec.json.decode(text, type=_Format).format
    if found != FORMAT:
        raise BundleError(
            f"The bundle has format {found}, and this Isopter reads format {FORMAT}. Train it again."
        )
    return msgspec.json.decode(text, type=Manifest)


def _version(weights: bytes, provenance: Provenance) -> str:
    return f"{FORMAT}.{sha256(weights + msgspec.json.encode(provenance)).hexdigest()[:10]}"


@dataclass(frozen=True)
class ModelBundle:
    manifest: Manifest
    predictor: Predictor
    device: str

    @property
    def version(self) -> str:
        return self.manifest.version

    @classmethod
    def load(cls, path: Path | None = None, device: str | None = None) -> "ModelBundle":
        """The bundle in the folder `path`, or the shipped one, on the GPU where there is one."""
        return cls.from_files(read_files(path), device)

    @classmethod
    def from_files(cls, files: dict[str, bytes], device: str | None = None) -> "ModelBundle":
        predictor = Predictor()
        try:
            manifest, stored = _read_manifest(files[MANIFEST]), files[WEIGHTS]
            if sha256(stored).hexdigest() != manifest.sha256:
                raise BundleError("The bundle's weights do not match their checksum. Copy it again.")
            if manifest.version != _version(stored, manifest.provenance):
                raise BundleError("The bundle's manifest was changed after training. Copy it again.")
            weights = safetensors.torch.load(stored)
            predictor.load_state_dict(weights)
        except (KeyError, msgspec.DecodeError, SafetensorError, RuntimeError) as fault:
            raise BundleError(f"The bundle is corrupt, or does not fit these models: {fault}") from fault
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise BundleError("The bundle's weights are not all finite. Train it again.")
        device = device or best_device()
        # In single precision, the batch's size and the device would decide which way some values round.
        return cls(manifest, predictor.to(device, torch.float64).eval().requires_grad_(False), device)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def read_files(path: Path | None = None) -> dict[str, bytes]:
    folder = path or SHIPPED
    try:
        return {name: (folder / name).read_bytes() for name in (MANIFEST, WEIGHTS)}
    except OSError as fault:
        raise BundleError(f"{folder} is not a model bundle: {fault.strerror}: {fault.filename}") from fault


def pack(predictor: Predictor, provenance: Provenance) -> dict[str, bytes]:
    state = {
        name: value.to("cpu", torch.float32).contiguous() for name, value in predictor.state_dict().items()
    }
    weights = safetensors.torch.save(state)
    manifest = Manifest(FORMAT, _version(weights, provenance), sha256(weights).hexdigest(), provenance)
    return {MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)) + b"\n", WEIGHTS: weights}


def write_files(files: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
