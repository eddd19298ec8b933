"""Which identifier survives, after merges, chains of them, and merges undone."""

from collections.abc import Iterable

from gateway.record.facts import Merge, Unmerge
from gateway.record.identity import PatientId


def survivors(merges: Iterable[Merge], unmerges: Iterable[Unmerge]) -> dict[PatientId, PatientId]:
    """Each retired identifier, and the one at the end of its chain."""
    latest = {(u.patient, u.into): u for u in sorted(unmerges, key=lambda unmerge: unmerge.at)}
    into: dict[PatientId, PatientId] = {}

    def end(patient: PatientId) -> PatientId:
        while patient in into:
            patient = into[patient]
        return patient

    # Newest first: a later merge of the same number wins, and an earlier one that would close a loop is void.
    for merge in sorted(merges, key=lambda m: (m.at, m.patient, m.into), reverse=True):
        unmerge = latest.get((merge.patient, merge.into))
        cancelled = unmerge is not None and not unmerge.undone
        if not cancelled and merge.patient not in into and end(merge.into) != merge.patient:
            into[merge.patient] = merge.into
    return {patient: end(patient) for patient in into}
