"""Codes, units and synonyms, shared by every format."""
