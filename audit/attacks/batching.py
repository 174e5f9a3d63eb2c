"""Runs many images' searches side by side, so that their passes share batches and hide the victim's delay."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, cast

import torch

from audit.attacks.base import AttackContext, Trial
from audit.attacks.moves import Search, Step, TakeSteps, VictimQuery
from audit.attacks.resuming import journaled
from audit.errors import AuditError

QUERIES_AT_ONCE = 2
GUARDED_AT_ONCE = 2
"""Images. Each is a batch of views already."""
SMALL_TWIN, LARGE_TWIN = 1e8, 1e9
"""Parameters."""


@dataclass(eq=False)
class _Job:
    trial: Trial
    search: Search
    move: Step | VictimQuery | AsyncResult | None = None
    """What the search waits for. None once it has ended."""


class Scheduler:
    def __init__(self, context: AttackContext, take: TakeSteps, start: Callable[[Trial], Search]) -> None:
        self._context, self._take_steps, self._start = context, take, start
        self._window, whole = _batch_sizes(context)
        self._limits = {"local": self._window, "forward": whole, "smooth": whole, "exact": whole}
        self._jobs: list[_Job] = []
        self._deferred: deque[Trial] = deque()

    def run(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        source = iter(trials)
        with ExitStack() as stack:
            # Its threads are daemons, so Ctrl-C does not wait for a stalled query.
            pool = stack.enter_context(ThreadPool(QUERIES_AT_ONCE)) if self._context.overlap_queries else None
            while self._refill(source):
                jobs, started = self._next_jobs(), time.perf_counter()
                self._serve(jobs, pool)
                for job in jobs:
                    job.trial.seconds += (time.perf_counter() - started) / len(jobs)
                ended = [job for job in self._jobs if job.move is None]
                self._jobs = [job for job in self._jobs if job.move is not None]
                yield from (job.trial for job in ended)

    def _refill(self, source: Iterator[Trial]) -> bool:
        """Takes an image in only when the others would otherwise fill no batch, so that easy ones end early."""
        while len(self._jobs) < self._window and not any(map(self._is_urgent, self._jobs)):
            trial = self._deferred.popleft() if self._deferred else next(source, None)
            if trial is None:
                break
            started, journal = time.perf_counter(), self._context.journal_of(trial)
            self._jobs.append(job := _Job(trial, journaled(self._start(trial), trial, journal)))
            self._resume(job, None)
            trial.seconds += time.perf_counter() - started
        return bool(self._jobs)

    def _is_urgent(self, job: _Job) -> bool:
        """Whether the job can be served now, and waiting would not put it in a larger batch."""
        if isinstance(job.move, Step):
            return self._limits[job.move.kind] == 1
        return not isinstance(job.move, AsyncResult) or job.move.ready()

    def _next_jobs(self) -> list[_Job]:
        """The jobs to serve together: queries first, then whole passes, so that searches meet at local steps."""
        stepping = [job for job in self._jobs if isinstance(job.move, Step)]
        if urgent := next(filter(self._is_urgent, self._jobs), None if stepping else self._jobs[0]):
            return [urgent]
        step = min((cast(Step, job.move) for job in stepping), key=lambda step: step.kind == "local")
        alike = (job for job in stepping if cast(Step, job.move).batch_key == step.batch_key)
        return list(islice(alike, self._limits[step.kind]))

    def _serve(self, jobs: list[_Job], pool: ThreadPool | None) -> None:
        job, move = jobs[0], jobs[0].move
        try:
            if isinstance(move, Step):
                self._take(jobs)
            elif isinstance(move, AsyncResult):
                self._resume(job, move.get())
            elif isinstance(move, VictimQuery) and pool:
                job.move = pool.apply_async(self._context.judge, (job.trial, move.box, move.patch))
            elif isinstance(move, VictimQuery):
                self._resume(job, self._context.judge(job.trial, move.box, move.patch))
        except torch.OutOfMemoryError as error:
            self._make_room(jobs, error)
        except AuditError as error:
            if len(jobs) == 1:
                job.trial.error, job.move = error.with_traceback(None), None
                return
            for alone in jobs:
                self._serve([alone], pool)

    def _take(self, jobs: list[_Job]) -> None:
        results = self._take_steps([cast(Step, job.move) for job in jobs])
        for job, result in zip(jobs, results, strict=True):
            self._resume(job, result)

    def _resume(self, job: _Job, answer: Any) -> None:
        try:
            job.move = job.search.send(answer)
        except StopIteration:
            job.move = None
        except (AuditError, torch.OutOfMemoryError) as error:
            job.trial.error, job.move = error.with_traceback(None), None
        # To the back of the line.
        self._jobs.remove(job)
        self._jobs.append(job)

    def _make_room(self, jobs: list[_Job], error: Exception) -> None:
        """After running out of memory: halves the batch, or else defers other images, or else fails this one."""
        job = jobs[0]
        others = [other for other in self._jobs if other is not job and isinstance(other.move, Step)]
        if len(jobs) > 1:
            self._limits[cast(Step, job.move).kind] = len(jobs) // 2
        elif others:
            for other in others[len(others) // 2 :]:
                self._jobs.remove(other)
                other.trial.updates, other.trial.cost = 0, 0.0
                self._deferred.append(other.trial)
            self._window = len(self._jobs)
        else:
            job.trial.error, job.move = error.with_traceback(None), None


def _batch_sizes(context: AttackContext) -> tuple[int, int]:
    """How many images are searched at once, and how many of them share a whole pass."""
    size, on_cpu = context.twin.parameter_count, context.twin.device.type == "cpu"
    usual = (16 if size < LARGE_TWIN else 2) * (1 if on_cpu else 2)
    window = context.batch_size or (GUARDED_AT_ONCE if context.guard else usual)
    # A CPU gains little from batching large passes, and its system kills a process that runs out of memory.
    return window, min(window, 4 if size < SMALL_TWIN else 1) if on_cpu else window
