"""Running a study's cells, each as an audit of its own."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from audit.config.settings import ATTACK_SETTINGS
from audit.errors import AuditError, InputError, VictimDown
from audit.pipeline.cells import Cell
from audit.pipeline.description import describe_model
from audit.pipeline.listener import Listener, LoggingListener
from audit.pipeline.operations import Executor
from audit.pipeline.plan import Plan, make_plan
from audit.pipeline.run import run_audit
from audit.results.finding import finding
from audit.results.records import Sample
from audit.results.resume import StoredRun
from audit.results.store import RunFolder
from audit.results.study import CELLS, CellRecord
from audit.text import counted
from audit.victims.connections import Connections


def plan_cells(listed: Sequence[Cell], folder: Path, connections: Connections) -> dict[str, Plan]:
    """Each cell's plan, by name. All are made before any is run, so that bad input costs nothing."""
    shared: dict[str, Plan] = {}
    plans = {}
    for cell in listed:
        key, out = cell.settings.model_dump_json(exclude=ATTACK_SETTINGS), folder / CELLS / cell.record.name
        try:
            plan = shared[key] = shared.get(key) or make_plan(cell.settings, connections)
            cell.settings.threat.side(*plan.expectation.preprocessing.size)
        except InputError as error:
            raise InputError(f"{cell.record.model}: {error}") from error
        own = {name: getattr(cell.settings, name) for name in ATTACK_SETTINGS} | {"out": out}
        plans[cell.record.name] = replace(plan, settings=plan.settings.model_copy(update=own), out=out)
    return plans


def is_done(plan: Plan) -> bool:
    """Whether the cell's folder holds its result. Raises `InputError` if it holds another run."""
    if not (stored := StoredRun.read(RunFolder(plan.out))):
        return False
    stored.check_same_run(plan.settings, plan.images)
    if not stored.info.model.is_same(describe_model(plan)):
        raise InputError(f"{plan.out} was run with other weights, adapter or preprocessing. Name a new --out.")
    return stored.is_finished(plan.dataset.scan.unusable) and stored.info.images == plan.images


class CellRunner:
    def __init__(self, plans: dict[str, Plan], executor: Executor, listener: Listener, done: int) -> None:
        self._plans, self._executor, self._listener, self._done = plans, executor, listener, done
        self._errors: dict[str, str] = {}
        self._down: dict[str, str] = {}

    def run(self, waiting: Sequence[Cell]) -> dict[str, str]:
        """Returns the error of each cell that failed. Those that can share a twin and its checks run together."""
        groups: dict[tuple[str, str, bool], list[CellRecord]] = {}
        for cell in (cell.record for cell in waiting):
            tunes_twin = self._plans[cell.name].attack.tunes_twin
            groups.setdefault((cell.model, f"{cell.task} {cell.target}", tunes_twin), []).append(cell)
        for _, group in sorted(groups.items()):
            if self._executor.size == 1:
                list(map(self._run, group))
                continue
            # From this thread, because a local Ray ends with the one that started it. The cells will record a fault.
            with suppress(AuditError):
                self._executor.start(self._plans[group[0].name])
            with ThreadPool(self._executor.size) as threads:
                threads.map(self._run, group, chunksize=1)
        return self._errors

    def _run(self, cell: CellRecord) -> None:
        try:
            if cell.model in self._down:
                raise VictimDown(self._down[cell.model])
            run = run_audit(self._plans[cell.name], self._executor, LoggingListener(_CellListener(self._listener)))
            outcome = f"{run.summary.verdict}: {finding(run.info, run.samples, run.summary)}"
        except AuditError as error:
            self._errors[cell.name], outcome = str(error), f"Error: {error}"
            if isinstance(error, VictimDown):
                self._down[cell.model] = str(error)
        self._done += 1
        self._listener.say(f"[{self._done}/{len(self._plans)}] {cell.name}. {outcome}")


class _CellListener(Listener):
    """Passes on messages only. Cells may run side by side, so their images are not reported one by one."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def say(self, message: str) -> None:
        self._listener.say(message)

    def begin(self, total: int, finished: Collection[Sample]) -> None:
        self.say(f"Searching for patches on {counted(total - len(finished), 'image')}.")
