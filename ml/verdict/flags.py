"""Runs every flag's rule."""

from ml.results import Flag, FlagCode
from ml.verdict import caveats, changes  # noqa: F401 - importing a module registers its rules
from ml.verdict.rules import RULES, Evidence

if _missing := set(FlagCode) - RULES.keys():
    raise ImportError(f"These flags have no rule in ml/verdict: {', '.join(_missing)}.")
_IN_ORDER = [(code, RULES[code]) for code in FlagCode]


def flags(eye: Evidence) -> list[Flag]:
    """Most pressing first."""
    return [Flag(code, text) for code, rule in _IN_ORDER if (text := rule(eye))]
