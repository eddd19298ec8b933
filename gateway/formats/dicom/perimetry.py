"""The field in an OPV object (Ophthalmic Visual Field Static Perimetry Measurements, DICOM PS3.3 C.8.26)."""

import math
import re

from pydicom import Dataset

from gateway.formats.dicom.elements import codes, first, items, number, text
from gateway.record import field_scales
from gateway.record.findings import Findings, Layer, NamedTest, Unreadable, leading_strategy
from gateway.terminology import codes as standard
from gateway.terminology import perimeters, synonyms, units
from ml.clinical.exams import NOT_SEEN, Eye, Strategy
from ml.clinical.grids import Pattern


class NotAssessed(Exception):
    """A sound test of a kind that says nothing about glaucoma's course, such as a driving field."""


# Keyed by value alone: Zeiss's scheme goes by several names, and older devices write SNOMED's SRT codes.
_PATTERNS = {code.code: pattern for code, pattern in standard.PATTERNS.items()} | {
    "OPVTP128": Pattern.P24_2C,
    "111806": Pattern.P30_2,  # Central 76, which screens the 30-2's places
}
# 111814, the Central pattern, is not among these: its places say which grid it is.
_OTHER_PATTERNS = {"OPVTP117", "OPVTP118", *map(str, range(111803, 111814))} - _PATTERNS.keys()
_STRATEGIES = {code.code: strategy for code, strategy in standard.STRATEGIES.items()} | {
    "OPVTS101": Strategy.SITA_FASTER,
    "R-42453": Strategy.SCREENING,
}
_WHITE, _BLUE = {"371251000", "G-A12B"}, {"405738005", "G-A12F"}
_VFI, _ACQUISITION = "111852", "109101"
_EYES = {"R": Eye.OD, "L": Eye.OS}


def check_kind(data: Dataset) -> None:
    for code, meaning in codes(data, "PerformedProtocolCodeSequence"):
        if code in _OTHER_PATTERNS:
            raise NotAssessed(f"a test pattern that Isopter does not assess: {meaning or code}")
    for code, meaning in codes(data, "StimulusColorCodeSequence"):
        if code not in _WHITE | _BLUE and not re.search("white|blue", meaning, re.IGNORECASE):
            raise NotAssessed(f"a stimulus that is neither white nor blue: {meaning or code}")


def eye(data: Dataset) -> Eye:
    said = {text(data, keyword).upper() for keyword in ("MeasurementLaterality", "Laterality")} - {""}
    if len(said) > 1:
        raise Unreadable("Measurement Laterality (0024,0113) and Laterality (0020,0060) disagree")
    if said == {"B"}:
        raise Unreadable("the test was done with both eyes open, so it is of neither")
    if not said & _EYES.keys():
        raise Unreadable("Measurement Laterality (0024,0113) does not say which eye was tested")
    return _EYES[said.pop()]


def read_field(data: Dataset, findings: Findings) -> None:
    findings.device = _device(data)
    _protocol(data, findings)
    points = items(data, "VisualFieldTestPointSequence")
    if not points:
        raise Unreadable("Visual Field Test Point Sequence (0024,0089) is missing or empty")
    places = list(map(_place, points))
    sensitivities = [_sensitivity(point, findings.strategy is Strategy.SCREENING) for point in points]
    findings.add_points(Layer.SENSITIVITY, places, sensitivities)

    normals = first(_unless_denied(data, "VisualFieldTestNormalsFlag"), "ResultsNormalsSequence")
    values = {
        "md": number(normals, "GlobalDeviationFromNormal"),
        "psd": number(normals, "LocalizedDeviationFromNormal"),
        "vfi": _vfi(data),
        "fovea": number(_unless_denied(data, "FovealSensitivityMeasured"), "FovealSensitivity"),
        "duration_s": number(data, "VisualFieldTestDuration"),
        "stimulus_size": perimeters.unusual_stimulus_size(number(data, "StimulusArea")),
        "blind_spot_x": number(_unless_denied(data, "BlindSpotLocalized"), "BlindSpotXCoordinate"),
        "max_luminance": _apostilbs(number(data, "MaximumStimulusLuminance")),
        **_reliability(data),
        **_clinical(data, findings.eye),
    }
    if field_scales.is_octopus(findings.pattern or findings.exam().pattern, findings.device):
        # Which sign it writes is not known, and its localized deviation may be a variance.
        findings.unsigned, values["psd"] = True, None
        values["max_luminance"] = values["max_luminance"] or field_scales.OCTOPUS_ASB
    if text(data, "TestPointNormalsDataFlag") != "NO":
        by_point = (first(point, "VisualFieldTestPointNormalsSequence") for point in points)
        deviations = [number(normal, "AgeCorrectedSensitivityDeviationValue") for normal in by_point]
        findings.add_points(Layer.TOTAL_DEVIATION, places, deviations)
    for name, value in values.items():
        if value is not None:
            findings.state(name, value)


def _device(data: Dataset) -> str | None:
    """The perimeter, where a review station such as FORUM wrote the object."""
    for equipment in items(data, "ContributingEquipmentSequence"):
        purposes = codes(equipment, "PurposeOfReferenceCodeSequence")
        acquired = any(code == _ACQUISITION or "acquisition" in words.lower() for code, words in purposes)
        if acquired and (name := _name(equipment)):
            return name
    return _name(data)


def _name(equipment: Dataset) -> str | None:
    return f"{text(equipment, 'Manufacturer')} {text(equipment, 'ManufacturerModelName')}".strip() or None


def _apostilbs(candelas: float | None) -> float | None:
    return units.convert("max_luminance", candelas, "cd/m2") if candelas else None


def _unless_denied(data: Dataset, flag: str) -> Dataset:
    """Empty where a flag says that the value was not measured, whatever stands in its place."""
    return Dataset() if text(data, flag) == "NO" else data


def _protocol(data: Dataset, findings: Findings) -> None:
    protocol = list(codes(data, "PerformedProtocolCodeSequence"))
    patterns = {
        found for code, meaning in protocol if (found := _PATTERNS.get(code) or synonyms.pattern(meaning))
    }
    if len(patterns) > 1:
        raise Unreadable(f"the test names more than one pattern: {', '.join(sorted(patterns))}")
    findings.pattern = patterns.pop() if patterns else None
    strategies = [_STRATEGIES.get(code) or synonyms.strategy(meaning) for code, meaning in protocol]
    for (code, meaning), strategy in zip(protocol, strategies, strict=True):
        findings.state_test(NamedTest(size=synonyms.named_test(meaning).size))
        if strategy is None and "strategy" in meaning.lower():
            raise Unreadable(f"{meaning[:60]!r} ({code[:20]}) is not a known test strategy")
    colours = codes(data, "StimulusColorCodeSequence")
    if any(code in _BLUE or "blue" in meaning.lower() for code, meaning in colours):
        strategies.append(Strategy.SWAP)
    if items(data, "ScreeningTestModeCodeSequence"):
        strategies.append(Strategy.SCREENING)
    findings.strategy = leading_strategy(strategies)


def _place(point: Dataset) -> tuple[float, float]:
    x, y = number(point, "VisualFieldTestPointXCoordinate"), number(point, "VisualFieldTestPointYCoordinate")
    if x is None or y is None or not math.isfinite(x + y):
        raise Unreadable("a test point has no coordinates")
    return x, y


def _sensitivity(point: Dataset, screening: bool) -> float | None:
    # A point that was not seen has a value too, the device's floor.
    if text(point, "StimulusResults") == "NOT SEEN":
        return NOT_SEEN
    value = number(point, "SensitivityValue")
    if value is None and not screening:
        raise Unreadable("a point that was seen has no Sensitivity Value (0024,0094)")
    return value


def _vfi(data: Dataset) -> float | None:
    for index in items(data, "VisualFieldGlobalResultsIndexSequence"):
        for observation in items(index, "DataObservationSequence"):
            if any(code == _VFI for code, _ in codes(observation, "ConceptNameCodeSequence")):
                return number(observation, "NumericValue")
    return None


def _reliability(data: Dataset) -> dict[str, float | None]:
    fixation, trials = first(data, "FixationSequence"), first(data, "VisualFieldCatchTrialSequence")
    lost = "PatientNotProperlyFixatedQuantity", "FixationCheckedQuantity"
    found = {"fixation_loss_pct": _share("fixation_loss_pct", fixation, *lost)}
    for name, kind in ("false_positive_pct", "Positive"), ("false_negative_pct", "Negative"):
        estimate = number(_unless_denied(trials, f"False{kind}sEstimateFlag"), f"False{kind}sEstimate")
        # Humphrey writes -100 for "not available".
        if estimate is None or estimate < 0:
            counted = _unless_denied(trials, "CatchTrialsDataFlag")
            estimate = _share(name, counted, f"False{kind}sQuantity", f"{kind}CatchTrialsQuantity")
        found[name] = estimate
    return found


def _share(name: str, data: Dataset, failed: str, tried: str) -> float | None:
    numerator, denominator = number(data, failed), number(data, tried)
    return units.ratio(name, numerator, denominator) if numerator is not None and denominator else None


def _clinical(data: Dataset, tested: Eye | None) -> dict[str, float | None]:
    """What the operator typed in. Zero means that nothing was."""
    side = "Left" if tested is Eye.OS else "Right"
    typed = first(data, f"OphthalmicPatientClinicalInformation{side}EyeSequence")
    acuity = number(first(typed, "VisualAcuityMeasurementSequence"), "DecimalVisualAcuity")
    return {
        "iop": number(typed, "IntraOcularPressure") or None,
        "acuity_logmar": units.convert("acuity_logmar", acuity, "decimal") if acuity else None,
    }
