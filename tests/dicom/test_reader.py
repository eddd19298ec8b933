import logging
import warnings
from datetime import date
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from pydicom import uid

from gateway.formats.dicom.adapter import split
from gateway.formats.dicom.reader import Reader
from gateway.record.facts import ExamReport, Unread
from gateway.record.identity import PatientId, Person
from gateway.record.messages import State
from gateway.settings import Settings
from ml.clinical.exams import Eye, Sex, Strategy
from ml.clinical.grids import GRIDS, Pattern
from tests.support.opv import code, encoded, item, opv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
PATIENT = PatientId("HOSPITAL", "100234")


def read(data, **chosen):
    return Reader(Settings(**chosen)).read(data if isinstance(data, bytes) else encoded(data))


def exam_of(data, **chosen):
    reading = read(data, **chosen)
    assert reading.state is State.READ, reading
    return reading.facts[0].exam


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_an_object_gives_its_exam_and_patient_exactly(exam, syntax):
    (report,) = read(encoded(opv(exam, PatientName="Müller^Sample^B"), syntax)).facts
    assert report.exam == exam
    assert report.patient == PATIENT
    assert report.person == Person("Müller", "Sample", date(1956, 2, 14), sex=Sex.FEMALE)


def test_a_left_eye_is_mirrored_so_that_its_blind_spot_is_temporal(exam):
    data = opv(exam)
    for point in data.VisualFieldTestPointSequence:
        at_blind_spot = (point.VisualFieldTestPointXCoordinate, point.VisualFieldTestPointYCoordinate) == (
            -15,
            -3,
        )
        point.StimulusResults, point.SensitivityValue = "SEEN", 0 if at_blind_spot else 30
    assert exam_of(data).sensitivity.index(0) == GRIDS[Pattern.P24_2].index((15, -3))


@pytest.mark.parametrize("pattern", list(Pattern))
@pytest.mark.parametrize("eye", list(Eye))
@pytest.mark.parametrize("named", [True, False])
def test_each_pattern_is_known_by_its_code_or_by_its_places(exam, pattern, eye, named):
    points = tuple(18 + n / 4 for n in range(len(GRIDS[pattern])))
    data = opv(replace(exam, eye=eye, pattern=pattern, sensitivity=points, total_deviation=None))
    if not named:
        del data.PerformedProtocolCodeSequence
    found = exam_of(data)
    assert (found.eye, found.pattern, found.sensitivity) == (eye, pattern, points)


def test_the_series_laterality_stands_in_for_a_missing_one(exam):
    assert exam_of(opv(exam, MeasurementLaterality=None)).eye is Eye.OS


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"Laterality": "R"}, "disagree"),
        ({"Laterality": None, "MeasurementLaterality": None}, "which eye"),
        ({"Laterality": None, "MeasurementLaterality": "B"}, "both eyes open"),
        ({"Laterality": "R", "MeasurementLaterality": "R"}, "left eye's grid"),
        ({"StudyDate": None, "ContentDate": "20240312"}, "no date"),
        ({"StudyDate": "20240231"}, "not a date"),
        ({"StudyDate": "21240312"}, "future"),
        ({"PatientBirthDate": "19561402"}, "not a date"),
        ({"VisualFieldTestPointSequence": None}, "missing or empty"),
        ({"StimulusArea": 25}, "not a Goldmann size"),
        ({"ResultsNormalsSequence": [item(GlobalDeviationFromNormal=float("nan"))]}, "outside"),
        ({"PerformedProtocolCodeSequence": [code("111801")]}, "not a point of the 10-2"),
        ({"PerformedProtocolCodeSequence": [code("111800"), code("111802")]}, "more than one pattern"),
        ({"EncapsulatedDocument": bytes(5 * 2**20)}, "4 MiB"),
    ],
)
def test_an_unreadable_object_is_held_and_marks_its_patient(exam, changes, cause):
    reading = read(opv(exam, **changes))
    assert cause in str(reading.problems[0])
    assert [(type(fact), fact.patient) for fact in reading.facts] == [(Unread, PATIENT)]


def test_two_values_for_one_point_are_refused(exam):
    data = opv(exam)
    place = {"VisualFieldTestPointXCoordinate": 3, "VisualFieldTestPointYCoordinate": 3}
    data.VisualFieldTestPointSequence.append(item(**place, StimulusResults="SEEN", SensitivityValue=1))
    assert "two values" in read(data).problems[0].cause


def test_an_object_without_a_patient_is_held(exam):
    reading = read(opv(exam, PatientID=""))
    assert (reading.state, reading.facts) == (State.HELD, [])


def test_counts_stand_in_for_estimates_and_no_trials_is_no_value(exam):
    trials = item(
        FalsePositivesQuantity=2,
        PositiveCatchTrialsQuantity=16,
        FalseNegativesEstimate=-100,
        FalseNegativesQuantity=0,
        NegativeCatchTrialsQuantity=0,
    )
    fixation = item(PatientNotProperlyFixatedQuantity=3, FixationCheckedQuantity=15)
    values = exam_of(opv(exam, VisualFieldCatchTrialSequence=[trials], FixationSequence=[fixation])).values
    assert (values["false_positive_pct"], values["fixation_loss_pct"]) == (12.5, 20)
    assert "false_negative_pct" not in values


def test_values_under_a_flag_of_no_are_not_measurements(exam):
    flags = "VisualFieldTestNormalsFlag", "FovealSensitivityMeasured", "TestPointNormalsDataFlag"
    found = exam_of(opv(exam, **dict.fromkeys(flags, "NO"), BlindSpotLocalized="NO", BlindSpotXCoordinate=15))
    assert found.values.keys().isdisjoint({"md", "psd", "fovea", "blind_spot_x"})
    assert found.total_deviation is None


def test_the_blind_spot_and_the_tested_eyes_pressure_and_acuity_are_kept(exam):
    typed = item(IntraOcularPressure=17, VisualAcuityMeasurementSequence=[item(DecimalVisualAcuity=0.5)])
    data = opv(exam, BlindSpotLocalized="YES", BlindSpotXCoordinate=15)
    data.OphthalmicPatientClinicalInformationLeftEyeSequence = [typed]
    data.OphthalmicPatientClinicalInformationRightEyeSequence = [item(IntraOcularPressure=30)]
    assert exam_of(data).values == exam.values | {"blind_spot_x": 15, "iop": 17, "acuity_logmar": 0.3}


@pytest.mark.parametrize(("area", "size"), [(0.15, None), (4, None), (2.32, 5), (64, 5), (0.0365, 2)])
def test_the_stimulus_area_gives_the_goldmann_size(exam, area, size):
    assert exam_of(opv(exam, StimulusArea=area)).values.get("stimulus_size") == size


def test_a_blue_stimulus_is_swap_whatever_the_strategy(exam):
    data = opv(exam, StimulusColorCodeSequence=[code("G-A12F", "SRT")])
    assert exam_of(data).strategy is Strategy.SWAP


def test_a_screening_test_is_kept_without_sensitivities(exam):
    context = item(ContentItemModifierSequence=[item(ConceptCodeSequence=[code("360156006", "SCT")])])
    data = opv(exam, PerformedProtocolCodeSequence=[code("111800", ProtocolContextSequence=[context])])
    for point in data.VisualFieldTestPointSequence:
        del point.SensitivityValue
    found = exam_of(data)
    assert (found.strategy, found.sensitivity[:2]) == (Strategy.SCREENING, (-1, None))


@pytest.mark.parametrize(("sent", "md"), [(9.1, -9.1), (-9.1, -9.1), (-1.0, -1.0)])
def test_an_octopus_mean_defect_becomes_a_mean_deviation(exam, sent, md):
    g1 = replace(exam, pattern=Pattern.G1, sensitivity=(18.0,) * 61, total_deviation=(9.0,) * 61)
    found = exam_of(opv(replace(g1, values={"md": sent, "psd": 41.5})))
    assert (found.values, found.total_deviation, found.sensitivity) == ({"md": md}, None, g1.sensitivity)


def test_an_octopus_24_2_is_put_on_the_humphrey_scale(exam):
    assert exam_of(opv(exam, Manufacturer="Haag-Streit")).sensitivity[:3] == (-1, 3.98, 8.98)


def test_a_time_needs_a_zone_and_never_moves_the_date(exam):
    data = opv(exam, TimezoneOffsetFromUTC=None, StudyTime="233000.25")
    assert (exam_of(data).day, exam_of(data).time) == (exam.day, None)
    assert (
        exam_of(data, timezone=ZoneInfo("Asia/Tokyo")).time.isoformat().endswith("12T23:30:00.250000+09:00")
    )


def test_the_test_is_dated_by_when_it_was_performed(exam):
    assert exam_of(opv(exam, PerformedProcedureStepStartDate="20240314")).day == date(2024, 3, 14)


def test_the_issuer_decides_whose_number_it_is(exam):
    issuers = '{"hfa-1": "HOSPITAL"}'
    authorities = {"HFA-1": "HOSPITAL", None: "LOCAL", "Other": "OTHER"}
    found = {i: read(opv(exam, issuer=i), dicom_issuers=issuers).facts[0].patient for i in authorities}
    assert {i: patient.authority for i, patient in found.items()} == authorities


@pytest.mark.parametrize(
    "changes",
    [
        {"SOPClassUID": uid.EncapsulatedPDFStorage, "EncapsulatedDocument": bytes(2**20)},
        {"PerformedProtocolCodeSequence": [code("OPVTP118")], "MeasurementLaterality": "B"},
        {"StimulusColorCodeSequence": [code("371240000", "SCT", "Red")]},
    ],
)
def test_what_is_not_a_glaucoma_field_is_skipped_with_its_cause(exam, changes, tmp_path):
    (tmp_path / "object").write_bytes(encoded(opv(exam, **changes)))
    ((_, body),) = split(tmp_path / "object")
    reading = read(body)
    assert reading.state is State.SKIPPED and reading.skipped
    assert len(body) < 2**16


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_too_many_items_are_refused_in_either_byte_order(exam, syntax):
    crowded = opv(exam, FixationSequence=[item()] * 10_001)
    assert "10,000 items" in read(encoded(crowded, syntax)).problems[0].cause


def test_text_inside_a_sequence_keeps_the_objects_character_set(exam):
    red = opv(exam, StimulusColorCodeSequence=[code("371240000", "SCT", "Rød")])
    assert read(red).skipped.endswith("Rød")


def test_a_deflated_object_is_not_inflated(exam):
    assert "deflated" in read(encoded(opv(exam), uid.DeflatedExplicitVRLittleEndian)).problems[0].cause


@pytest.mark.parametrize("undefined_lengths", [False, True])
def test_a_file_cut_short_never_gives_part_of_a_field(exam, undefined_lengths):
    data = opv(exam)
    for element in data.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    body = encoded(data)
    for length in range(0, len(body), 97):
        reading = read(body[:length])
        assert reading.state is State.HELD or reading.facts[0].exam.sensitivity == exam.sensitivity


@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=6))
def test_damage_never_raises(exam, damage):
    body = bytearray(encoded(opv(exam)))
    for where, byte in damage:
        body[int(where**3 * len(body))] = byte
    reading = read(bytes(body))
    assert reading.problems or reading.skipped or isinstance(reading.facts[0], ExamReport)


def test_pydicom_quotes_no_patient_data(exam, caplog):
    body = encoded(opv(exam, patient="SECRET" * 20, SpecificCharacterSet="ISO_IR 100"))
    caplog.clear()
    heard = []
    handler = logging.Handler()
    handler.emit = heard.append
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            assert read(body).state is State.READ
    finally:
        logging.root.removeHandler(handler)
    assert (heard, warned) == ([], [])
