"""The standard codes for eye exams, shared by HL7, FHIR and DICOM. Systems go by their HL7 v2 names."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from fhir_profiles import CANONICAL
from gateway.record.findings import Layer, NamedTest, leading_strategy
from ml.clinical.exams import LOGMAR, MEASURES, Eye, Kind, Strategy
from ml.clinical.grids import Pattern


class Code(NamedTuple):
    system: str
    code: str


T = TypeVar("T")

LN, SCT, DCM, OURS, EYECARE = "LN", "SCT", "DCM", "99ISO", "EYECARE"
URIS = {
    LN: "http://loinc.org",
    SCT: "http://snomed.info/sct",
    DCM: "http://dicom.nema.org/resources/ontology/DCM",
    OURS: f"{CANONICAL}/CodeSystem/exam",
    EYECARE: "http://hl7.org/fhir/uv/eyecare/CodeSystem/visual-field-observations",
}
# The Eye Care guide spells its own system three ways.
SYSTEMS = {uri: name for name, uri in URIS.items()} | {
    f"http://{host}.hl7.org/uv/eyecare/CodeSystem/visual-field-observations": EYECARE
    for host in ("terminology", "terminolgy")
}

EYE, PATTERN, STRATEGY = Code(OURS, "EYE"), Code(OURS, "PATTERN"), Code(OURS, "STRATEGY")
LAYERS = {Code(OURS, "SENS"): Layer.SENSITIVITY, Code(OURS, "TD"): Layer.TOTAL_DEVIATION}


def _codes(system: str, codes: str) -> list[Code]:
    return [Code(system, code) for code in codes.split()]


# In each table below, the first code for a meaning is the one that Isopter writes.
STUDIES = {
    **dict.fromkeys(
        _codes(LN, "28629-4") + _codes(SCT, "103752008 252806005") + _codes(DCM, "131240"), Kind.FIELD
    ),
    **dict.fromkeys(_codes(LN, "86291-2") + _codes(DCM, "131241 131242 131244"), Kind.OCT),
    Code(OURS, "CLINICAL"): Kind.CLINICAL,
}
EYES = {
    **dict.fromkeys(_codes(SCT, "18944008 1290032005 1290043002 24028007"), Eye.OD),
    **dict.fromkeys(_codes(SCT, "8966001 1290031003 1290041000 7771000"), Eye.OS),
}
PATTERNS = {
    Code(DCM, "111800"): Pattern.P24_2,
    Code(DCM, "111801"): Pattern.P10_2,
    Code(DCM, "111802"): Pattern.P30_2,
    Code(OURS, "24-2C"): Pattern.P24_2C,
    Code(OURS, "G1"): Pattern.G1,
    Code(DCM, "111810"): Pattern.G1,
}
STRATEGIES = {
    Code(DCM, "111815"): Strategy.SITA_STANDARD,
    Code(DCM, "111817"): Strategy.SITA_FAST,
    Code(OURS, "SITA-FASTER"): Strategy.SITA_FASTER,
    Code(DCM, "111818"): Strategy.FULL_THRESHOLD,
    Code(DCM, "111819"): Strategy.FASTPAC,
    Code(OURS, "DYNAMIC"): Strategy.DYNAMIC,
    Code(OURS, "TOP"): Strategy.TOP,
    Code(DCM, "111826"): Strategy.DYNAMIC,
    Code(DCM, "111825"): Strategy.TOP,
    Code(DCM, "111816"): Strategy.SWAP,
    **dict.fromkeys(_codes(SCT, "360156006") + _codes(DCM, "111822 111823 111824"), Strategy.SCREENING),
    # The Octopus's level tests, those that measure only the points that fail one, and CLASS.
    **dict.fromkeys(_codes(DCM, "111828 111829 111833 111834 111837"), Strategy.SCREENING),
    Code(DCM, "111820"): Strategy.FULL_THRESHOLD,  # from prior data
    Code(OURS, "OTHER-THRESHOLD"): Strategy.OTHER_THRESHOLD,
    # Optima, Normal, GATE, GATEi, Fast Threshold and CLIP.
    **dict.fromkeys(_codes(DCM, "111821 111827 111831 111832 111835 111836"), Strategy.OTHER_THRESHOLD),
    Code(OURS, "OTHER-STIMULUS"): Strategy.OTHER_STIMULUS,
    Code(DCM, "111830"): Strategy.OTHER_STIMULUS,  # the Octopus's test for low vision
}

_STANDARD = {
    "md": _codes(DCM, "131248") + _codes(SCT, "422859007"),
    "psd": _codes(DCM, "131249") + _codes(SCT, "421362004"),
    "vfi": _codes(DCM, "111852"),
    "duration_s": _codes(SCT, "252129004"),
    "false_positive_pct": _codes(DCM, "131251 131250") + _codes(EYECARE, "400202 400205"),
    "false_negative_pct": _codes(DCM, "131253 131252") + _codes(EYECARE, "400203 400206"),
    "fixation_loss_pct": _codes(DCM, "131254") + _codes(EYECARE, "400204"),
    "rnfl_mean": _codes(DCM, "131264"),
    "rnfl_inferior": _codes(DCM, "131265"),
    "rnfl_superior": _codes(DCM, "131266"),
    "rnfl_temporal": _codes(DCM, "131267"),
    "rnfl_nasal": _codes(DCM, "131268"),
    "rnfl6_superonasal": _codes(DCM, "131269"),
    "rnfl6_inferonasal": _codes(DCM, "131270"),
    "rnfl6_inferotemporal": _codes(DCM, "131271"),
    "rnfl6_superotemporal": _codes(DCM, "131272"),
    **{f"rnfl_clock{hour}": _codes(DCM, str(131275 + hour)) for hour in range(1, 13)},
    "cup_disc_area_ratio": _codes(DCM, "131256"),
    "cup_disc_ratio": _codes(DCM, "131257"),
    "rim_area": _codes(DCM, "131259"),
    "disc_area": _codes(DCM, "131262"),
    "cup_volume": _codes(DCM, "131263"),
    "gcipl_mean": _codes(DCM, "131288"),
    "gcipl_min": _codes(DCM, "131289"),
    "iop": _codes(SCT, "41633001") + _codes(LN, "56844-4"),
    "acuity_logmar": _codes(SCT, "419775003 363983007 251739003 397536007 260246004"),
}
# LOINC names the eye in the code: (right, left). The numbers follow no rule.
_SIDED = {
    "rnfl_mean": ("86301-9", "86290-4"),
    "rnfl_superior": ("86276-3", "86277-1"),
    "rnfl_inferior": ("86283-9", "86288-8"),
    "rnfl_nasal": ("86284-7", "86279-7"),
    "rnfl_temporal": ("86273-0", "86278-9"),
    "rnfl6_superonasal": ("86280-5", "86281-3"),
    "rnfl6_inferonasal": ("86282-1", "86272-2"),
    "rnfl6_inferotemporal": ("86287-0", "86289-6"),
    "rnfl6_superotemporal": ("86274-8", "86275-5"),
    "rnfl_clock1": ("86305-0", "86293-8"),
    "rnfl_clock2": ("86306-8", "86294-6"),
    "rnfl_clock3": ("86307-6", "86295-3"),
    "rnfl_clock4": ("86308-4", "86296-1"),
    "rnfl_clock5": ("86309-2", "86297-9"),
    "rnfl_clock6": ("86310-0", "86298-7"),
    "rnfl_clock7": ("86311-8", "86299-5"),
    "rnfl_clock8": ("86312-6", "86300-1"),
    "rnfl_clock9": ("86313-4", "86286-2"),
    "rnfl_clock10": ("86314-2", "86302-7"),
    "rnfl_clock11": ("86315-9", "86303-5"),
    "rnfl_clock12": ("86304-3", "86292-0"),
    "iop": ("79892-6", "79893-4"),
    "cct": ("79825-6", "79826-4"),
    "acuity_logmar": ("79880-1", "79881-9"),
}
# Code -> the measure, and the eye if the code names one. Every measure also has a code of ours:
# its table column in capitals.
MEASURE_CODES: dict[Code, tuple[str, Eye | None]] = {
    **{
        Code(LN, code): (name, eye)
        for name, pair in _SIDED.items()
        for code, eye in zip(pair, Eye, strict=True)
    },
    **{code: (name, None) for name, codes in _STANDARD.items() for code in codes},
    **{Code(OURS, name.upper()): (name, None) for name in MEASURES},
}
GENERIC = [code for name, codes in _STANDARD.items() if MEASURES[name].generic for code in codes]


def named_test(coded: Sequence[Code], worded: Iterable[NamedTest]) -> NamedTest:
    """What a value's codes and words say together. Its codes lead, unless the words put it off the scale."""
    said = [*(NamedTest(PATTERNS.get(code), STRATEGIES.get(code)) for code in coded), *worded]
    patterns = [named.pattern for named in said if named.pattern]
    return NamedTest(
        patterns[0] if patterns else None,
        leading_strategy(named.strategy for named in said),
        next((named.size for named in said if named.size), None),
    )


def code_for(table: dict[Code, T], meaning: T) -> Code:
    return next(code for code, value in table.items() if value == meaning)


def measure_code(name: str, eye: Eye) -> Code:
    # LOINC's sided acuity is a Snellen fraction, and ours is logMAR.
    sided = name in _SIDED and MEASURES[name].unit != LOGMAR
    return code_for(MEASURE_CODES, (name, eye if sided else None))
