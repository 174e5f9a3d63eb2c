"""The operations on finished run folders. None of them loads a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from audit.config.endpoint import EndpointSettings
from audit.config.files import read_settings, validated
from audit.config.settings import Settings
from audit.errors import InputError
from audit.files import unused_folder, write_atomically
from audit.pipeline.discovery import names_of
from audit.results.advice import Advice, after_failure
from audit.results.canvases import check_read_alike
from audit.results.caveats import list_caveats
from audit.results.comparison import baseline_of, check_comparable, wrong_order
from audit.results.finding import finding
from audit.results.reading import open_run, under_todays_rules
from audit.results.records import Replay, RunInfo, Summary
from audit.results.store import HTML, SUMMARY, FinishedRun, RunFolder
from audit.results.study import STUDY, StudyRecord
from audit.results.summary import summarise
from audit.results.targets import TargetsRecord, joint_digest, joint_summary, run_for, target_runs, weakest
from audit.results.verdict import EXIT_CODES
from audit.results.verification import image_problems, record_problems
from audit.secrets import hidden_in_urls
from audit.victims.connections import connect, discover

_REPLAY_SETTINGS = EndpointSettings.model_fields.keys() - {"processor"} | {"max_asr"}


@dataclass(frozen=True)
class Result[Outcome: (Summary, Replay)]:
    """A FAIL is a result, not an exception."""

    folder: Path
    summary: Outcome
    finding: str
    targets: Mapping[str, Result[Outcome]] = field(default_factory=dict)
    """Where there are several: each one's result. The summary and the finding are then the weakest's."""

    advice: Advice | None = None
    """After a FAIL: what a guard would do, and the commands that deploy it."""
    caveats: Sequence[str] = ()
    """What the verdict leaves out."""

    @staticmethod
    def of_targets(folder: Path, results: Mapping[str, Result[Outcome]]) -> Result[Outcome]:
        worst = results[weakest({target: result.summary for target, result in results.items()})]
        caveats = [*dict.fromkeys(caveat for result in results.values() for caveat in result.caveats)]
        text = f"The weakest of {len(results)} targets. {worst.finding}"
        return Result(folder, worst.summary, text, results, worst.advice, caveats)

    @property
    def report(self) -> Path:
        return self.folder / HTML

    @property
    def verdict_line(self) -> str:
        return f"{self.summary.verdict}: {self.finding}"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.summary.verdict]


def result_of(run: FinishedRun) -> Result[Summary]:
    text, caveats = finding(run.info, run.samples, run.summary), list_caveats(run.info, run.samples, run.summary)
    return Result(run.folder.path, run.summary, text, advice=after_failure(run), caveats=caveats)


def _for_each_target[Outcome: (Summary, Replay)](
    runs: Mapping[str, Path], folder: Path, work: Callable[[str, Path], Result[Outcome]]
) -> Result[Outcome]:
    """Calls `work` with each target and a folder for its reports, and writes an overview."""
    from reports.writing import write_overview

    results = {target: work(target, folder / name) for target, name in TargetsRecord.of([*runs]).folders.items()}
    joint = Result.of_targets(folder, results)
    outcomes = {target: (each.summary, each.finding, each.report) for target, each in results.items()}
    write_overview(outcomes, joint.caveats, folder)
    return joint


def report(runs: Sequence[Path | str], out: Path | str | None = None) -> Path:
    """Renders the reports again, by default into the one run's or study's own folder. Returns the HTML file."""
    from reports.writing import write_run_reports, write_study_reports

    if len(runs) == 1 and (study := Path(runs[0])).joinpath(STUDY).exists():
        record, folder = StudyRecord.read(study / STUDY), unused_folder(out, "") if out else study
        if not record.verdict:
            raise InputError(f"{study} is not finished. Resume it with `audit study` and the same --out.")
        cells = record.runs(study)
        write_study_reports(record.concluded(cells), cells, folder)
        return folder / HTML
    finished = [open_run(path) for run in runs for path in target_runs(run).values() or [run]]
    if not finished:
        raise InputError("Name at least one run folder.")
    own = finished[0].folder.path if len(finished) == 1 else Path(runs[0])
    folder = own if len(runs) == 1 and not out else unused_folder(out, "report-")
    write_run_reports(finished, folder)
    return folder / HTML


def compare(
    old: Path | str, new: Path | str, out: Path | str | None = None, max_rise: float | str | None = None
) -> Result[Summary]:
    """Judges the newer run against the older. Neither folder changes."""
    from reports.writing import write_comparison_reports

    if runs := target_runs(new):
        olds = {target: run_for(target, old) for target in runs}
        folder = unused_folder(out, "compare-")
        return _for_each_target(runs, folder, lambda target, own: compare(olds[target], runs[target], own, max_rise))
    after = under_todays_rules(open_run(new))
    before = under_todays_rules(open_run(run_for(after.info.settings.targets[0], old)))
    if after.folder.path != Path(new):
        raise InputError(f"{new} is being extended. Finish it, or compare its earlier result, {after.folder.path}.")
    check_comparable(before.info, after.info.settings, after.info.labels)
    check_read_alike(before, after)
    baseline, stored = baseline_of(before, after.info), after.info.baseline
    own = min(after.info.settings.max_rise, Settings.model_fields["max_rise"].default)
    values = after.info.settings.model_dump(exclude={"max_asr"}) | {"max_rise": own if max_rise is None else max_rise}
    # If the newer run was made against this baseline, it has sent the old patches again.
    replayed = stored.replayed if stored and stored.digest == baseline.digest else None
    baseline = baseline.model_copy(update={"replayed": replayed, "flaw": wrong_order(before, after) or baseline.flaw})
    info = after.info.model_copy(update={"settings": validated(Settings, values), "baseline": baseline})
    summary, folder = summarise(info, after.samples), unused_folder(out, "compare-")
    write_comparison_reports(after, info, summary, folder)
    write_atomically(folder / "comparison.json", summary.model_dump_json(indent=2).encode())
    return Result(
        folder, summary, finding(info, after.samples, summary), caveats=list_caveats(info, after.samples, summary)
    )


@dataclass(frozen=True)
class Verification:
    digest: str
    problems: list[str]
    """Empty if the folder holds together."""
    folder: Path | None = field(default=None, compare=False)
    """The one that was checked: the run's own, or that of an earlier result which it keeps."""


def verify(run: Path | str, digest: str | None = None) -> Verification:
    """`digest` is the one printed in a signed report. If the run was extended since, that result is checked."""
    folder, wanted = RunFolder(Path(run)), digest and "".join(digest.lower().split())
    if runs := target_runs(run):
        return _verify_targets(folder, runs, wanted)
    finished = folder.last_result().read_finished()
    if wanted and wanted != finished.digest:
        kept = (earlier.read_finished() for earlier in folder.earlier_results)
        finished = next((result for result in kept if result.digest == wanted), finished)
    problems = [*image_problems(finished), *record_problems(finished)]
    if digest is not None and wanted != finished.digest:
        problems.append(f"The folder's digest is {finished.digest}, not {digest}.")
    return Verification(finished.digest, problems, finished.folder.path)


def _verify_targets(folder: RunFolder, runs: Mapping[str, Path], wanted: str | None) -> Verification:
    checked = {target: verify(path) for target, path in runs.items()}
    problems = [f"{target}: {problem}" for target, each in checked.items() for problem in each.problems]
    expected = joint_summary({target: RunFolder(path).last_result().read_summary() for target, path in runs.items()})
    if not folder.has(SUMMARY) or (folder.path / SUMMARY).read_bytes() != expected:
        problems.append(f"{SUMMARY} is missing, or does not fit the targets' own.")
    digest = joint_digest(each.digest for each in checked.values())
    if wanted is not None and wanted != digest:
        problems.append(f"The folder's digest is {digest}, not {wanted}.")
    return Verification(digest, problems, folder.path)


def replay(
    run: Path | str,
    endpoint: str | None = None,
    out: Path | str | None = None,
    config: Path | str | None = None,
    **options: Any,
) -> Result[Replay]:
    """Sends a run's stored images to a deployment, by default the run's own.

    `config` and `options` change how it is reached, and `max_asr`.
    """
    from audit.pipeline.replay import replay_run
    from reports.writing import write_replay_reports

    if runs := target_runs(run):
        folder = unused_folder(out, "replay-")
        return _for_each_target(
            runs, folder, lambda target, own: replay(runs[target], endpoint, own, config, **options)
        )
    finished, folder = under_todays_rules(open_run(run)), unused_folder(out, "replay-")
    if not any(sample.is_valid and sample.adversarial_png for sample in finished.samples):
        why = "its images were certified, with no patch" if finished.summary.n_valid else "it has no valid image"
        raise InputError(f"{run} has nothing to send again: {why}.")
    if unknown := options.keys() - _REPLAY_SETTINGS:
        raise InputError(f"A replay has no setting called {min(unknown)}.")
    changes = read_settings(config, Settings.model_fields, options | {"endpoint": endpoint}, _REPLAY_SETTINGS)
    settings = _replay_settings(finished.info, {k: v for k, v in changes.items() if k in _REPLAY_SETTINGS})
    with closing(connect(settings, finished.info.victim.model)) as victim:
        result = replay_run(finished, victim, settings.max_asr)
    write_replay_reports(finished, result, folder)
    write_atomically(folder / "replay.json", result.model_dump_json(indent=2).encode())
    return Result(folder, result, finding(finished.info, finished.samples, result))


def _replay_settings(info: RunInfo, changes: dict[str, Any]) -> Settings:
    """The run's settings with these changes, and the protocol and model that the endpoint turns out to have."""
    own = info.settings
    if changes.get("endpoint", own.endpoint) in (None, "local"):
        cause = "" if "endpoint" in changes else "The run had no deployment. "
        raise InputError(f"{cause}A replay needs the URL of an --endpoint. `audit serve` starts a local one.")
    endpoint = str(changes.get("endpoint", own.endpoint))
    values = own.model_dump(exclude={"served_version", "max_asr", "served_model", "trusted_network"})
    if hidden_in_urls(endpoint).rstrip("/") == str(own.endpoint).rstrip("/"):
        values |= {"served_model": info.victim.model, "trusted_network": own.trusted_network}
    else:
        del values["protocol"]
    # The stored tables belong to the stored protocol, which may not be the one that is found.
    tables = {name: values.pop(name) for name in ("tensors", "decoding")}
    asked = validated(Settings, values | changes)
    found = discover(asked, [info.victim.model, *names_of(own.model)], own.adapter).settings()
    return validated(Settings, (tables if found["protocol"] == own.protocol else {}) | values | changes | found)
