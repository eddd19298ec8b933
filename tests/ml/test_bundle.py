import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ml.assess import assess
from ml.models.bundle import MANIFEST, WEIGHTS, BundleError, ModelBundle, pack, read_files
from ml.models.encode import encode
from ml.models.predictor import Predictor
from ml.selection import select
from tests.ml.eyes import ARCUATE, field, history, reading

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "bundle-1"


def recorded_numbers(bundle):
    exams = [field(year, (8 + 2 * year) * ARCUATE) for year in range(5)]
    eye = history([*exams, reading(1, rnfl_mean=80, iop=21), reading(4, rnfl_mean=75)])
    # The networks' own outputs: how they are reconciled belongs to the release, and not to the bundle.
    found = bundle.predictor.predict(encode([select(eye)]), [5.0])
    risks = np.concatenate([found.progression, found.rapid_worsening, found.central_field])
    return {
        "intervals": np.concatenate([found.rate[0], found.vfi_rate[0], found.md_forecast[0, 0]]).round(2),
        "risks": risks.clip(max=0.995),
        "points": np.append(found.point_forecast[0, 0, 10:18, 0], found.central_points[0, :8, 1]).round(1),
    }


def test_a_bundle_of_format_1_still_gives_the_numbers_that_it_gave():
    """If this fails, the features or networks changed their meaning: raise `bundle.FORMAT`."""
    recorded = json.loads((FORMAT_1 / "recorded.json").read_text())
    for name, values in recorded_numbers(ModelBundle.load(FORMAT_1)).items():
        assert values == pytest.approx(recorded[name], abs=1e-3)


def test_a_bundle_of_format_1_gives_a_verdict():
    eye = history([field(year, (8 + 2 * year) * ARCUATE) for year in range(6)])
    assert assess([eye], ModelBundle.load(FORMAT_1))[0].priority == "review"


def edited(**changes):
    return {MANIFEST: json.dumps(json.loads(read_files()[MANIFEST]) | changes).encode()}


def repacked(change):
    predictor = Predictor()
    with torch.no_grad():
        change(predictor)
    return pack(predictor, ModelBundle.load().manifest.provenance)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: {WEIGHTS: read_files()[WEIGHTS][:-1] + b"\1"}, "checksum"),
        (lambda: {WEIGHTS: b""}, "checksum"),
        (lambda: {MANIFEST: b"{"}, "corrupt"),
        (lambda: {MANIFEST: b'{"format": 2, "all": "new"}'}, "format 2"),
        (lambda: edited(version="1.mine"), "changed after training"),
        (
            lambda: repacked(lambda models: setattr(models.change, "sector", torch.nn.Linear(2, 2))),
            "does not fit",
        ),
        (lambda: repacked(lambda models: models.trend.tilt.fill_(torch.nan)), "finite"),
    ],
)
def test_a_corrupt_or_mismatched_bundle_is_refused(damage, words):
    with pytest.raises(BundleError, match=words):
        ModelBundle.from_files(read_files() | damage())


def test_a_folder_without_a_bundle_is_refused(tmp_path):
    with pytest.raises(BundleError, match="not a model bundle"):
        ModelBundle.load(tmp_path)
