"""Each flag has exactly one rule, which returns the flag's text, or None where it is not raised."""

from collections.abc import Callable
from typing import NamedTuple

from ml.models.estimates import Estimates
from ml.results import FlagCode
from ml.selection import Selection
from ml.verdict.signs import Signs


class Evidence(NamedTuple):
    """All that a rule may know of one eye."""

    chosen: Selection
    found: Estimates
    seen: Signs


Rule = Callable[[Evidence], str | None]
RULES: dict[FlagCode, Rule] = {}


def rule(code: FlagCode) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        if RULES.setdefault(code, function) is not function:
            raise ImportError(f"The flag {code} has two rules.")
        return function

    return register
