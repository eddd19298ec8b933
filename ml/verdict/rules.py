"""Each flag has exactly one rule. It returns None, the flag's text, or a `Raised`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ml.models.estimates import Estimates
from ml.results import FlagCode, Priority, Region
from ml.selection import Selection
from ml.verdict.limits import Limits
from ml.verdict.signs import Signs


class Evidence(NamedTuple):
    """All that a rule may know of one eye."""

    chosen: Selection
    found: Estimates
    seen: Signs
    limits: Limits
    structure: Sequence[Region] = ()


class Raised(NamedTuple):
    """A finding that calls for more, or less, than its flag's entry in the table."""

    text: str
    priority: Priority | None
    headline: str = ""
    months: int | None = None


Rule = Callable[[Evidence], str | Raised | None]
RULES: dict[FlagCode, Rule] = {}


def rule(code: FlagCode) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        if RULES.setdefault(code, function) is not function:
            raise ImportError(f"The flag {code} has two rules.")
        return function

    return register
