"""Isopter's FHIR profiles, extensions and code systems."""
