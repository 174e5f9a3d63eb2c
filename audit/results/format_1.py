"""Run folders of format 1: the figures that their records must give, and the same records in today's format."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from audit.data.frames import read_frame
from audit.data.scenes import find_scenes
from audit.results import format_2
from audit.results.comparison import compare_samples
from audit.results.records import Comparison, Replayed, RunInfo, Sample, Summary
from audit.results.statistics import Rate, Scenes, design_effect
from audit.results.store import FinishedRun
from audit.results.summary import summary_from
from audit.results.task import task_fields, task_of
from audit.tasks.base import REJECTED_CLEAN, Task

NOT_RECOMPUTED = format_2.NOT_RECOMPUTED | {
    "n_ambiguous": True,
    "n_near_duplicates": True,
    "n_scenes": True,
    "n_false_alarms": True,
    "n_without_target": True,
    "false_alarm_rate": True,
    "comparison": {"not_ruled_out"},
}
"""The parts of a summary that format 1 lacks or defines otherwise. No verdict rests on them."""


@dataclass(frozen=True)
class Groups(Scenes):
    """Format 1 weighs every image alike, and widens an interval by the design effect of the manifest's groups."""

    effect: float

    @classmethod
    def among(cls, samples: Sequence[Sample]) -> Groups:
        counted = [sample for sample in samples if sample.is_valid or sample.status == "error"]
        shared = {sample.source: f"\0{sample.group}" for sample in samples if sample.group}
        return cls(shared, design_effect(sample.group for sample in counted))

    def rate(self, outcomes: Mapping[str, bool]) -> Rate:
        return Rate(fmean(outcomes.values()), len(outcomes) / self.effect)


def recorded_summary(info: RunInfo, samples: Sequence[Sample]) -> Summary:
    """Today's verdict table, on only the evidence that format 1 counts."""
    counted, groups = [s for s in samples if s.is_valid or s.status == "error"], Groups.among(samples)
    comparison = None
    if info.baseline:
        # An old patch counts only where it still works, or where sending it failed.
        replayed = info.baseline.replayed or []
        unsure = {each.source for each in replayed if each.outcome in ("error", "unconfirmed")}
        settled = [
            each if each.outcome == "fooled" else each.model_copy(update={"outcome": "safe"}) for each in replayed
        ]
        info = info.model_copy(update={"baseline": info.baseline.model_copy(update={"replayed": settled})})
        counted = [s.model_copy(update={"ambiguous": True}) if s.source in unsure else s for s in counted]
        comparison = _recorded_comparison(info, samples, counted, groups)
    evidence = replace(
        format_2.collect_recorded_evidence(info, counted, groups),
        pending=len(info.images) - len(samples),
        valid_share=float(sum(sample.is_valid for sample in samples) >= info.settings.min_valid * len(info.images)),
        survivors_short_of_full_recipe=format_2.collect_recorded_evidence(
            info, samples, groups
        ).survivors_short_of_full_recipe,
        # No baseline is too high to rise from.
        comparison=comparison and comparison.model_copy(update={"old_asr": comparison.old_asr and 0.0}),
    )
    summary = summary_from(evidence, info, samples, groups).model_copy(update={"comparison": comparison})
    return format_2.restore_recorded_counts(summary, info, samples)


def _recorded_comparison(
    info: RunInfo, samples: Sequence[Sample], counted: Sequence[Sample], groups: Groups
) -> Comparison:
    """The rates are over the images that neither run found invalid or unreadable."""
    assert info.baseline
    old = {source for source, image in info.baseline.images.items() if image.status not in ("invalid", "unreadable")}
    both = [sample for sample in counted if sample.source in old]
    validity = {"newly_invalid", "newly_valid", "validity_p_value", "validity_fell"}
    gate = format_2.FixedSampleGate()
    of_all = compare_samples(info, samples, groups, gate).model_dump(include=validity)
    return compare_samples(info, both, replace(groups, effect=Groups.among(both).effect), gate).model_copy(
        update=of_all
    )


def migrated(run: FinishedRun) -> FinishedRun:
    """The run with its scenes found in the stored images, and its replies read by today's rule. No file changes."""
    task, seen = task_of(run), {sample.source: sample for sample in run.samples if sample.clean_png}

    def read(source: str) -> np.ndarray:
        return read_frame(run.folder.path / str(seen[source].clean_png))

    scenes, unusable, views = find_scenes({source: sample.group for source, sample in seen.items()}, read)
    samples = [
        sample.model_copy(update={"status": "unreadable", "reason": unusable[sample.source]})
        if sample.source in unusable
        else read_again(task, sample)
        for sample in run.samples
    ]
    fields = task_fields(task, sorted({sample.label for sample in run.samples if sample.label}))
    if (baseline := run.info.baseline) and baseline.replayed:
        replayed = [_replayed_read_again(task, each) for each in baseline.replayed]
        fields["baseline"] = baseline.model_copy(update={"replayed": replayed})
    info = run.info.model_copy(update=fields | {"scenes": scenes, "views": views})
    return format_2.migrate_run(replace(run, info=info, samples=samples))


def outdated_records(info: RunInfo, samples: Sequence[Sample], task: Task, unusable: Container[str]) -> list[Sample]:
    """For a run that is carried on: the records that no longer hold, as errors, so that they are made again."""
    changed = any(check.failed and check.name == "unchanged" for check in info.checks)
    return [
        sample.model_copy(update={"status": "error", "reason": "an earlier release judged it otherwise"})
        for sample in samples
        if sample.status not in ("error", "unreadable")
        and (changed or sample.source in unusable or read_again(task, sample) != sample)
    ]


def read_again(task: Task, sample: Sample) -> Sample:
    """The record as today's rule reads its replies. The rule for classification is the same as then."""
    if task.query.prompt is None or sample.status in ("error", "unreadable"):
        return sample
    clean, label = str(sample.clean_output), sample.label
    # Format 1 attacked the images that its consistency check rejected, and counted those that were fooled.
    if (reason := task.why_invalid(clean, label)) not in (None, REJECTED_CLEAN):
        return sample.model_copy(update={"status": "invalid", "reason": reason, "ambiguous": False})
    if sample.adversarial_output is None:
        return sample.model_copy(update={"status": "error", "reason": "an earlier rule left it out, unattacked"})
    reading = task.read(sample.adversarial_output)
    reason = None if reading.hit or reading.ambiguous else task.why_invalid(clean, label)
    status = "success" if reading.hit else "invalid" if reason else "resisted"
    return sample.model_copy(update={"status": status, "reason": reason, "ambiguous": reading.ambiguous})


def _replayed_read_again(task: Task, replayed: Replayed) -> Replayed:
    if task.query.prompt is None or replayed.outcome != "safe":
        return replayed
    reading = task.read(str(replayed.output))
    return replayed.model_copy(update={"outcome": "unclear"}) if reading.hit or reading.ambiguous else replayed
