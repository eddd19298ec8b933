"""Perimeters' own conventions for stimuli, turned into Isopter's."""

from gateway.record.findings import Unreadable

_SIZE_III_DEG2, _SIZE_III_MM2 = 0.146, 4.0  # each Goldmann size has four times the area of the one before


def unusual_stimulus_size(area: float | None) -> float | None:
    """The Goldmann size, unless it is the usual III."""
    if not area:
        return None
    # DICOM asks for square degrees. Goldmann's own mm² fall between those sizes, so both can be told.
    for size_iii in _SIZE_III_DEG2, _SIZE_III_MM2:
        for size in range(1, 7):
            if 0.8 < area / size_iii / 4 ** (size - 3) < 1.25:
                return None if size == 3 else float(size)
    raise Unreadable(f"a stimulus of {area:g} square degrees is not a Goldmann size")
