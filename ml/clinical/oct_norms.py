"""Published thicknesses of healthy eyes. They are samples of adults, and not a device's own database."""

from typing import NamedTuple


class Norm(NamedTuple):
    mean_um: float
    sd_um: float
    source: str


def _norms(source: str, **regions: tuple[float, float]) -> dict[str, Norm]:
    return {measure: Norm(*um, source) for measure, um in regions.items()}


_CIRRUS = _norms(
    "Cirrus, 239 healthy people (IOVS article 2380014)",
    rnfl_mean=(93.4, 9.3),
    rnfl_superior=(117.5, 15.5),
    rnfl_inferior=(122.8, 15.7),
    rnfl_nasal=(69.0, 11.9),
    rnfl_temporal=(64.4, 11.2),
) | _norms("Cirrus, Chinese adults (Xu 2021)", gcipl_mean=(84.6, 5.4), gcipl_min=(81.3, 5.6))
_CIRRUS_ELDERLY = _CIRRUS | _norms(
    "Cirrus, Koreans of 75 or over (doi:10.3341/kjo.2020.0013)", gcipl_mean=(80.3, 5.6), gcipl_min=(76.3, 5.9)
)
_ELDERLY_AGE = 75
_SPECTRALIS = (
    _norms(
        "Spectralis (Alasil 2013)",
        rnfl_mean=(97.3, 9.6),
        rnfl_superior=(117.2, 16.1),
        rnfl_inferior=(126, 15.8),
        rnfl_nasal=(75, 13.9),
    )
    | _norms("Spectralis (Alasil 2013; this figure is unverified)", rnfl_temporal=(70.6, 10.8))
    | _norms(
        "Spectralis, approximate and unverified",
        rnfl6_superotemporal=(134, 20),
        rnfl6_inferotemporal=(142, 20),
        rnfl6_superonasal=(102, 20),
        rnfl6_inferonasal=(106, 20),
        # These two sectors nearly match the quadrants of the same names.
        rnfl6_nasal=(75, 13.9),
        rnfl6_temporal=(70.6, 10.8),
    )
)


def is_spectralis(device: str | None) -> bool:
    name = (device or "").lower()
    return "spectralis" in name or "heidelberg" in name


def norm(measure: str, device: str | None, age: float | None) -> Norm | None:
    """None for another maker's device, which may read several micrometres apart from these two."""
    cirrus = _CIRRUS_ELDERLY if age is not None and age >= _ELDERLY_AGE else _CIRRUS
    if not device:
        usual = cirrus.get(measure) or _SPECTRALIS[measure]
        return usual._replace(source=f"{usual.source}; this scan's device is not named")
    if is_spectralis(device):
        return _SPECTRALIS.get(measure)
    return cirrus.get(measure) if "cirrus" in device.lower() or "zeiss" in device.lower() else None
