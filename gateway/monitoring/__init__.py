"""Metrics, and stored predictions scored against later tests."""
