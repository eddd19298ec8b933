"""Messages in Isopter's own layout, written by hand so that the reader is not checked against the writer."""

from gateway.formats.hl7.reader import Reader
from gateway.record.chart import fold
from gateway.settings import Settings
from ml.clinical.grids import GRIDS, Pattern

EYES = {"OD": "18944008^Right eye^SCT", "OS": "8966001^Left eye^SCT"}
MD = "131248^Mean deviation^DCM"
SENS = "SENS^Sensitivity^99ISO"


def segment(name, base, changes):
    """Keywords such as f7="..." set a field."""
    fields = base | {int(key[1:]): value for key, value in changes.items()}
    return "|".join([name, *(str(fields.get(n, "")) for n in range(1 + (name == "MSH"), max(fields) + 1))])


def msh(**changes):
    base = {2: "^~\\&", 3: "PERIMETER", 4: "EYECLINIC", 5: "ISOPTER", 6: "HOSPITAL", 7: "20240312101500-0500"}
    return segment("MSH", base | {9: "ORU^R01^ORU_R01", 10: "M1", 11: "P", 12: "2.5.1"}, changes)


def pid(**changes):
    return segment(
        "PID", {1: 1, 3: "100234^^^HOSPITAL^MR", 5: "Sample^Patient", 7: "19560214", 8: "F"}, changes
    )


def obr(**changes):
    base = {1: 1, 3: "VF1^PERIMETER", 4: "28629-4^Perimetry study^LN", 7: "20240312094200-0500", 25: "F"}
    return segment("OBR", base, changes)


def obx(code, value, unit="", kind="NM", **changes):
    return segment("OBX", {1: 1, 2: kind, 3: code, 5: value, 6: unit, 11: "F"}, changes)


def eye(side="OD", **changes):
    return obx("EYE^Eye^99ISO", EYES.get(side, side), kind="CWE", **changes)


def md(value="-4.12", **changes):
    return obx(MD, value, "dB", **changes)


def grid(pattern=Pattern.P24_2):
    """A different value at each place, in right-eye orientation."""
    return tuple(18 + index / 4 for index in range(len(GRIDS[pattern])))


def points(side="OD", pattern=Pattern.P24_2, **changes):
    return [
        obx(SENS, f"{value:g}", "dB", f4=f"{x if side == 'OD' else -x},{y}", **changes)
        for (x, y), value in zip(GRIDS[pattern], grid(pattern), strict=True)
    ]


def join(*segments):
    return "".join(segment + "\r" for segment in segments).encode()


def oru(*results, header=None, patient=None, order=None):
    return join(header or msh(), patient or pid(), order or obr(), *(results or (eye(), md())))


def read(body, **settings):
    return Reader(Settings(**settings)).read(body)


def exams(body, **settings):
    reading = read(body, **settings)
    assert not reading.problems, reading.problems
    return [fact.exam for fact in reading.facts]


def exam(body, **settings):
    (only,) = exams(body, **settings)
    return only


def problem(body, **settings):
    """The one problem of a message that must yield no exam."""
    reading = read(body, **settings)
    assert not any(getattr(fact, "exam", None) for fact in reading.facts)
    (only,) = reading.problems
    return only


def charts(*bodies, **settings):
    reader = Reader(Settings(**settings))
    return fold(fact for body in bodies for fact in reader.read(body).facts)


def charted(*bodies, **settings):
    return [entry.exam for chart in charts(*bodies, **settings).values() for entry in chart.exams]
