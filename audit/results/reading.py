"""Opening a finished run. A folder whose figures or verdict do not follow from its records is refused."""

from dataclasses import replace
from pathlib import Path

from audit.errors import InputError
from audit.results import format_1, format_2
from audit.results.statistics import Scenes
from audit.results.store import FinishedRun, RunFolder
from audit.results.verification import recompute_summary, record_problems


def open_run(path: Path | str) -> FinishedRun:
    """The finished run as it was recorded. Of a run that is being extended, this is the result before."""
    return checked_run(RunFolder(Path(path)).last_result().read_finished())


def checked_run(run: FinishedRun) -> FinishedRun:
    """Raises `InputError` if its summary does not follow from its records."""
    if problem := next(record_problems(run), None):
        raise InputError(f"{run.folder.path} was edited or damaged. {problem} `audit verify` says more.")
    # The reason's wording is not compared, so it is not taken from the file either.
    return run if run.info.format_version == 1 else replace(run, summary=recompute_summary(run))


def under_todays_rules(run: FinishedRun) -> FinishedRun:
    """The run, migrated if it is of an earlier format. Every new decision from a stored run starts here."""
    migrate = {1: format_1.migrated, 2: format_2.migrate_run}.get(run.info.format_version)
    return migrate(run) if migrate else run


def scenes_of(run: FinishedRun) -> Scenes:
    """The run's scenes, as its recorded intervals count them."""
    return format_1.Groups.among(run.samples) if run.info.format_version == 1 else run.info.get_scenes()
