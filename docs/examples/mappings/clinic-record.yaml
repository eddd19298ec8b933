# A clinic's record system, HL7 v2.6, on a feed that it shares with the laboratory.
# It sends fields, OCT, and a running list of pressures and acuities.
sender: {application: EYERECORD}

# It says NE for both kinds of ACK, and then waits for one.
acknowledge: {mode: original}

# Its list of pressures holds many visits in one OBR.
date: OBX-14

# A field's or scan's eye is in a Z segment after the OBR.
eye: {fields: [ZEY-2]}

studies:
  PERIM: field
  OCTN: oct
  CHART: clinical
  LETTER: ignore                # a letter about a visual field is not one

codes:
  VF.TYPE: pattern
  VF.ALGO: strategy
  VF.MD: md
  VF.PSD: psd
  VF.FP: false_positive_pct
  VF.FN: false_negative_pct
  VF.TIME: duration_s
  T_{x}_{y}: sensitivity        # T_-9_21
  OCT.AVG: rnfl_mean
  OCT.SUP: rnfl_superior
  OCT.INF: rnfl_inferior
  OCT.SIG: oct_signal
  TR: {is: iop, eye: OD}        # OBX-6 says kPa
  TL: {is: iop, eye: OS}
  VR: {is: acuity_logmar, eye: OD, unit: decimal}
  VL: {is: acuity_logmar, eye: OS, unit: decimal}

# Its y runs down the page, as on a screen.
points: {y: down}
