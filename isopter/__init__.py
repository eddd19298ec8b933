"""Isopter's public Python API."""
