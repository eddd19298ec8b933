"""Three published models, each rebuilt in its own architecture and judged by its own protocol."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ml.papers.cohort import Patient
    from ml.training.figures import Reproduction


class Paper(StrEnum):
    GLAM = "glam"
    RAPID_WORSENING = "rapid-worsening"
    CENTRAL_FIELD = "central-field"


def reproduce(paper: Paper, patients: "Sequence[Patient]", seed: int, effort: float = 1.0) -> "Reproduction":
    """Train and score one paper's networks. `effort` scales the epochs and the simulated cohort."""
    # Not before: the command line lists Paper without loading torch.
    from ml.papers import central, glam, rapid

    protocols = {Paper.GLAM: glam, Paper.RAPID_WORSENING: rapid, Paper.CENTRAL_FIELD: central}
    reproduction: Reproduction = protocols[paper].reproduce(patients, seed, effort)
    return reproduction
