"""The operations that attack or check a model. They import torch only once their input has been checked."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from audit.api.results import Result, result_of
from audit.config.command import SETTINGS_FILE, resume_command
from audit.config.settings import Settings
from audit.config.study import Study
from audit.errors import AuditError, InputError
from audit.files import dated_folder, keep_result, locked_folder
from audit.pipeline.cells import cells_of
from audit.pipeline.discovery import with_served_model
from audit.pipeline.jobs import Job
from audit.pipeline.listener import Listener, LoggingListener
from audit.pipeline.plan import make_plan
from audit.results.records import Check, Summary
from audit.results.store import HTML, REPORTS, RunFolder
from audit.results.study import STUDY, CellRecord, StudyRecord
from audit.results.targets import TARGETS
from audit.results.task import text_task
from audit.results.verdict import EXIT_CODES
from audit.tasks.text import TEXT_TASKS
from audit.twins.loading.checkpoint import family_of
from audit.twins.registry import MODELS
from audit.victims.connections import Connections

if TYPE_CHECKING:
    from audit.pipeline.operations import Executor


def run(settings: Settings, listener: Listener | None = None) -> Result[Summary]:
    """Exports if needed, attacks, judges and writes the reports. An unfinished run in `settings.out` is resumed."""
    listener = LoggingListener(listener)
    settings = with_served_model(settings, listener.say)
    if settings.other_targets:
        return _run_targets(settings, listener)
    with closing(Connections()) as connections:
        plan = make_plan(settings, connections)

        from audit.pipeline.run import run_audit

        with (
            _advice_to_resume(plan.settings, plan.out, listener),
            closing(_executor(settings, connections, listener)) as executor,
        ):
            return result_of(run_audit(plan, executor, listener))


def _run_targets(settings: Settings, listener: Listener) -> Result[Summary]:
    from audit.pipeline.targets import plan_targets, run_targets

    folder = settings.out or dated_folder()
    with closing(Connections()) as connections:
        plans = plan_targets(settings, folder, connections)
        with (
            _advice_to_resume(settings, folder, listener),
            locked_folder(folder, TARGETS),
            closing(_executor(settings, connections, listener, keep_clean_replies=True)) as executor,
        ):
            runs = run_targets(settings, folder, plans, executor, listener)
    return Result.of_targets(folder, {target: result_of(run) for target, run in runs.items()})


@contextmanager
def _advice_to_resume(settings: Settings, out: Path, listener: Listener) -> Iterator[None]:
    try:
        yield
    except (AuditError, OSError, KeyboardInterrupt) as error:
        folder = RunFolder(out)
        if folder.has(SETTINGS_FILE) and not folder.summarised and not isinstance(error, InputError):
            listener.say(f"To resume: {resume_command(settings, out)}")
        raise


def check(settings: Settings, listener: Listener | None = None) -> list[Check]:
    """The self-checks that a run makes before it attacks. Nothing is stored."""
    listener = LoggingListener(listener)
    with closing(Connections()) as connections:
        settings = with_served_model(settings, listener.say)
        # Every target has to suit the model. The checks themselves hardly depend on it.
        plan, *_ = (make_plan(settings.for_target(target), connections) for target in settings.targets)

        from audit.pipeline.operations import preflight

        with closing(_executor(settings, connections, listener)) as executor:
            checks = executor.call(Job(plan), preflight).checks
        for assumption in connections.assumptions():
            listener.say(assumption)
        return checks


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    record: StudyRecord

    @property
    def report(self) -> Path:
        return self.folder / HTML

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.record.verdict or "INCONCLUSIVE"]


def cells(study: Study) -> list[CellRecord]:
    """What a study would run."""
    return [cell.record for cell in cells_of(study)]


def study(study: Study, listener: Listener | None = None) -> StudyResult:
    """Runs each cell that the folder lacks, and writes one report. A cell that fails does not stop the others."""
    listener = listener or Listener()
    listed = cells_of(replace(study, models={name: _found(name, own, listener) for name, own in study.models.items()}))
    folder = (study.shared.out or dated_folder("study-")).absolute()

    from audit.pipeline.study import CellRunner, is_done, plan_cells
    from reports.writing import write_study_reports

    with locked_folder(folder, STUDY), closing(Connections()) as connections:
        plans = plan_cells(listed, folder, connections)
        waiting = [cell for cell in listed if not is_done(plans[cell.record.name])]
        record = StudyRecord(cells=[cell.record for cell in listed])
        if (folder / STUDY).exists() and (old := StudyRecord.read(folder / STUDY)).verdict:
            if not waiting and old.cells == record.cells:
                raise InputError(f"{folder} holds a finished study. Name a new --out, or use `audit report` on it.")
            keep_result(folder, [STUDY, *REPORTS])
        record.write(folder)
        listener.say(f"{len(waiting)} of {len(listed)} cells to run. If it stops, resume it with --out {folder}")
        with closing(
            _executor(study.shared, connections, LoggingListener(listener), keep_clean_replies=True)
        ) as executor:
            errors = CellRunner(plans, executor, listener, len(listed) - len(waiting)).run(waiting)
        record = StudyRecord(cells=[cell.updated(error=errors.get(cell.name)) for cell in record.cells])
        record = record.concluded(runs := record.runs(folder))
        write_study_reports(record, runs, folder)
        record.write(folder)
    return StudyResult(folder, record)


def read_reply(settings: Settings, text: str) -> Literal["yes", "no", "unclear"]:
    """Whether the reply `text` reports the target, by the rule of the settings' task. No model is loaded.

    Raises:
        InputError: The task is classification, whose replies are scores.
    """
    family = family_of(settings.model) if settings.model in MODELS or not settings.task else None
    task = settings.task_or(family.default_task if family else "vqa")
    if task not in TEXT_TASKS or (family and family.kind != "generator"):
        raise InputError(f"{settings.model} is audited as a classifier, which gives scores and no text to read.")
    reports = text_task(settings.model_copy(update={"task": task})).reports(text)
    return "unclear" if reports is None else "yes" if reports else "no"


def _found(name: str, settings: Settings, listener: Listener) -> Settings:
    try:
        return with_served_model(settings, listener.say)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _executor(
    settings: Settings, connections: Connections, listener: Listener, keep_clean_replies: bool = False
) -> Executor:
    if settings.workers:
        from audit.pipeline.workers.executor import RayExecutor
        from audit.pipeline.workers.pool import Pool

        return RayExecutor(
            Pool(settings.workers, settings.ray_address, settings.device, listener.say, keep_clean_replies)
        )

    from audit.pipeline.models import Models
    from audit.pipeline.operations import LocalExecutor

    return LocalExecutor(Models(connections, listener.say, keep_clean_replies))
