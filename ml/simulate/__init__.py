"""Simulated eyes, whose true fields and rates are known. Needs numpy, and no torch."""

from ml.simulate.patients import clinic

__all__ = ["clinic"]
