"""The assess job: claim a batch of changed patients, run the models once over all their eyes, and store."""

import time
from collections.abc import Sequence
from itertools import islice

import structlog

from gateway.record import reviews
from gateway.record.chart import Chart
from gateway.record.results import Destination, Result, eye_id, task_state
from gateway.store import charts, limits, model_bundles, results
from gateway.store.database import Database, StoreUnavailable
from gateway.store.queue import PATIENTS, Lease
from ml.assess import assess
from ml.clinical.exams import Eye, History
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from ml.results import Assessment
from ml.verdict.limits import Limits

log = structlog.get_logger()

# Large enough to spread the models' fixed cost; small enough that live work waits well under a second.
BATCH = 256


class Assessor:
    def __init__(
        self, db: Database, destinations: Sequence[Destination] = (), own: Limits | None = None
    ) -> None:
        """`own` are the limits to use where the database holds none."""
        self._db, self._destinations = db, destinations
        self._own = self._limits = own or Limits()
        self.bundle = ModelBundle.load()
        self._interrupted: Lease | None = None
        self._wanted: str | None = None
        self.follow_active_bundle()

    def run(self) -> int:
        """Assess one batch, and say how many patients it held."""
        if self._interrupted:
            # An outage is not the patients' fault, so it counts as no attempt.
            with self._db.write() as connection:
                PATIENTS.release(connection, PATIENTS.held(connection, self._interrupted))
            self._interrupted = None
        lease = PATIENTS.claim(self._db, BATCH)
        if not lease.rows:
            return 0
        try:
            self._batch(lease)
        except StoreUnavailable:
            self._interrupted = lease
            raise
        return len(lease.rows)

    def _batch(self, lease: Lease) -> None:
        start = time.perf_counter()
        self.follow_active_bundle()
        self._limits = limits.in_force(self._db) or self._own
        loaded: dict[str, Chart] = {}
        fresh: dict[str, Result] = {}
        failures: dict[str, str] = {}
        self._assess([(patient, eye) for patient in lease.rows for eye in Eye], loaded, fresh, failures)
        changed = results.save(self._db, lease, loaded, fresh, failures, self._destinations)
        log.info(
            "assessed",
            eyes=len(fresh),
            changed=changed,
            failed=len(failures),
            ms=round((time.perf_counter() - start) * 1000),
            message_ids=[row.message_id for row in lease.rows.values() if row.message_id],
        )

    def follow_active_bundle(self) -> None:
        wanted = model_bundles.active(self._db)
        if wanted == self._wanted:
            return
        files = None if wanted is None else model_bundles.content(self._db, wanted)
        self._wanted = wanted
        try:
            self.bundle = ModelBundle.load() if files is None else ModelBundle.from_files(files)
            log.info("bundle_loaded", bundle=self.bundle.version)
        except IsopterError as refusal:
            log.error("bundle_refused", bundle=wanted, serving=self.bundle.version, cause=str(refusal))

    def _assess(
        self,
        eyes: list[tuple[str, Eye]],
        loaded: dict[str, Chart],
        fresh: dict[str, Result],
        failures: dict[str, str],
    ) -> None:
        """Fill in the three maps. A batch that fails is halved until the eye at fault stands alone."""
        try:
            loaded |= charts.load(self._db, {patient for patient, _ in eyes} - loaded.keys())
            tested = [
                (loaded[p], [history, *reviews.since_review(history, loaded[p].review(eye))])
                for p, eye in eyes
                if p in loaded and (history := loaded[p].history(eye))
            ]
            histories = [one for _, stages in tested for one in stages]
            found = iter(assess(histories, self.bundle, limits=self._limits) if tested else [])
            for chart, stages in tested:
                result = _result(chart, stages[0], self._limits, *islice(found, len(stages)))
                fresh[eye_id(chart.id, stages[0].eye)] = result
        except StoreUnavailable:
            raise
        except Exception as error:
            if len(eyes) == 1:
                log.exception("eye_failed")
                failures[eye_id(*eyes[0])] = f"{type(error).__name__}: {error}"
                return
            for half in eyes[: len(eyes) // 2], eyes[len(eyes) // 2 :]:
                self._assess(half, loaded, fresh, failures)


def _result(
    chart: Chart, history: History, site: Limits, assessment: Assessment, *between: Assessment
) -> Result:
    exams = [entry for entry in chart.exams if entry.exam.eye is assessment.eye]
    review, deceased = chart.review(assessment.eye), bool(chart.person.deceased)
    unreviewed = reviews.unreviewed(assessment, review, history, between, site)
    return Result(
        patient=chart.patient,
        assessment=assessment,
        basis=[entry.observation_id for entry in exams],
        sources={entry.observation_id: source for entry in exams if (source := entry.source)},
        deceased=deceased,
        task=task_state(assessment, review, unreviewed, deceased),
        review=review,
        unreviewed=unreviewed,
    )
