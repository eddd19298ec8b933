"""Simulated DICOM OPV objects, laid out as a Humphrey perimeter writes them."""

from io import BytesIO

from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from gateway.formats.dicom.settings import OPV
from gateway.record.findings import as_tested
from gateway.terminology.codes import PATTERNS, STRATEGIES, code_for
from ml.clinical.exams import Eye, Strategy
from ml.clinical.grids import Pattern

PRIVATE = {
    Pattern.P24_2C: ("OPVTP128", "99CZM"),
    Pattern.G1: ("111810", "DCM"),
    Strategy.SITA_FASTER: ("OPVTS101", "99CZM"),
}


def item(**elements):
    data = Dataset()
    data.update({keyword: value for keyword, value in elements.items() if value is not None})
    return data


def code(value, scheme="DCM", meaning="", **more):
    return item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning, **more)


def index(name, **value):
    return item(DataObservationSequence=[item(ConceptNameCodeSequence=[code(name)], **value)])


def _protocol(table, meaning):
    return code(*PRIVATE.get(meaning) or reversed(code_for(table, meaning)))


def _flag(value):
    return "NO" if value is None else "YES"


def opv(exam, patient="100234", issuer="HOSPITAL", born="19560214", sex="F", **changes):
    """The exam as a data set. `changes` sets elements by keyword, and None removes one."""
    values, side = exam.values, "R" if exam.eye is Eye.OD else "L"
    deviations = exam.total_deviation or [None] * len(exam.sensitivity)
    points = [
        item(
            VisualFieldTestPointXCoordinate=x,
            VisualFieldTestPointYCoordinate=y,
            StimulusResults="NOT SEEN" if value < 0 else "SEEN",
            SensitivityValue=max(value, 0),
            VisualFieldTestPointNormalsSequence=(
                [] if deviation is None else [item(AgeCorrectedSensitivityDeviationValue=deviation)]
            ),
        )
        for (x, y), value, deviation in zip(
            as_tested(exam.pattern, exam.eye), exam.sensitivity, deviations, strict=True
        )
        if value is not None
    ]
    indices = [index("111855", ConceptCodeSequence=[code("111847")])]
    indices += [index("111852", NumericValue=values["vfi"])] if "vfi" in values else []
    elements = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": OPV,
        "SOPInstanceUID": generate_uid(entropy_srcs=[patient, repr(exam)]),
        "Modality": "OPV",
        "StationName": "PERIMETER",
        "PatientName": "Sample^Patient",
        "PatientID": patient,
        "IssuerOfPatientID": issuer,
        "PatientBirthDate": born,
        "PatientSex": sex,
        "StudyDate": f"{exam.day:%Y%m%d}",
        "StudyTime": exam.time and f"{exam.time:%H%M%S}",
        "TimezoneOffsetFromUTC": exam.time and f"{exam.time:%z}",
        "Laterality": side,
        "MeasurementLaterality": side,
        "StimulusArea": 0.146,
        "StimulusColorCodeSequence": [code("371251000", "SCT", "White")],
        "PerformedProtocolCodeSequence": [
            _protocol(table, meaning)
            for table, meaning in ((STRATEGIES, exam.strategy), (PATTERNS, exam.pattern))
            if meaning
        ],
        "VisualFieldTestDuration": values.get("duration_s"),
        "FovealSensitivityMeasured": _flag(values.get("fovea")),
        "FovealSensitivity": values.get("fovea", 0),
        "VisualFieldTestPointSequence": points[1::2] + points[::2],
        "VisualFieldTestNormalsFlag": _flag(values.get("md")),
        "ResultsNormalsSequence": [
            item(GlobalDeviationFromNormal=values.get("md"), LocalizedDeviationFromNormal=values.get("psd"))
        ],
        "VisualFieldGlobalResultsIndexSequence": indices,
        "VisualFieldCatchTrialSequence": [
            item(
                FalsePositivesEstimateFlag=_flag(values.get("false_positive_pct")),
                FalsePositivesEstimate=values.get("false_positive_pct"),
                FalseNegativesEstimateFlag="YES",
                FalseNegativesEstimate=values.get("false_negative_pct", -100),
            )
        ],
    }
    return item(**elements | changes)


def encoded(data, syntax=ExplicitVRLittleEndian):
    """As a file holds it."""
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = syntax
    file = BytesIO()
    data.save_as(file, enforce_file_format=True)
    return file.getvalue()
