"""Who a patient is: a number, and the authority that issued it."""

from datetime import date, timedelta
from hashlib import blake2b
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from msgspec import Struct

from fhir_profiles import CANONICAL
from ml.clinical.exams import DAYS_PER_YEAR, Sex

if TYPE_CHECKING:  # the commit process has no use for pydantic
    from gateway.settings import Settings

_OWN_SYSTEMS = f"{CANONICAL}/sid/"
EARLIEST_BIRTH = date(1880, 1, 1)
OLDEST_YEARS = 120


def stable_id(*parts: object) -> str:
    return blake2b("\0".join(map(str, parts)).encode(), digest_size=10).hexdigest()


class PatientId(Struct, frozen=True, array_like=True, order=True):
    authority: str
    number: str

    @property
    def id(self) -> str:
        """The key in the store and in FHIR. It starts with a letter: HAPI refuses all-digit ids."""
        return "p" + stable_id(self.authority, self.number)


class Person(Struct, frozen=True, omit_defaults=True):
    """What one message said about a patient. None was not sent."""

    family: str | None = None
    given: str | None = None
    birth_date: date | None = None
    birth_date_estimated: bool = False  # worked out from an age, so never shown and never a contradiction
    sex: Sex | None = None
    deceased: bool | None = None
    erased: tuple[str, ...] = ()  # "birth_date" or "sex", where the message deletes what was sent before


def birth_from_age(day: date, years: float) -> date:
    return day - timedelta(years * DAYS_PER_YEAR)


class Authorities:
    """HL7 and DICOM name an authority, FHIR gives its URI. This turns each into the other."""

    def __init__(self, settings: "Settings") -> None:
        self._systems = {name.upper(): system for name, system in settings.authorities.items()}
        self._names = {system: name for name, system in self._systems.items()}
        self._default = settings.default_authority

    def name(self, authority: str) -> str:
        """The one spelling of an authority given by name or by URI."""
        if authority in self._names:
            return self._names[authority]
        if authority.startswith(_OWN_SYSTEMS):
            return unquote(authority.removeprefix(_OWN_SYSTEMS))
        return authority if ":" in authority else authority.upper()

    def identify(self, authority: str | None, number: str) -> PatientId:
        return PatientId(self.name(authority or self._default), number)

    def system(self, authority: str) -> str:
        if authority in self._systems:
            return self._systems[authority]
        return authority if ":" in authority else _OWN_SYSTEMS + quote(authority, safe="")
