"""Carrying out a run's operations on Ray's workers."""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from multiprocessing.pool import ThreadPool

from audit.attacks.registry import ATTACKS
from audit.data.dataset import Dataset
from audit.pipeline import operations
from audit.pipeline.jobs import AttackRound, InputImage, Job, Sink
from audit.pipeline.workers.pool import Pool
from audit.pipeline.workers.progress import Kept, pass_on
from audit.pipeline.workers.worker import Call
from audit.results.journals import JournalFolder
from audit.results.records import Sample

IMAGES_AT_ONCE = 16
"""For each call, if the attack takes images in batches."""


class RayExecutor:
    def __init__(self, pool: Pool) -> None:
        self._pool, self.size, self.start, self.close = pool, pool.size, pool.start, pool.close

    def call[T](self, job: Job, operation: Callable[..., T], *args: object) -> T:
        sent, sources = self._for_workers(job), None if operation in operations.SEARCHES else ()
        return self._pool.call(
            lambda: Call(sent, operation, args, _stored_journals(job, sources)),
            lambda progress: pass_on(progress, job.journals, None),
        )

    def attack(self, job: Job, attack_round: AttackRound, images: Iterator[InputImage], sink: Sink) -> None:
        most = (job.plan.settings.batch_size or IMAGES_AT_ONCE) if ATTACKS[attack_round.attack].batches else 1
        sent, batches = self._for_workers(job), _Batches(images, attack_round.count, self.size, most)

        def keep_one_worker_busy(_: int) -> None:
            try:
                while not batches.ended:
                    self._attack_batch(job, sent, attack_round, batches, sink)
            except BaseException:
                batches.ended = True
                raise

        try:
            with ThreadPool(self.size) as threads:
                threads.map(keep_one_worker_busy, range(self.size), chunksize=1)
        finally:
            batches.ended = True

    def _for_workers(self, job: Job) -> Job:
        """Without what only the run needs, and with each worker's share of the endpoint's rate limit."""
        plan = job.plan
        self.start(plan)
        settings = plan.settings.model_copy(
            update={"requests_per_second": plan.settings.requests_per_second / self.size}
        )
        plan = replace(plan, settings=settings, dataset=Dataset([], []), baseline=None)
        return replace(job, plan=plan, journals=None)

    def _attack_batch(self, job: Job, sent: Job, attack_round: AttackRound, batches: _Batches, sink: Sink) -> None:
        """`sent` is the job as the workers get it."""
        unfinished: dict[str, InputImage] = {}

        def next_call() -> Call | None:
            # Images are read only once a worker is free, and kept for another if that one dies.
            if not unfinished:
                unfinished.update({image.sample.source: image for image in batches.next()})
            earlier = {source: attack_round.earlier[source] for source in unfinished.keys() & attack_round.earlier}
            args = replace(attack_round, earlier=earlier), [*unfinished.values()]
            return Call(sent, operations.attack, args, _stored_journals(job, unfinished)) if unfinished else None

        def keep(progress: list[Kept]) -> None:
            pass_on(progress, job.journals, sink)
            for sample in (kept for kept in progress if isinstance(kept, Sample)):
                unfinished.pop(sample.source, None)

        self._pool.call(next_call, keep)


def _stored_journals(job: Job, sources: Collection[str] | None) -> dict[str, bytes]:
    return job.journals.contents(sources) if isinstance(job.journals, JournalFolder) else {}


class _Batches:
    """Hands out the images in batches, which shrink toward the end so that the workers finish together."""

    def __init__(self, images: Iterator[InputImage], count: int, workers: int, most: int) -> None:
        self._images, self._left, self._workers, self._most = images, count, workers, most
        self._lock, self.ended = threading.Lock(), not count

    def next(self) -> list[InputImage]:
        with self._lock:
            size = min(self._most, max(math.ceil(self._left / self._workers / 2), 1))
            batch = [] if self.ended else list(islice(self._images, size))
            self._left -= len(batch)
            self.ended = self.ended or not batch or self._left <= 0
            return batch
