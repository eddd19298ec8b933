"""A DICOM object, as a file holds it, to facts."""

import logging
import re
import warnings
from datetime import UTC, date
from io import BytesIO

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from gateway.formats.dicom import perimetry
from gateway.formats.dicom.elements import day, first, moment, text
from gateway.formats.dicom.settings import LARGEST_OBJECT, OPV, DicomSettings
from gateway.record.facts import UNDATED, ExamReport, Unread
from gateway.record.findings import Findings, Unreadable
from gateway.record.identity import Authorities, PatientId, Person, birth_from_age
from gateway.record.messages import Problem, Reading
from gateway.settings import Settings
from gateway.terminology import synonyms

# The last tag of each part: what the object is, whose it is, and what was measured.
_CLASS, _HEADER, _MEASUREMENTS = 0x0008_0018, 0x0020_FFFF, 0x0040_FFFF
_UNDEFINED_LENGTH = 0xFFFF_FFFF
_MOST_ITEMS = 10_000
_ITEM_TAGS = b"\xfe\xff\x00\xe0", b"\xff\xfe\xe0\x00"  # in each byte order
# Content and creation dates are left out: they may be those of an export, years later.
_DATED_BY = "PerformedProcedureStepStart", "Study", "Series"


def silence_libraries() -> None:
    """pydicom and pynetdicom quote the values that they object to, in their logs and in warnings."""
    for name in "pydicom", "pynetdicom":
        logging.getLogger(name).propagate = False
    warnings.filterwarnings("ignore", module=r"pydicom|pynetdicom|gateway\.formats\.dicom")


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._authorities = Authorities(settings)
        self._zone = settings.timezone
        issuers = settings.section(DicomSettings).dicom_issuers
        self._issuers = {issuer.upper(): name for issuer, name in issuers.items()}
        silence_libraries()

    def read(self, body: bytes) -> Reading:
        reading, findings = Reading(), Findings()
        patient = None
        try:
            if not self._is_field(body, reading):
                return reading
            # The header is read by itself, so that a damaged object still says whose exam is missing.
            header = _parse(body, _HEADER)
            reading.sender = text(header, "StationName") or text(header, "ManufacturerModelName")
            patient = self._patient(header)
            reading.facts = [self._report(body, patient, reading.control_id, findings)]
        except perimetry.NotAssessed as kind:
            reading.skipped = str(kind)
        except Unreadable as error:
            reading.problems = [Problem("", str(error))]
        except Exception as error:  # pydicom decodes lazily, and damage can raise anything from anywhere
            cause = f"the DICOM object is damaged or cut short ({type(error).__name__})"
            reading.problems = [Problem("", cause)]
        if reading.problems and patient:
            reading.facts = [Unread(patient=patient, key=_key(reading.control_id))]
        return reading

    def _is_field(self, body: bytes, reading: Reading) -> bool:
        # pydicom would inflate it whole, whatever its size.
        if DeflatedExplicitVRLittleEndian.encode() in body:
            raise Unreadable("deflated DICOM is not read; convert it first, as with dcmconv +te")
        opening = _parse(body, _CLASS)
        sop_class = text(opening, "SOPClassUID")
        if not sop_class:
            raise Unreadable("this is not a DICOM object: it names no SOP class")
        reading.control_id = text(opening, "SOPInstanceUID")
        reading.type = "OPV" if sop_class == OPV else UID(sop_class).name
        if sop_class != OPV:
            reading.skipped = f"{reading.type} holds no test points; export fields as OPV"
        return sop_class == OPV

    def _patient(self, data: Dataset) -> PatientId:
        if not (number := text(data, "PatientID")) or not number.isprintable() or "\ufffd" in number:
            raise Unreadable("Patient ID (0010,0020) is empty or garbled")
        issuer = text(data, "IssuerOfPatientID")
        universal = text(first(data, "IssuerOfPatientIDQualifiersSequence"), "UniversalEntityID")
        issuer = issuer or (f"urn:oid:{universal}" if re.fullmatch(r"[0-9.]+", universal) else universal)
        return self._authorities.identify(self._issuers.get(issuer.upper(), issuer), number)

    def _report(self, body: bytes, patient: PatientId, uid: str, findings: Findings) -> ExamReport:
        if len(body) > LARGEST_OBJECT or sum(map(body.count, _ITEM_TAGS)) > _MOST_ITEMS:
            raise Unreadable(f"an OPV object may have {LARGEST_OBJECT >> 20} MiB and {_MOST_ITEMS:,} items")
        if not uid:
            raise Unreadable("SOP Instance UID (0008,0018) is empty")
        data = _parse(body, _MEASUREMENTS)
        perimetry.check_kind(data)
        findings.eye = perimetry.eye(data)
        if dated_by := next((prefix for prefix in _DATED_BY if text(data, f"{prefix}Date")), None):
            findings.day, findings.time = day(data, f"{dated_by}Date"), moment(data, dated_by, self._zone)
        perimetry.read_field(data, findings)
        exam = findings.exam()
        return ExamReport(
            patient=patient,
            person=_person(data, exam.day),
            at=moment(data, "InstanceCreation", self._zone or UTC) or exam.time or UNDATED,
            key=_key(uid),
            exact_key=True,
            exam=exam,
        )


def _key(uid: str) -> str:
    return f"DICOM|{uid}"


def _parse(body: bytes, last_tag: int) -> Dataset:
    data = read_partial(BytesIO(body[:LARGEST_OBJECT]), lambda tag, vr, length: tag > last_tag, force=True)
    if any(map(_cut_short, data.elements())):
        raise Unreadable("the file is cut short, or is not DICOM")
    return data


def _cut_short(element: object) -> bool:
    """pydicom takes a file that ends inside a value without complaint."""
    return (
        isinstance(element, RawDataElement)
        and element.length != _UNDEFINED_LENGTH
        and len(element.value or b"") < element.length
    )


def _person(data: Dataset, tested: date) -> Person:
    family, _, others = text(data, "PatientName").partition("=")[0].partition("^")
    born, estimate = day(data, "PatientBirthDate"), None
    if born is None and (age := re.fullmatch(r"([0-9]{3})Y", text(data, "PatientAge"))):
        estimate = birth_from_age(tested, int(age[1]))
    return Person(
        family=family or None,
        given=others.partition("^")[0] or None,
        birth_date=born or estimate,
        birth_date_estimated=estimate is not None,
        sex=synonyms.sex(text(data, "PatientSex")),
    )
