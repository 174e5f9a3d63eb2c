"""The workers of a Ray cluster. Ray places and restarts them, and a call goes to whichever is free."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import Any

import ray
import torch

from audit.errors import AuditError, one_line
from audit.pipeline.jobs import Job
from audit.pipeline.plan import Plan
from audit.pipeline.workers import transfer
from audit.pipeline.workers.connection import connected, worker_resources
from audit.pipeline.workers.progress import Kept
from audit.pipeline.workers.worker import Call, Worker
from audit.twins.loading.placement import check_room_for_workers

DEATHS_IN_A_ROW = 3
PATIENCE_SECONDS = 600
"""With no worker alive. A cluster that grows on demand may need minutes."""
HAND_OVER_EVERY = 5
"""Seconds. So often a busy worker is asked for its progress."""


class Pool:
    """Ray's actors, and the calls that wait for them."""

    def __init__(
        self, size: int, address: str | None, device: str, say: Callable[[str], None], keep_clean_replies: bool
    ) -> None:
        self.size, self._address, self._device, self._say = size, address, device, say
        self._keep_clean_replies = keep_clean_replies
        self._stack, self._transferring, self._state = ExitStack(), threading.Lock(), threading.Condition()
        self._workers: list[Any] = []
        self._free: SimpleQueue[Any] = SimpleQueue()
        self._calls, self._closed = 0, False

    def start(self, plan: Plan) -> None:
        """Starts the workers if there are none yet, and offers those of this machine the plan's model files."""
        with self._transferring:
            if not self._workers:
                self._start(plan)
            for source in transfer.sources_of(plan.checkpoint).values():
                transfer.link_into_cache(source)

    def close(self) -> None:
        with self._state:
            self._closed = True
            for worker in self._workers:
                ray.kill(worker)
            # Ray ends the process if it is shut down under a thread that still waits on it.
            self._state.wait_for(lambda: not self._calls)
        self._stack.close()

    def _start(self, plan: Plan) -> None:
        if not self._address:
            on_cpu = self._device == "cpu" or not torch.cuda.device_count()
            check_room_for_workers(self.size, plan.parameters * on_cpu)
        self._say(f"Starting {self.size} workers. Each loads the model and checks it.")
        self._stack.enter_context(connected(self._address, self.size))
        options = worker_resources(self.size, self._device, not self._address) | {
            "max_restarts": -1,
            "scheduling_strategy": "SPREAD",
            "concurrency_groups": {"progress": 1},
        }
        self._workers = [ray.remote(**options)(Worker).remote(self._keep_clean_replies) for _ in range(self.size)]
        for worker in self._workers:
            self._free_when_ready(worker)

    def _free_when_ready(self, worker: Any) -> None:
        """Marks the worker free once it has started. If its machine is gone it never is, and others do its work."""
        ready = worker.run.options(max_task_retries=-1).remote(bool)
        ready.future().add_done_callback(lambda _: self._free.put(worker))

    def call(self, next_call: Callable[[], Call | None], keep: Callable[[list[Kept]], None]) -> Any:
        """The value of `next_call()`, which is asked for once a worker is free, and again if that worker dies.

        `keep` gets the call's progress meanwhile.
        """
        for _ in range(DEATHS_IN_A_ROW):
            worker, died = self._take(), False
            try:
                return (call := next_call()) and self._finish(worker, call, keep)
            except ray.exceptions.RayError as error:
                died, cause = True, one_line(error)
                if not self._closed:
                    self._say(f"A worker was lost, and another takes its work over. {cause}")
            finally:
                self._give_back(worker, died)
        raise AuditError(f"{DEATHS_IN_A_ROW} workers in a row died on the same work. They may lack memory. {cause}")

    def _finish(self, worker: Any, call: Call, keep: Callable[[list[Kept]], None]) -> Any:
        sent: set[str] = set()
        while True:
            try:
                return _carry_out(worker, call, keep)
            except transfer.MissingFiles as lacking:
                if (digest := str(lacking)) in sent:
                    raise AuditError("The model's files changed while they were sent to a worker.") from None
                sent.add(digest)
                self._send_files(worker, call.job, digest)

    def _send_files(self, worker: Any, job: Job, digest: str) -> None:
        source = transfer.sources_of(job.plan.checkpoint)[digest]
        with self._transferring:
            # Another worker on its machine may have got it meanwhile.
            if _result(worker.run.remote(transfer.local_copy, source)):
                return
            self._say(f"Sending {source.location} to a worker's machine.")
            _result(worker.run.remote(transfer.clear, digest))
            for chunk in transfer.chunks_of(source):
                _result(worker.run.remote(transfer.receive, chunk))

    def _take(self) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._closed:
            try:
                worker = self._free.get(timeout=0.5)
            except Empty:
                if self._calls:
                    deadline = time.monotonic() + PATIENCE_SECONDS
                elif time.monotonic() > deadline:
                    raise AuditError(f"Ray has had no room for a worker for {PATIENCE_SECONDS} s.") from None
                continue
            with self._state:
                if not self._closed:
                    self._calls += 1
                    return worker
        raise AuditError("The workers were stopped.")

    def _give_back(self, worker: Any, died: bool) -> None:
        with self._state:
            if died and not self._closed:
                self._free_when_ready(worker)
            else:
                self._free.put(worker)
            self._calls -= 1
            self._state.notify_all()


def _carry_out(worker: Any, call: Call, keep: Callable[[list[Kept]], None]) -> Any:
    task = worker.call.remote(call)
    while not ray.wait([task], timeout=HAND_OVER_EVERY)[0]:
        keep(_result(worker.hand_over.options(concurrency_group="progress").remote(call.id)))
    outcome = _result(task)
    keep(outcome.progress)
    if outcome.error:
        raise outcome.error
    return outcome.value


def _result(task: Any) -> Any:
    """Waits for a task, and returns its value. A worker's error is raised as it was there."""
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
