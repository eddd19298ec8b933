"""RiskAssessment, Task and Provenance: the parts of an eye's stored result, which share its versions."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated, ClassVar

from msgspec import Meta

from gateway.formats.fhir import resources
from gateway.formats.fhir.risk_assessment import (
    LEVEL_SYSTEMS,
    PERCENT_DECIMALS,
    View,
    device_id,
    risk_assessment,
)
from gateway.formats.fhir.terms import SYSTEMS, Json, instant
from gateway.record.results import TaskState, Version
from gateway.store import results, search
from gateway.store.search import Criterion, Hit, Span
from gateway.web.fhir_api import search_values
from gateway.web.fhir_api.providers.base import Found, Page, Provider
from gateway.web.fhir_api.query import (
    ID,
    OWN_IDENTIFIER,
    Parameter,
    Query,
    Site,
    coded,
    days,
    instants,
    of_patient,
    referring,
)
from ml.clinical.exams import Eye
from ml.results import FlagCode, Model, Priority

_Number = Annotated[int, Meta(ge=0, lt=2**31)]


def _probability(text: str, _: Site) -> list[Span]:
    """FHIR speaks in percent, and the store in 0 to 1."""
    spans = search_values.number(text, 10**-PERCENT_DECIMALS)
    return [Span(*(end and end / 100 for end in span)) for span in spans]


def _bundles(text: str, site: Site) -> list[str]:
    device = search_values.reference(text, "Device", site.base)
    return [bundle for bundle in search.bundles_used(site.db) if device_id(bundle) == device]


def _target(text: str, site: Site) -> list[str]:
    id = search_values.reference(text, "RiskAssessment", site.base) or ""
    return [id.removesuffix(f"-{model}") for model in Model if id.endswith(f"-{model}")]


EYE = coded("eye", {(f"{SYSTEMS}/eye", eye): eye for eye in Eye}, "OD, the right eye, or OS, the left")
_FLAG = coded("flag", {(f"{SYSTEMS}/flag", code): code for code in FlagCode}, "A review flag")
_PRIORITIES: dict[tuple[str | None, str], str] = {(f"{SYSTEMS}/priority", p): p.value for p in Priority}
_UPDATED = Parameter("date", "updated", instants, "When the result last changed", sorts=datetime)
_MODELS = Parameter(
    "reference", "bundle", _bundles, "The Device for a version of the models", target="Device"
)
_COMMON = {"_id": ID, "_lastUpdated": _UPDATED, "eye": EYE}


class _Parts(Provider):
    versioned = quick = True
    parts: Sequence[str]
    always: Sequence[Criterion] = ()

    @abstractmethod
    def render(self, version: Version, part: str, view: View) -> Json | None:
        """None where this version of the result has no such part."""

    def search(self, site: Site, query: Query) -> Page:
        after = query.after(*query.order_types, str, str)
        parts, criteria = self._narrowed(query)
        return self._page(
            site, search.eye_parts(site.db, parts, criteria, query.order, after, query.count + 1), query
        )

    def count(self, site: Site, query: Query) -> int:
        return search.count_eye_parts(site.db, *self._narrowed(query))

    def read_many(self, site: Site, ids: Sequence[str]) -> list[Found]:
        wanted = [(eye_id, part) for eye_id, part in map(self._split, ids) if part]
        current = results.current(site.db, {eye_id for eye_id, _ in wanted})
        every = [self._found(site, current[eye_id], part) for eye_id, part in wanted if eye_id in current]
        return list(filter(None, every))

    def read_version(self, site: Site, id: str, number: int) -> Found | None:
        eye_id, part = self._split(id)
        stored = search.version(site.db, eye_id, number) if part else None
        return self._found(site, stored, part) if stored else None

    def history(self, site: Site, id: str | None, since: datetime | None, query: Query) -> Page:
        if id is None:
            eye_id, parts, after = None, self.parts, query.after(datetime, str, _Number, str)
        else:
            eye_id, part = self._split(id)
            if not part:
                return Page([])
            parts, after = [part], query.after(_Number, str)
        return self._page(site, search.history(site.db, parts, eye_id, since, after, query.count + 1), query)

    def _split(self, id: str) -> tuple[str, str]:
        """The eye's id and the part, which is empty if this is no part's id."""
        part = next((part for part in self.parts if id[1:].endswith(f"-{part}")), "")
        return id.removesuffix(f"-{part}"), part

    def _narrowed(self, query: Query) -> tuple[list[str], list[Criterion]]:
        chosen = [c for c in query.criteria if c.field == "part"]
        parts = [part for part in self.parts if all((part in c.values) != c.negated for c in chosen)]
        return parts, [*self.always, *(c for c in query.criteria if c.field != "part")]

    def _page(self, site: Site, hits: list[Hit], query: Query) -> Page:
        shown = hits[: query.count]
        found = [found for hit in shown if (found := self._found(site, hit.version, hit.part))]
        return Page(found, shown[-1].key if len(hits) > len(shown) else None)

    def _found(self, site: Site, version: Version, part: str) -> Found | None:
        resource = self.render(
            version, part, View(resources.subject(version.result.patient, site.authorities))
        )
        if resource is None:
            return None
        resource["meta"] |= {"versionId": str(version.number), "lastUpdated": instant(version.created)}
        return Found(resource, version.eye_id.rpartition("-")[0])


class RiskAssessments(_Parts):
    kind = "RiskAssessment"
    profile = "eye-risk-assessment"
    parts = tuple(model.value for model in Model)
    includes: ClassVar = {"patient": "subject", "subject": "subject", "performer": "performer"}
    parameters = _COMMON | {
        "identifier": OWN_IDENTIFIER,
        **of_patient("patient", "subject"),
        "method": coded("part", {(f"{SYSTEMS}/model", model): model for model in Model}, "The model"),
        "date": Parameter("date", "last_test", days, "The date of the newest exam used", sorts=date),
        "probability": Parameter(
            "number", "probability", _probability, "The main risk, in percent", sorts=float
        ),
        "risk": coded(
            "level", {(s, level): level for level, s in LEVEL_SYSTEMS.items()}, "The risk in a word"
        ),
        "flag": _FLAG,
        "priority": coded(
            "priority", _PRIORITIES, "The eye's priority: urgent, review, repeat, watch or stable"
        ),
        "status": coded(
            "status",
            {
                ("http://hl7.org/fhir/observation-status", s): s
                for s in ("final", "preliminary", "entered-in-error")
            },
            "The status. Withdrawn results are entered-in-error",
        ),
        "performer": _MODELS,
    }

    def render(self, version: Version, part: str, view: View) -> Json:
        return risk_assessment(version, Model(part), view)


class Tasks(_Parts):
    kind = "Task"
    profile = "review-task"
    parts = (resources.TASK,)
    always = (Criterion("task", list(TaskState)),)
    includes: ClassVar = {"patient": "for", "subject": "for", "focus": "focus"}
    parameters = _COMMON | {
        "identifier": OWN_IDENTIFIER,
        **of_patient("patient", "subject"),
        "status": coded(
            "task",
            {("http://hl7.org/fhir/task-status", s): state for state, s in resources.TASK_STATUSES.items()},
            "requested until a clinician has reviewed the result",
        ),
        "focus": referring("focus", "RiskAssessment", "The result with the most pressing flag"),
        "flag": _FLAG,
        "priority": coded(
            "task_priority",
            {("http://hl7.org/fhir/request-priority", p): p for p in ("urgent", "routine")} | _PRIORITIES,
            "The Task's own, urgent or routine; or the eye's, such as review or repeat",
        ),
    }

    def render(self, version: Version, part: str, view: View) -> Json | None:
        return resources.task(version, view) if version.result.task else None


class Provenances(_Parts):
    kind = "Provenance"
    profile = "result-provenance"
    parts = (resources.PROVENANCE,)
    parameters = _COMMON | {
        **of_patient("patient"),
        "target": Parameter("reference", "eye_id", _target, "A RiskAssessment", target="RiskAssessment"),
        "recorded": _UPDATED,
        "agent": _MODELS,
    }

    def render(self, version: Version, part: str, view: View) -> Json:
        return resources.provenance(version, view, list(Model), versioned=True)
