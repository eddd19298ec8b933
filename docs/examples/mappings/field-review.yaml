# A visual-field review station, HL7 v2.3. One OBR an eye, one OBX a point, and every value as text.
sender: {application: FIELDREVIEW, facility: NORTH}

timezone: America/Chicago       # its times have no offset
charset: cp1252                 # whatever MSH-18 says

# PID-3 holds the station's own number too. Other senders call this authority HOSPITAL.
patient: {authority: MRN, known_as: HOSPITAL}

# Its interface engine halts on AE.
acknowledge: {held: accept}

# The eye is in the study's code.
studies:
  VFR: {is: field, eye: OD}
  VFL: {is: field, eye: OS}

codes:
  PROG: pattern
  STRAT: strategy
  MD: md
  PSD: psd
  VFI: vfi
  FOV: fovea
  DUR: duration_s               # 06:32
  FL: fixation_loss_pct         # 2/15
  FP: false_positive_pct
  FN: false_negative_pct
  PT{n}: sensitivity            # PT01 to PT52
  PDF: ignore

# A left eye is mirrored before its points are numbered, and the blind spot's two are left out.
points:
  order: rows
  orientation: right-eye
  blind_spot: omitted
