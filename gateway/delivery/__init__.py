"""Sending results out: FHIR write-back, and ORU^R01 over MLLP."""
