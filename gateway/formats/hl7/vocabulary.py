"""A sender's codes and words, looked up first in its mapping and then among the standard ones."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gateway.formats.hl7.mapping import IGNORE, Mapping, Meaning, Study
from gateway.formats.hl7.message import component
from gateway.record.findings import NamedTest, TestedPlace, Unreadable
from gateway.terminology import codes, hints, synonyms, units
from gateway.terminology.codes import Code
from ml.clinical.exams import Eye, Strategy
from ml.clinical.grids import Pattern

# OBR-4 of the results that Isopter sends, which a shared feed may bring back.
ASSESSMENT = Code(codes.OURS, "ASSESSMENT")

_SYSTEMS = {"LOINC": codes.LN, "SNOMED": codes.SCT, "SNOMED-CT": codes.SCT, "SNM": codes.SCT} | {
    uri.upper(): name for uri, name in codes.SYSTEMS.items()
}
_STANDARD = {
    **{
        code: Meaning(name=name, eye=eye, unit=units.implied_unit(code))
        for code, (name, eye) in codes.MEASURE_CODES.items()
    },
    **{code: Meaning(name=layer.value) for code, layer in codes.LAYERS.items()},
    **{code: Meaning(name=code.code.lower()) for code in (codes.EYE, codes.PATTERN, codes.STRATEGY)},
}
_STUDIES = {code: Study(kind=kind.value) for code, kind in codes.STUDIES.items()} | {
    ASSESSMENT: Study(kind=IGNORE)
}
_BLANKS = {"n": r"(?P<n>[0-9]{1,3})", "x": r"(?P<x>[+-]?[0-9]{1,2})", "y": r"(?P<y>[+-]?[0-9]{1,2})"}


class Coded(NamedTuple):
    """A CE or CWE value: a code with its name, and perhaps an alternate."""

    codes: list[Code]
    names: list[str]

    @classmethod
    def of(cls, raw: str) -> "Coded":
        code, name, system, other, other_name, other_system = (component(raw, n) for n in range(1, 7))
        pairs = (system.upper(), code), (other_system.upper(), other)
        return cls(
            [Code(_SYSTEMS.get(system, system), code) for system, code in pairs if code],
            [text for text in (name, other_name) if text],
        )

    @property
    def texts(self) -> list[str]:
        return [code.code for code in self.codes] + self.names


class Term(NamedTuple):
    meaning: Meaning
    place: TestedPlace | None = None
    number: int | None = None


class Entry(NamedTuple):
    """What is known of an OBX-3: its term, or else what its name hints at."""

    coded: Coded
    term: Term | None
    hint: str | None = None
    telling: bool = False  # the name alone shows an eye exam


class Vocabulary:
    def __init__(self, mapping: Mapping) -> None:
        self._studies = {code.upper(): study for code, study in mapping.studies.items()}
        self._codes = {code.upper(): meaning for code, meaning in mapping.codes.items()}
        self._words = {word.upper(): meaning for word, meaning in mapping.words.items()}
        self.entry = lru_cache(maxsize=4096)(self._entry)
        self.eyes = lru_cache(maxsize=1024)(self._eyes)
        self._templates = [
            (re.compile(re.sub(r"\\\{(.)\\\}", lambda m: _BLANKS[m[1]], re.escape(code)), re.I), meaning)
            for code, meaning in mapping.codes.items()
            if "{" in code
        ]

    def _entry(self, raw: str) -> Entry:
        coded = Coded.of(raw)
        if (term := self.term(coded)) or not coded.texts:
            return Entry(coded, term)
        return Entry(coded, None, *hints.meaning(coded.texts[0], " ".join(coded.names)))

    def term(self, coded: Coded) -> Term | None:
        for key in _keys(coded):
            if meaning := self._codes.get(key):
                return Term(meaning, meaning.place)
            for template, meaning in self._templates:
                if match := template.fullmatch(key):
                    if "n" in template.groupindex:
                        return Term(meaning, number=int(match["n"]))
                    return Term(meaning, (float(match["x"]), float(match["y"])))
        return next((Term(_STANDARD[code]) for code in _qualified(coded) if code in _STANDARD), None)

    def named_study(self, coded: Coded) -> Study | None:
        known = [self._studies.get(key) for key in _keys(coded)] + list(map(_STUDIES.get, _qualified(coded)))
        return next(filter(None, known), None)

    def study(self, raw: str) -> Study | None:
        """The eye exam that OBR-4 names. What the mapping leaves open is filled in from its words."""
        coded = Coded.of(raw)
        study = self.named_study(coded)
        text = " ".join(coded.texts)
        if study is None and (kind := hints.study(text)):
            study = Study(kind=kind.value)
        if study is None or study.kind != "field":
            return study
        name = " ".join(coded.names) or text
        pattern, strategy, size = synonyms.named_test(name)
        said = {"pattern": pattern, "strategy": strategy, "stimulus_size": size}
        return study.model_copy(update={key: getattr(study, key) or value for key, value in said.items()})

    def _eyes(self, raw: str, mapped: bool = True) -> tuple[Eye, ...]:
        """The eyes that a value names. `mapped` is for a field in which the mapping's words mean eyes."""
        coded = Coded.of(raw)
        if mapped and (word := self._word(coded)) in tuple(Eye):
            return (Eye(word),)
        sides: list[tuple[Eye, ...]] = [
            (codes.EYES[code],) for code in _qualified(coded) if code in codes.EYES
        ]
        sides += filter(None, map(synonyms.eyes, coded.texts))
        if len(set(sides)) > 1:
            raise Unreadable(f"the code and the words of {raw[:60]!r} name different eyes")
        return sides[0] if sides else ()

    def is_standard(self, coded: Coded) -> bool:
        return any(code in _STANDARD for code in _qualified(coded))

    def pattern(self, raw: str) -> NamedTest:
        named = self._test(raw, synonyms.one_test)
        if named and not named.pattern:
            raise Unreadable(f"{raw[:60]!r} is not a known test pattern")
        return named or NamedTest()

    def strategy(self, raw: str) -> NamedTest:
        named = self._test(raw, synonyms.one_test)
        if named and not named.strategy:
            synonyms.stated_strategy(Coded.of(raw).texts[-1])
        return named or NamedTest()

    def method(self, raw: str) -> NamedTest:
        """OBX-17, which need not name a test at all."""
        return self._test(raw, synonyms.named_test) or NamedTest()

    def _test(self, raw: str, worded: Callable[[str], NamedTest]) -> NamedTest | None:
        """None if the value is empty or ignored. A word of the mapping outranks what it seems to say."""
        coded = Coded.of(raw)
        word = self._word(coded)
        if word == IGNORE or not coded.texts:
            return None
        named = codes.named_test(_qualified(coded), map(worded, coded.texts))
        if word in tuple(Pattern):
            return named._replace(pattern=Pattern(word))
        return named._replace(strategy=Strategy(word)) if word in tuple(Strategy) else named

    def _word(self, coded: Coded) -> str:
        return next((self._words[text.upper()] for text in coded.texts if text.upper() in self._words), "")


def _keys(coded: Coded) -> list[str]:
    """As a mapping may spell them: CODE^SYSTEM, CODE, or the name where there is no code."""
    keys = [key for system, code in coded.codes for key in (f"{code}^{system}", code)]
    return [key.upper() for key in keys or coded.names]


def _qualified(coded: Coded) -> list[Code]:
    """With no system named, a LOINC or SNOMED CT code is known by its shape."""
    return [
        Code(system or (codes.LN if "-" in code else codes.SCT), code.upper()) for system, code in coded.codes
    ]
