"""Isopter tells an eye clinic which glaucoma patients are losing sight fastest.

import isopter

for eye in isopter.assess("fields.csv"):
    print(eye.patient_id, eye.eye, eye.summary)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isopter.api import EyeAssessment, IsopterError, UnreadInput, assess

__all__ = ["EyeAssessment", "IsopterError", "UnreadInput", "assess"]


def __getattr__(name: str) -> object:
    # Every command imports this package, so nothing is loaded until it is used.
    if name in __all__:
        return getattr(import_module("isopter.api"), name)
    raise AttributeError(f"module 'isopter' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
