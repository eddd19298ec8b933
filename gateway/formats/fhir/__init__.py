"""FHIR R4."""

SUFFIXES = ".json", ".ndjson", ".jsonl"
