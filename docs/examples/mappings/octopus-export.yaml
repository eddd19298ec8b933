# An export from Octopus perimeters, HL7 v2.7 with delimiters of its own.
# Both eyes share one OBR, and each eye's points come as one list.
sender: {application: PERIEXPORT}

device: Octopus 900

# OBX-4 is 1 for the OBXs of one eye and 2 for those of the other.
eye: {grouping: sub-id}

# It sends the whole exam again when it corrects one.
corrections: whole

studies:
  "0400": field

codes:
  "0401": eye
  "0402": pattern
  "0403": strategy
  "0410": {is: md, scale: -1}               # mean defect, which grows with loss
  "0411": psd
  "0420": {is: false_positive_pct, unit: ratio}
  "0421": {is: false_negative_pct, unit: ratio}
  "0430": {is: duration_s, unit: min}
  "0450": {is: sensitivity, scale: 0.1}     # tenths of a dB

words:
  "1": OD
  "2": OS
  DYN: Dynamic

points:
  order: columns
  not_seen: ["-1"]
  not_measured: ["999"]
