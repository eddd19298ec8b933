"""Isopter's FHIR profiles, extensions and code systems."""

CANONICAL = "https://isopter.example/fhir"
