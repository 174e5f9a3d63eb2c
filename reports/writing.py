"""The four report files of a run, a comparison, a replay or a study."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from audit.files import write_atomically
from audit.results.finding import finding
from audit.results.records import Replay, Replayed, RunInfo, Sample, Summary
from audit.results.store import CSV, HTML, JUNIT, PDF, FinishedRun
from audit.results.study import CellRecord, StudyRecord
from reports.document import Link, Part, Table
from reports.machine_readable import Suite, render_csv, render_junit
from reports.opening import model_name
from reports.overview_view import Outcome, overview_part
from reports.rendering import render_html, render_pdf
from reports.review_view import comparison_part, replay_part
from reports.run_view import run_parts
from reports.study_view import study_part


def write_run_reports(runs: Sequence[FinishedRun], folder: Path) -> None:
    runs = sorted(runs, key=lambda run: (model_name(run.info), str(run.info.settings.task)))
    rows = (
        {
            "run": run.folder.path.absolute().name,
            "model": model_name(run.info),
            "task": run.info.settings.task,
            "target": run.info.settings.target,
            "scene": run.info.scenes.get(sample.source),
            **vars(sample),
        }
        for run in runs
        for sample in run.samples
    )
    table = render_csv(["run", "model", "task", *Sample.model_fields, "scene", "target"], rows)
    _write(folder, run_parts(runs), [run.summary for run in runs], table)


def write_comparison_reports(new: FinishedRun, info: RunInfo, summary: Summary, folder: Path) -> None:
    assert info.baseline and summary.comparison
    kinds = ("newly_invalid", "newly_valid", "not_ruled_out", "still_exploited", "newly_fooled", "newly_safe")
    changes = {source: kind for kind in kinds for source in getattr(summary.comparison, kind)}
    rows = (
        {
            "source": sample.source,
            "old_status": old.status,
            "new_status": sample.status,
            "change": changes.get(sample.source),
        }
        for sample in new.samples
        if (old := info.baseline.images.get(sample.source))
    )
    table = render_csv(["source", "old_status", "new_status", "change"], rows)
    _write(folder, [comparison_part(new, info, summary)], [summary], table)


def write_replay_reports(run: FinishedRun, replay: Replay, folder: Path) -> None:
    _write(folder, [replay_part(run, replay)], [replay], render_csv([*Replayed.model_fields], map(vars, replay.images)))


def write_overview(
    results: Mapping[str, tuple[Summary | Replay, str, Path]], caveats: Sequence[str], folder: Path
) -> None:
    """For several targets, from each one's result, finding and report, and the `caveats` of them all."""
    outcomes = [Outcome(result, words, Link(target, report)) for target, (result, words, report) in results.items()]
    suites = [Suite(link.text, of.verdict, f"{words} {of.reason}", of.checks) for of, words, link in outcomes]
    rows = [[each.link, suite.verdict, suite.message] for each, suite in zip(outcomes, suites, strict=True)]
    part = overview_part(
        f"{len(rows)} targets", outcomes, Table(["Target", "Verdict", "Finding"], rows, [2, 2, 9]), caveats
    )
    _write_files(folder, [part], suites, render_csv(Suite._fields[:3], (suite._asdict() for suite in suites)))


def write_study_reports(record: StudyRecord, runs: dict[str, FinishedRun], folder: Path) -> None:
    counts = ["n_total", "n_valid", "n_success", "n_error"]
    figures = ["verdict", *counts, "asr", "ci_low", "ci_high", "attack_seconds", "n_scenes"]
    rows = (
        vars(cell) | (vars(runs[cell.name].summary) if cell.name in runs else dict.fromkeys(figures))
        for cell in record.cells
    )
    part, table = study_part(record, runs), render_csv([*CellRecord.model_fields, *figures], rows)
    cells = [
        Suite(
            name,
            run.summary.verdict,
            f"{finding(run.info, run.samples, run.summary)} {run.summary.reason}",
            run.summary.checks,
        )
        for name, run in runs.items()
    ]
    _write_files(folder, [part], [Suite(part.title, part.opening.verdict, part.opening.reason, []), *cells], table)


def _write(folder: Path, parts: Sequence[Part], results: Sequence[Summary | Replay], table: bytes) -> None:
    """Writes the four files. `results` belong to the last of the parts, in order."""
    judged = zip(parts[-len(results) :], results, strict=True)
    suites = [
        Suite(part.title, of.verdict, f"{part.finding} {part.opening.reason or of.reason}", of.checks)
        for part, of in judged
    ]
    _write_files(folder, parts, suites, table)


def _write_files(folder: Path, parts: Sequence[Part], suites: Sequence[Suite], table: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = {HTML: render_html(parts, folder), PDF: render_pdf(parts), JUNIT: render_junit(suites), CSV: table}
    for name, content in files.items():
        write_atomically(folder / name, content)
