"""Exams as each of the three example senders in docs/examples would write them."""

from pathlib import Path
from zoneinfo import ZoneInfo

from gateway.record.findings import as_tested
from ml.clinical.exams import Eye, Kind
from ml.clinical.grids import BLIND_SPOT, GRIDS

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
MAPPINGS = EXAMPLES / "mappings"


def _numbered(rows):
    return [f"OBX|{number}|{row}" for number, row in enumerate(rows, 1)]


def _when(exam):
    return f"{exam.time:%Y%m%d%H%M%z}" if exam.time else f"{exam.day:%Y%m%d}"


def field_review(exams, number, born, order="1"):
    """The blind spot is not sent, and the duration is in whole seconds."""
    texts = {"md": "MD^Mean deviation", "psd": "PSD^Pattern SD", "vfi": "VFI^Visual field index"}
    texts |= {"false_positive_pct": "FP^False POS errors", "false_negative_pct": "FN^False NEG errors"}
    lines = [
        f"MSH|^~\\&|FIELDREVIEW|NORTH|ISOPTER||{exams[-1].day:%Y%m%d}1800||ORU^R01|FR{order}|P|2.3",
        f"PID|1||77{number}^^^STATION^PI~{number}^^^MRN^PI||Sample^Patiënt||{born:%Y%m%d}|F",
    ]
    for count, exam in enumerate(exams, 1):
        local = exam.time and exam.time.astimezone(ZoneInfo("America/Chicago"))
        when = f"{local:%Y%m%d%H%M}" if local else _when(exam)
        study = "VFR" if exam.eye is Eye.OD else "VFL"
        lines.append(f"OBR|{count}||{order}-{count}|{study}^Visual field|||{when}{'|' * 18}F")
        rows = [f"PROG^Test pattern||Central {exam.pattern} Threshold Test"]
        rows += [f"STRAT^Strategy||{exam.strategy.replace(' ', '-')}"] if exam.strategy else []
        for name, value in exam.values.items():
            if name == "duration_s":
                rows.append(f"DUR^Test duration||{value // 60:02.0f}:{value % 60:02.0f}")
            elif name == "fixation_loss_pct":
                rows.append(f"FL^Fixation losses||{value / 5:g}/20")
            else:
                rows.append(f"{texts[name]}||{value:g} {'dB' if name in ('md', 'psd') else '%'}")
        rows_first = sorted(enumerate(GRIDS[exam.pattern]), key=lambda point: (-point[1][1], point[1][0]))
        order_sent = [i for i, _ in rows_first if i not in BLIND_SPOT[exam.pattern]]
        sent = [exam.sensitivity[i] for i in order_sent] if exam.sensitivity else []
        for point, value in enumerate(sent, 1):
            text = "" if value is None else "<0" if value < 0 else f"{value:g}"
            rows.append(f"PT{point:02}^Threshold {point}||{text}")
        lines += _numbered(
            [*(f"ST|{row}||||||F" for row in rows), "ED|PDF^Report||^AP^PDF^Base64^JVBERi0=||||||F"]
        )
        lines.append("NTE|1||Lid taped \\T\\ test restarted")
    return "".join(line + "\r" for line in lines).encode("cp1252")


def octopus_export(exams, number, born, order="1"):
    """The exams are of one moment, and at most one an eye."""
    texts = {"md": ("0410^Mean defect", -1), "psd": ("0411^sLV", 1), "duration_s": ("0430^Duration", 1 / 60)}
    texts |= {"false_positive_pct": ("0420^False positives", 0.01)}
    texts |= {"false_negative_pct": ("0421^False negatives", 0.01)}
    rows = []
    for group, exam in enumerate(exams, 1):
        rows.append(f"CWE|0401^Eye^L|{group}|{1 if exam.eye is Eye.OD else 2}")
        rows.append(f"CWE|0402^Program^L|{group}|{exam.pattern}")
        if exam.strategy:
            rows.append(f"CWE|0403^Strategy^L|{group}|{exam.strategy.replace('Dynamic', 'DYN')}")
        rows += [f"NM|{texts[n][0]}^L|{group}|{v * texts[n][1]:.9g}" for n, v in exam.values.items()]
        if exam.sensitivity:
            points = sorted(
                zip(as_tested(exam.pattern, exam.eye), exam.sensitivity, strict=True),
                key=lambda point: (point[0][0], -point[0][1]),
            )
            tenths = ("999" if v is None else "-1" if v < 0 else f"{v * 10:.6g}" for _, v in points)
            rows.append(f"NA|0450^Thresholds^L|{group}|{'^'.join(tenths)}")
    lines = [
        f"MSH|^~\\&|PERIEXPORT|EAST|ISOPTER||{exams[0].day:%Y%m%d}1800+0100||ORU^R01^ORU_R01|PE{order}|P|2.7|||AL|NE",
        f"PID|1||{number}^^^HOSPITAL^MR||Sample^Patient||{born:%Y%m%d}|F",
        f"OBR|1||{order}^PERIEXPORT|0400^Static perimetry^L|||{_when(exams[0])}{'|' * 18}F",
        *_numbered(f"{row}||||||F" for row in rows),
    ]
    return "".join(line + "\r" for line in lines).translate(str.maketrans("|^~\\&", "!$*/%")).encode()


def clinic_record(exams, number, born, order="1"):
    texts = {"md": "VF.MD^Mean deviation", "psd": "VF.PSD^PSD", "duration_s": "VF.TIME^Duration"}
    texts |= {"false_positive_pct": "VF.FP^False positives", "false_negative_pct": "VF.FN^False negatives"}
    texts |= {"rnfl_mean": "OCT.AVG^RNFL average", "rnfl_superior": "OCT.SUP^RNFL superior"}
    texts |= {"rnfl_inferior": "OCT.INF^RNFL inferior", "oct_signal": "OCT.SIG^Signal strength"}
    lines = [
        f"MSH|^~\\&|EYERECORD|WEST|||{exams[-1].day:%Y%m%d}1800+0000||ORU^R01^ORU_R01|ER{order}|P|2.6|||NE|NE",
        f"PID|1||{number}^^^HOSPITAL^MR~000000000^^^SSA^SS||Sample^Patient||{born:%Y%m%d}|F",
    ]
    chart = []
    for count, exam in enumerate(exams, 1):
        end = f"|||||F|||{_when(exam)}"
        if exam.kind is Kind.CLINICAL:
            side = exam.eye.side[0].upper()
            if "iop" in exam.values:
                chart.append(f"NM|T{side}^Intraocular pressure||{exam.values['iop'] / 7.50062:.2f}|kPa{end}")
            if "acuity_logmar" in exam.values:
                chart.append(f"NM|V{side}^Visual acuity||{10 ** -exam.values['acuity_logmar']:.2f}|{end}")
            continue
        study = "PERIM^Perimetry" if exam.pattern else "OCTN^OCT RNFL"
        lines += [f"OBR|{count}||{order}-{count}|{study}{'|' * 21}F", f"ZEY|1|{exam.eye.side[0].upper()}E"]
        rows = [f"ST|VF.TYPE^Pattern||{exam.pattern}|"] if exam.pattern else []
        rows += [f"ST|VF.ALGO^Algorithm||{exam.strategy}|"] if exam.strategy else []
        rows += [f"NM|{texts[name]}||{value:g}|" for name, value in exam.values.items()]
        places = as_tested(exam.pattern, exam.eye) if exam.pattern in GRIDS else ()
        for (x, y), value in zip(places, exam.sensitivity or (), strict=False):
            if value is not None:
                rows.append(f"SN|T_{x}_{-y}^Threshold||{'<^0' if value < 0 else f'^{value:g}'}|dB")
        lines += _numbered(row + end + f"||||{exam.device}" * bool(exam.device) for row in rows)
    if chart:
        lines += [f"OBR|{len(exams) + 1}||{order}-C|CHART^Clinic measurements{'|' * 21}F", *_numbered(chart)]
    return "".join(line + "\r" for line in lines).encode()


DIALECTS = {"field-review": field_review, "octopus-export": octopus_export, "clinic-record": clinic_record}
