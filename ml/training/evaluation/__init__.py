"""How good a bundle is, on real patients and on simulated eyes, beside the plain baselines.

Every figure comes from `ml.assess.assess`, given a history that was cut short, as a clinic would have had it.
"""

from pathlib import Path

from ml.clinical.grids import Pattern
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from ml.training import cases
from ml.training.cases import Patients
from ml.training.evaluation import alerts, central, forecast, plots, priorities, rapid, simulated
from ml.training.evaluation.groups import once_each


def evaluate(
    patients: Patients, bundle: ModelBundle, folder: Path, seed: int = 0, effort: float = 1.0
) -> str:
    """Writes report.md and its plots into `folder`, and returns the report."""
    wide, g1 = cases.courses(patients), cases.courses(patients, Pattern.G1)
    if not any(len(course.years) > 1 for course in wide + g1):
        raise IsopterError("There is nothing to score: no eye among these patients has two usable fields.")
    errors, risks = forecast.score(wide, bundle), rapid.score(wide, bundle)
    real = [
        *forecast.tables(errors),
        forecast.milestones(wide, bundle),
        forecast.other_inputs(wide + g1, bundle),
        *rapid.tables(risks),
        *central.tables(wide, g1, bundle),
        *alerts.tables(patients, wide, bundle, seed),
    ]
    made = simulated.tables(bundle, seed, max(round(4000 * effort), 200))
    folder.mkdir(parents=True, exist_ok=True)
    plots.draw(errors, risks, folder / "plots.png")
    parts = [
        f"# Model bundle {bundle.version}",
        "## The patients given",
        f"{len({course.patient for course in wide + g1})} patients, {len(once_each(wide + g1))} eyes. "
        "Errors are mean absolute, in dB. Brackets hold 95% bootstrap intervals over patients.",
        "![ROC, calibration and error plots](plots.png)",
        *(table.markdown() for table in real if table.rows),
        "## Priorities",
        priorities.report(patients, bundle, seed, max(round(100 * effort), 5)),
        "## Simulated eyes",
        "These come from the simulator that the models also learn from, so they show the best case.",
        *(table.markdown() for table in made),
    ]
    report = "\n\n".join(parts) + "\n"
    (folder / "report.md").write_text(report, encoding="utf-8")
    return report
