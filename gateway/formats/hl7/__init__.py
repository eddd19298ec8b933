"""HL7 v2 and MLLP."""
