"""Rapid worsening: the chance that MD is falling faster than 1 dB a year."""
