"""A run in progress: its folder, its records so far, and its way to the models."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from audit.data.dataset import Item
from audit.errors import AuditError
from audit.files import locked_folder
from audit.log import RunLog, get_logger, run_log
from audit.pipeline.jobs import AttackRound, Job
from audit.pipeline.listener import Listener
from audit.pipeline.operations import Executor
from audit.pipeline.plan import Plan
from audit.pipeline.reading import read_images
from audit.results.records import Check, RunInfo, Sample
from audit.results.resume import StoredRun
from audit.results.store import INFO, LOG, RunFolder
from audit.results.summary import could_pass

log = get_logger(__name__)
ERRORS_IN_A_ROW = 5
QUICKLY_READ = 1000
"""Files. Reading more takes long enough to deserve a message."""


class Run:
    """Keeps run.json and the samples in memory, and writes each change to disk at once. It is the images' `Sink`."""

    info: RunInfo
    """Set by `begin`."""

    def __init__(self, plan: Plan, executor: Executor, listener: Listener, log_file: RunLog) -> None:
        self.plan, self.listener, self.job, self.folder = plan, listener, Job(plan), RunFolder(plan.out)
        self.previous = StoredRun.read(self.folder)
        """The run that the folder held at the start, if any."""
        self.samples = dict(self.previous.samples) if self.previous else {}
        """By source."""
        self._executor, self._log = executor, log_file
        self._lock, self._errors_in_a_row = threading.Lock(), 0

    @classmethod
    @contextmanager
    def opened(cls, plan: Plan, executor: Executor, listener: Listener) -> Iterator[Run]:
        """Locks the plan's folder. Raises `InputError` if it holds a run that this plan does not continue."""
        with locked_folder(plan.out, INFO), run_log(plan.settings.secrets()) as log_file:
            run = cls(plan, executor, listener, log_file)
            if len(plan.images) > QUICKLY_READ:
                listener.say(f"Reading {len(plan.images):,} files to find the scenes among them.")
            if run.previous:
                run.previous.check_resumable(plan.settings, plan.images, plan.dataset.scan.unusable)
            yield run

    def begin(self, info: RunInfo) -> None:
        """The first write to the folder."""
        self.folder.begin(info)
        self._log.write_to(self.folder.path / LOG)
        self.info, self.job = info, replace(self.job, journals=self.folder.journals)

    def call[T](self, operation: Callable[..., T], *args: object) -> T:
        """Runs one of `audit.pipeline.operations`, in this process or on a worker."""
        log.debug("Calling %s.", operation.__name__)
        return self._executor.call(self.job, operation, *args)

    def attack(self, attack_round: AttackRound, items: Sequence[Item], finished: Collection[Sample]) -> None:
        """Records each of `items`. `finished` has the records of the run's other images, for the listener."""
        self.listener.begin(len(self.plan.images), finished)
        log.debug("Attacking %d images with %s.", attack_round.count, attack_round.attack)
        self._errors_in_a_row = 0
        self._executor.attack(self.job, attack_round, read_images(self.plan, items, self), self)

    def update(self, **fields: object) -> None:
        """Changes fields of run.json."""
        self.info = self.info.updated(**fields)
        self.folder.write_info(self.info)

    def add_checks(self, *new: Check) -> None:
        """Each replaces the one of its name, unless that failed: images were judged under the failure."""
        checks = {check.name: check for check in self.info.checks}
        for check in new:
            log.debug("The %s check: %s. %s", check.name, check.outcome, check.detail)
            if not (check.name in checks and checks[check.name].failed):
                checks[check.name] = check
        self.update(checks=list(checks.values()))

    def list_tested_samples(self) -> list[Sample]:
        return [sample.as_tested for sample in self.samples.values()]

    def could_pass(self) -> bool:
        return could_pass(self.info, list(self.samples.values()))

    def keep_png(self, content: bytes) -> str:
        with self._lock:
            return self.folder.write_png(content)

    def append(self, sample: Sample) -> None:
        self.folder.append(sample)
        self.samples[sample.source] = sample

    def record(self, sample: Sample) -> None:
        """Appends a new outcome, from any thread. Raises `AuditError` after too many errors in a row."""
        with self._lock:
            self.append(sample)
            self.listener.recorded(sample)
            # A victim that answers but wavers is for the self-checks to judge.
            if sample.status != "unreadable" and sample.fault not in ("unconfirmed", "changed", "guard"):
                self._errors_in_a_row = self._errors_in_a_row + 1 if sample.status == "error" else 0
            if self._errors_in_a_row == ERRORS_IN_A_ROW:
                raise AuditError(f"Stopped after {ERRORS_IN_A_ROW} errors in a row. The last: {sample.reason}")
