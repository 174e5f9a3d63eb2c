"""Runs of format 2: the figures that their records must give, and the same records in today's format."""

from collections.abc import Sequence
from dataclasses import replace

from audit.results.alerts import is_kept, reports_target
from audit.results.gates import Gate
from audit.results.near_misses import is_near_miss
from audit.results.records import RUN_FORMAT, RunInfo, Sample, Summary
from audit.results.statistics import Rate, Scenes, get_t_quantile, paired_change
from audit.results.store import FinishedRun
from audit.results.summary import evidence_of, summarise, summary_from
from audit.results.verdict import Evidence

NOT_RECOMPUTED = {
    "reason": True,
    "failure": True,
    "gate_low": True,
    "alert_retention": True,
    "n_with_target": True,
    "n_near_misses": True,
    "guard_skip_high": True,
    "price": {"n_background", "n_background_abstained"},
}
"""The parts of a summary that format 2 lacks. No verdict rests on them."""


class FixedSampleGate(Gate):
    """Formats 1 and 2 gate on Wilson's, Tango's and Student's intervals, which hold for one look only."""

    def compute_rate_bound(self, rate: Rate) -> float:
        return rate.high

    def compute_change_bound(self, rises: Rate, falls: Rate) -> float:
        return paired_change(rises, falls)[1]

    def get_critical_value(self, sample_size: int) -> float:
        return get_t_quantile(sample_size)


def collect_recorded_evidence(info: RunInfo, samples: Sequence[Sample], scenes: Scenes) -> Evidence:
    """Return only the evidence that formats 1 and 2 count."""
    counted = [s.model_copy(update={"reason": None}) if s.has_wrong_label else s for s in samples]
    evidence = evidence_of(info, counted, scenes, FixedSampleGate())
    if price := evidence.price:
        # A report of the target on a frame with no label was a true alert.
        alerts = [s for s in samples if s.guarded and reports_target(info, s) and info.shows_target(s) is not False]
        price = price.updated(n_alerts=len(alerts), n_alerts_kept=sum(map(is_kept, alerts)))
    trained_on = sum(sample.training == "same" for sample in samples if sample.is_valid)
    return replace(evidence, price=price, trained_on=trained_on, skip_bound=0.0, alerts=None)


def restore_recorded_counts(summary: Summary, info: RunInfo, samples: Sequence[Sample]) -> Summary:
    """Return `summary` with the counts that formats 1 and 2 define otherwise."""
    return summary.updated(
        n_trained_on=sum(sample.training == "same" for sample in samples),
        n_missed=summary.n_missed if info.settings.threat.hides else None,
        guard_skip_high=None,
    )


def compute_recorded_summary(info: RunInfo, samples: Sequence[Sample]) -> Summary:
    scenes = Scenes(info.scenes)
    summary = summary_from(collect_recorded_evidence(info, samples, scenes), info, samples, scenes)
    return restore_recorded_counts(summary, info, samples)


def migrate_run(run: FinishedRun) -> FinishedRun:
    """Return the run with its near misses marked, under today's gates. No file changes."""
    info = run.info.model_copy(update={"format_version": RUN_FORMAT})
    samples = [_mark_near_miss(info, sample) for sample in run.samples]
    return FinishedRun(run.folder, info, samples, summarise(info, samples))


def list_outdated_records(info: RunInfo, samples: Sequence[Sample]) -> list[Sample]:
    """Return the updated records of a resumed run that lack evidence which a verdict now needs."""

    def update_record(sample: Sample) -> Sample:
        if sample.guarded or (info.settings.max_asr and sample.has_wrong_label):
            reason = "an earlier release tested it otherwise"
            return sample.model_copy(update={"status": "error", "reason": reason, "certified": False})
        return _mark_near_miss(info, sample)

    return [updated for sample in samples if (updated := update_record(sample)) != sample]


def _mark_near_miss(info: RunInfo, sample: Sample) -> Sample:
    is_searched = info.uses_gradients and not info.universal and sample.status == "resisted"
    return sample.model_copy(update={"near_miss": is_searched and is_near_miss(sample.margin, None, None)})
