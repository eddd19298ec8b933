"""The one function that gives an eye its priority, from the rules of all the flags."""

from typing import NamedTuple

from ml.results import Flag, FlagCode, Priority
from ml.verdict import (  # noqa: F401 - importing a module registers its rules
    artefacts,
    caveats,
    changes,
    clinical_values,
    midline,
    outside_trend,
    structure,
)
from ml.verdict.rules import RULES, Evidence, Raised

if _missing := set(FlagCode) - RULES.keys():
    raise ImportError(f"These flags have no rule in ml/verdict: {', '.join(_missing)}.")
_IN_ORDER = [(code, RULES[code]) for code in FlagCode]


class Verdict(NamedTuple):
    priority: Priority
    headline: str
    months: int  # to the next field, at most
    flags: list[Flag]  # most pressing first


def judge(eye: Evidence) -> Verdict:
    """An eye has the priority of its most pressing flag. It is stable only if no rule speaks against that."""
    raised = [
        (code, Raised(said, code.spec.priority) if isinstance(said, str) else said)
        for code, rule in _IN_ORDER
        if (said := rule(eye))
    ]
    raised.sort(key=lambda flag: -flag[1].priority.rank if flag[1].priority else 0)
    flags = [Flag(code, said.text, said.priority) for code, said in raised]
    months = min([said.months or code.spec.months for code, said in raised], default=12)
    for code, said in raised[:1]:
        if said.priority:
            return Verdict(
                said.priority, said.headline or code.spec.headline or code.spec.label, months, flags
            )
    return Verdict(Priority.STABLE, "No sign of worsening", months, flags)
