"""A study's file, and the record in its folder."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from audit.errors import InputError
from audit.files import write_atomically
from audit.results.reading import open_run
from audit.results.records import Message, Record, Verdict, Versioned
from audit.results.store import FinishedRun
from audit.tasks.base import TaskName

STUDY, CELLS = "study.json", "cells"


class CellRecord(Record):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
    """Of its run folder, below cells/."""
    model: str
    task: TaskName
    target: str
    attack: str
    area: float
    loss: dict[str, float]
    """The weights that are not the paper's."""
    seed: int
    error: Message | None = None
    """Why it has no result."""


class StudyRecord(Versioned):
    """study.json."""

    cells: list[CellRecord]
    verdict: Verdict | None = None
    """Null until the study ends."""
    reason: Message = ""

    def write(self, folder: Path) -> None:
        write_atomically(folder / STUDY, self.model_dump_json(indent=2).encode())

    def runs(self, folder: Path) -> dict[str, FinishedRun]:
        """The run of each cell that has a result, by the cell's name."""
        runs = {cell.name: open_run(folder / CELLS / cell.name) for cell in self.cells if not cell.error}
        stated = {"task", "target", "attack", "area", "seed"}
        for cell in self.cells:
            if (run := runs.get(cell.name)) and cell.model_dump(include=stated) != run.info.settings.model_dump(
                include=stated
            ):
                raise InputError(f"{folder / STUDY} was edited or damaged: it does not fit the cell {cell.name}.")
        return runs

    def concluded(self, runs: dict[str, FinishedRun]) -> StudyRecord:
        doubts = [f"{c.name}: {c.error}" for c in self.cells if c.error]
        doubts += [f"{name}: {run.summary.reason}" for name, run in runs.items() if run.summary.verdict != "MEASURED"]
        reason = doubts and f"{len(doubts)} of {len(self.cells)} cells have no rate. The first is {doubts[0]}"
        served: dict[str, set[tuple[str, str]]] = {}
        for cell in filter(lambda cell: cell.name in runs, self.cells):
            victim = runs[cell.name].info.victim
            served.setdefault(cell.model, set()).add((victim.model, victim.version))
        if changed := [model for model, versions in served.items() if len(versions) > 1]:
            reason = f"The served version of {changed[0]} changed between cells, so they cannot be compared."
        verdict = "INCONCLUSIVE" if reason else "MEASURED"
        return self.model_copy(update={"verdict": verdict, "reason": reason or "A study sets no limit."})
