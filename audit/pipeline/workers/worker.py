"""A worker: the models in a process of their own. Every call brings all it needs, so a new worker can take any over."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any
from uuid import UUID, uuid4

from audit.errors import AuditError, InputError
from audit.pipeline import operations
from audit.pipeline.jobs import Job, Preflight
from audit.pipeline.models import Models
from audit.pipeline.workers import transfer
from audit.pipeline.workers.progress import Kept, Progress
from audit.twins.loading.checkpoint import Checkpoint
from audit.victims.connections import Connections

RELEASE = version("infrapatch-audit")


@dataclass(frozen=True)
class Call:
    """One of `audit.pipeline.operations`, for a worker."""

    job: Job
    operation: Callable[..., Any]
    args: tuple[object, ...]
    journals: Mapping[str, bytes]
    release: str = RELEASE
    id: UUID = field(default_factory=uuid4)


@dataclass(frozen=True)
class Outcome:
    """A call's value or error, and the progress that was not yet handed over."""

    value: Any
    error: AuditError | None
    progress: list[Kept]


class Worker:
    def __init__(self, keep_clean_replies: bool) -> None:
        self._models = Models(Connections(), lambda message: None, keep_clean_replies)
        self._checkpoint: tuple[object, Checkpoint] | None = None
        self._accepted: Preflight | None = None
        self._progress: dict[UUID, Progress] = {}
        self._taking = threading.Lock()

    def run(self, function: Callable[..., Any], *args: object) -> Any:
        """For what needs this machine, and not the models."""
        return function(*args)

    def call(self, call: Call) -> Outcome:
        job, progress, value, error = self._accept(call.release, call.job), Progress(call.journals), None, None
        self._progress = {call.id: progress}
        args = (*call.args, progress) if call.operation is operations.attack else call.args
        try:
            value = call.operation(self._models, replace(job, journals=progress), *args)
        except AuditError as raised:
            error = raised
        return Outcome(value, error, self.hand_over(call.id))

    def hand_over(self, call: UUID) -> list[Kept]:
        """That call's progress since it was last asked for. It is asked from a second thread, while the call runs."""
        with self._taking:
            return progress.take() if (progress := self._progress.get(call)) else []

    def _accept(self, release: str, job: Job) -> Job:
        """The job with this machine's copy of the model. Raises if that is missing, or fails the run's checks."""
        if release != RELEASE:
            raise InputError(f"A worker has version {RELEASE} of infrapatch-audit, and this machine {release}.")
        remote = job.plan.checkpoint
        key = remote.name, remote.system_prompt, remote.processor, [*transfer.sources_of(remote)]
        if self._checkpoint is None or self._checkpoint[0] != key:
            self._checkpoint = key, transfer.on_this_machine(remote)
        job = replace(job, plan=replace(job.plan, checkpoint=self._checkpoint[1]))
        if job.reference and self._accepted is not (own := operations.preflight(self._models, job)):
            then, on_record = job.reference.probes, {check.name for check in job.reference.checks if check.failed}
            for check in own.checks + ([operations.check_unchanged(self._models, job, then)] if then else []):
                if check.failed and check.name not in on_record:
                    raise AuditError(f"On one of the workers, the {check.name} check failed. {check.detail}")
            self._accepted = own
        return job
