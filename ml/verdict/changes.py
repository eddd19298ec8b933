"""The rules for changes in the trend's fields. Each text says what was seen and what to do."""

from math import hypot

from ml.clinical.exams import Operation
from ml.models.central_field.result import LIKELY_DEFECT
from ml.models.confirmation import SUDDEN_DB
from ml.models.estimates import Cluster, Estimates
from ml.results import FlagCode, Priority
from ml.verdict.rules import Evidence, Raised, rule
from ml.verdict.wording import percent, rate_text

# The chance of progression that asks for a repeat, by the number of fields. The longer a stable eye's
# series, the more rarely it reaches an even chance.
SUSPECTED = {0: 1.0, 1: 1.0, 2: 1.0, 3: 0.8, 4: 0.75, 5: 0.7, 6: 0.65, 7: 0.6, 8: 0.55}
SUSPECTED_IN_LONG_SERIES = 0.52
FIXATION_DEG = 10
RAPID_FLAG = 0.2  # over three times the share of all eyes that worsen rapidly
DEEP_CENTRAL_DB = -12.0


def is_suspected(found: Estimates, fields: int) -> bool:
    """A trend that rests on the newest field. A sudden fall or a new scotoma has a flag of its own."""
    limit = SUSPECTED.get(fields, SUSPECTED_IN_LONG_SERIES)
    return found.unconfirmed_chance >= limit and found.progression >= 0.5


def fall_text(found: Estimates) -> str:
    return f" The newest two fields are both {found.fall:.1f} dB or more below the earlier ones." * (
        found.fall > 0
    )


def place_text(cluster: Cluster) -> str:
    if hypot(cluster.x, cluster.y) < FIXATION_DEG:
        return f"within {FIXATION_DEG} degrees of fixation, {'above' if cluster.y > 0 else 'below'} it"
    return f"in the {'upper' if cluster.y > 0 else 'lower'} {'temporal' if cluster.x > 0 else 'nasal'} field"


@rule(FlagCode.RAPID_WORSENING)
def _rapid_worsening(eye: Evidence) -> Raised | None:
    found, fields = eye.found, len(eye.chosen.fields)
    if found.rapid_worsening < RAPID_FLAG or not fields:
        return None
    seen = f"The chance that MD is falling faster than 1 dB a year is {percent(found.rapid_worsening)}."
    if found.confirmed:
        # The flag is raised long before rapid worsening is likely.
        headline = (
            "Likely worsening rapidly" if found.rapid_worsening > 0.5 else "Likely worsening, perhaps rapidly"
        )
        headline = "Worsening faster than before" if found.accelerating else headline
        return Raised(
            f"{seen} Review the treatment, and test again within three months.", Priority.REVIEW, headline
        )
    if found.sudden > 0 or found.cluster:
        return Raised(f"{seen} It rests on the newest field.", Priority.WATCH)
    priority = Priority.REPEAT if fields > 1 else Priority.WATCH
    return Raised(f"{seen} Test again within three months.", priority, "At high risk of rapid worsening")


@rule(FlagCode.ACCELERATION)
def _acceleration(eye: Evidence) -> Raised | None:
    found = eye.found
    if found.accelerating:
        return Raised(
            f"Loss has sped up: lately {rate_text(found.rate)}, against "
            f"{found.overall_rate.estimate:+.2f} over all the fields. Review the treatment.",
            Priority.REVIEW,
            "Worsening faster than before",
        )
    # A fall in the newest field alone has flags of its own, and may be an artefact.
    if not found.steepened or found.sudden > 0 or found.cluster:
        return None
    return Raised(
        "The latest fields fall faster than the ones before, but do not confirm it. Repeat the field.",
        Priority.REPEAT,
        "Possibly worsening faster than before",
    )


@rule(FlagCode.PROGRESSION)
def _progression(eye: Evidence) -> Raised | None:
    found, chance = eye.found, percent(eye.found.progression)
    if found.confirmed:
        text = (
            f"Progression is likely ({chance}).{fall_text(found)} Review the fields and the target pressure."
        )
        return Raised(text, Priority.REVIEW, "Likely worsening")
    if is_suspected(found, len(eye.chosen.fields)):
        scans = "With the scans, progression" if len(eye.chosen.scans) > 1 else "Progression"
        text = (
            f"{scans} is more likely than not ({chance}), but the fields do not confirm it. Repeat the field."
        )
        return Raised(text, Priority.REPEAT, "Possibly worsening")
    return None


@rule(FlagCode.UNEVEN_FALL)
def _uneven_fall(eye: Evidence) -> str | None:
    found = eye.found
    if (
        not found.suspect
        or found.confirmed
        or found.sudden > 0
        or is_suspected(found, len(eye.chosen.fields))
    ):
        return None
    return "MD has fallen well below the first fields, but too unevenly to confirm. Repeat the field."


@rule(FlagCode.FOCAL_LOSS)
def _focal_loss(eye: Evidence) -> Raised | None:
    if not (cluster := eye.found.cluster):
        return None
    seen = f"There is new loss of up to {cluster.depth:.0f} dB {place_text(cluster)}"
    if cluster.confirmed:
        return Raised(f"{seen}, in both of the newest two fields. Review the treatment.", Priority.REVIEW)
    central = hypot(cluster.x, cluster.y) < FIXATION_DEG
    return Raised(
        f"{seen}, seen once. Repeat the field{', with a 10-2' * central}.",
        Priority.REPEAT,
        f"New {'loss by fixation' if central else 'focal loss'} that needs confirming",
        months=2,
    )


@rule(FlagCode.SUDDEN_CHANGE)
def _sudden_change(eye: Evidence) -> str | Raised | None:
    found = eye.found
    check = "Check that the test is of this patient and eye"
    if found.sudden < 0:
        return Raised(f"MD is {-found.sudden:.1f} dB above the fields before it. {check}.", None, months=12)
    # In an eye that is steadily falling, each field is well below the ones before it.
    if not found.sudden or (found.confirmed and (found.fall or found.previous - found.newest < SUDDEN_DB)):
        return None
    return (
        f"MD is {found.sudden:.1f} dB below the fields before it. "
        f"{check}, look for another cause, and repeat it soon."
    )


@rule(FlagCode.CENTRAL_LOSS)
def _central_loss(eye: Evidence) -> str | None:
    """Old damage is not a change, so this sets no priority."""
    deep = eye.found.central_field >= LIKELY_DEFECT and eye.found.central_depth <= DEEP_CENTRAL_DB
    if deep and eye.seen.has_points and not eye.chosen.has_recent_ten_two:
        return "A deep defect in the central 10 degrees is likely. Order a 10-2."
    return None


@rule(FlagCode.POSSIBLY_CATARACT)
def _cataract(eye: Evidence) -> str | None:
    chosen, found, seen = eye.chosen, eye.found, eye.seen
    history, rate = chosen.history, found.rate.estimate
    # The best points fall as fast as MD, and PSD hardly rises.
    diffuse = found.height_rate if seen.has_points else rate
    if (
        chosen.fields
        and found.confirmed
        and found.md.estimate > -15
        and diffuse <= min(-0.3, 0.85 * rate)
        and found.psd_rate < -0.35 * diffuse
        and (seen.has_points or all("psd" in exam.values for exam in chosen.fields))
        and not any(s.eye is history.eye and s.operation is Operation.CATARACT for s in history.surgeries)
    ):
        return (
            "The loss is diffuse and the pattern is steady, as with cataract. "
            "Check the lens, acuity and refraction before changing glaucoma treatment."
        )
    return None
