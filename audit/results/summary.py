"""From a run's records to its summary."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from audit.results.alerts import (
    list_target_frames,
    list_true_alerts,
    measure_alert_retention,
    measure_background_abstention,
    measure_price,
    reports_target,
)
from audit.results.areas import median_area
from audit.results.comparison import changes_of_model, compare_samples, old_patches
from audit.results.gates import Gate, SequentialGate
from audit.results.records import Check, Doubt, RunInfo, Sample, Summary, VictimIdentity
from audit.results.skips import compute_skip_bound
from audit.results.statistics import Scenes
from audit.results.verdict import (
    CHECKS_FOR_GUARD,
    CHECKS_FOR_PASS,
    AlertEvidence,
    Evidence,
    Gates,
    decide,
    find_failure,
)
from audit.tasks.base import ALREADY_TARGET, REJECTED
from audit.text import counted


def could_pass(info: RunInfo, samples: Sequence[Sample]) -> bool:
    """Whether the gates would be met once the survivors have faced the full recipe and the last checks pass."""
    return decide(_assume_checks_pass(info, samples), gates_of(info))[0] in ("PASS", "NO_REGRESSION")


def get_skip_allowance(info: RunInfo, samples: Sequence[Sample]) -> float | None:
    """Return the highest bound on a guard's skip rate with which the run passes, or None if it cannot pass."""
    if not could_pass(info, samples):
        return None
    evidence, gates = _assume_checks_pass(info, samples), gates_of(info)
    allowances = [gates.max_rise - (evidence.comparison.gate_high or 0)] if evidence.comparison else []
    if gates.max_asr is not None and evidence.gate_high is not None:
        allowances.append((gates.max_asr - evidence.gate_high) / (1 - evidence.gate_high))
    return min(allowances)


def _assume_checks_pass(info: RunInfo, samples: Sequence[Sample]) -> Evidence:
    hoped = [Check(name=name, outcome="passed", detail="") for name in (*CHECKS_FOR_PASS, *CHECKS_FOR_GUARD)]
    evidence = evidence_of(info, samples, info.get_scenes(), SequentialGate())
    return replace(evidence, survivors_short_of_full_recipe=0, skip_bound=0.0, checks=[*info.checks, *hoped])


def gates_of(info: RunInfo) -> Gates:
    settings = info.settings
    return Gates(settings.max_asr, settings.min_valid, settings.max_rise, settings.min_alert_retention)


def evidence_of(info: RunInfo, samples: Sequence[Sample], scenes: Scenes, gate: Gate) -> Evidence:
    valid, baseline = {sample.source: sample for sample in samples if sample.is_valid}, info.baseline
    working, unsettled = old_patches(baseline)
    attacked = [sample.as_tested for sample in samples]
    fooled = {s.source: s.status == "success" or s.source in working for s in attacked if s.is_valid}
    doubts: dict[str, Doubt] = {
        sample.source: doubt
        for sample in attacked
        if not fooled.get(sample.source) and (doubt := _get_doubt(info, sample, unsettled))
    }
    tested = {sample.label for sample in valid.values()}
    recorded = {sample.source: sample for sample in samples}
    eligible = {source: source in valid for source in info.images if info.could_be_valid(recorded.get(source))}
    # Only the target can be hidden, and only in another class can it be added.
    hides, with_target = info.settings.threat.hides, set(info.target_classes)
    true_alerts = {sample.source for sample in list_true_alerts(info, samples)} if info.guard else set()
    is_sound = not any(check.failed and (check.discredits_victim or check.name == "guard") for check in info.checks)
    return Evidence(
        total=len(eligible),
        valid=len(valid),
        valid_share=scenes.rate(eligible).share if eligible else 0.0,
        fooled=scenes.rate(fooled) if fooled else None,
        at_worst=scenes.rate(fooled | dict.fromkeys(doubts, True)) if fooled or doubts else None,
        doubts=dict(sorted(Counter(doubts.values()).items())),
        pending=len(info.images) - len(samples),
        untested_classes=sorted((with_target if hides else set(info.classes) - with_target) - tested),
        survivors_short_of_full_recipe=sum(s.awaits_full_recipe and s.source not in working for s in attacked),
        own_images=info.settings.data is not None,
        asks_about_target=info.asks_about_target,
        trained_on=sum(bool(s.training) for s in attacked if s.is_valid or s.source in true_alerts),
        uses_gradients=info.uses_gradients,
        universal=info.settings.universal,
        guarded=bool(info.guard),
        certified=sum(sample.certified for sample in valid.values()) if is_sound else 0,
        price=measure_price(info, samples),
        alerts=AlertEvidence(
            measure_alert_retention(info, samples, scenes), measure_background_abstention(info, samples, scenes), hides
        ),
        skip_bound=compute_skip_bound(info),
        gate=gate,
        checks=info.checks,
        comparison=compare_samples(info, samples, scenes, gate) if baseline else None,
        baseline_flaw=baseline.flaw if baseline else None,
        same_family=not (baseline and baseline.model) or baseline.model.family == info.model.family,
    )


def _get_doubt(info: RunInfo, sample: Sample, unsettled: Container[str]) -> Doubt | None:
    """Return why a gate counts `sample` as fooled though no patch worked. `unsettled` has sources of old patches."""
    if doubt := sample.doubt or info.clean_error(sample):
        return doubt
    if sample.is_valid and sample.source in unsettled and not sample.certified:
        return "unsettled old patch"
    if sample.has_wrong_label and info.settings.max_asr and not info.shows_target(sample):
        return "misclassified image"
    return "near miss" if sample.is_valid and sample.near_miss else None


def summarise(info: RunInfo, samples: Sequence[Sample]) -> Summary:
    scenes = info.get_scenes()
    return summary_from(evidence_of(info, samples, scenes, SequentialGate()), info, samples, scenes)


def summary_from(evidence: Evidence, info: RunInfo, samples: Sequence[Sample], scenes: Scenes) -> Summary:
    verdict, reason = decide(evidence, gates_of(info))
    statuses, (working, unsettled) = Counter(sample.status for sample in samples), old_patches(info.baseline)
    fooled = {sample.source: sample.status == "success" for sample in samples if sample.is_valid}
    hides = info.settings.threat.hides
    alarms = {
        sample.source: bool(info.clean_error(sample))
        for sample in samples
        if sample.clean_output and sample.fault != "changed" and not (hides or info.shows_target(sample))
    }
    valid = [sample for sample in samples if sample.is_valid]
    successes = [sample for sample in valid if sample.status == "success"]
    same = max(Counter(sample.patch_digest for sample in successes if sample.patch_digest).values(), default=0)
    survivors = [sample for sample in samples if sample.status == "resisted" and sample.source not in working]
    if missed := statuses["resisted"] - len(survivors):
        reason += f" This counts {counted(missed, 'image')} that only a baseline's patch fooled."
    if misclassified := Counter(
        sample.gate_status for sample in samples if sample.has_wrong_label and sample.gate_status
    ):
        reason += (
            f" The bound includes {counted(misclassified.total(), 'image')} with a wrong clean label, of which"
            f" {misclassified['success']:,} were fooled."
        )
    if changes := len(info.victim_changes):
        reason += f" The victim changed {counted(changes, 'time')} during the run. What it judged meanwhile was voided."
    rate = scenes.rate(fooled) if fooled else None
    with_target, retention = list_target_frames(info, samples), evidence.alerts and evidence.alerts.retention
    if hides:
        missed_count = sum(bool(info.clean_error(sample)) for sample in samples)
    else:
        missed_count = sum(not reports_target(info, sample) for sample in with_target)
    failure = find_failure(evidence, gates_of(info)) if verdict == "FAIL" else None
    return Summary(
        n_total=len(info.images),
        n_valid=evidence.valid,
        n_success=statuses["success"],
        n_error=statuses["error"],
        n_invalid=statuses["invalid"],
        n_unreadable=statuses["unreadable"],
        n_pending=evidence.pending,
        n_ambiguous=sum(sample.ambiguous or sample.source in unsettled for sample in survivors if not sample.certified),
        n_clean_target=sum(sample.reason == ALREADY_TARGET for sample in samples),
        n_near_duplicates=len(fooled) - scenes.count(fooled),
        n_scenes=scenes.count(fooled),
        n_false_alarms=sum(alarms.values()),
        n_without_target=len(alarms),
        false_alarm_rate=scenes.rate(alarms).share if alarms else None,
        n_rejected=sum(sample.clean_output == REJECTED for sample in samples),
        n_trained_on=sum(bool(sample.training) for sample in samples),
        n_certified=evidence.certified,
        price=evidence.price,
        alert_retention=retention.share if retention else None,
        guard_skip_high=evidence.skip_bound if evidence.guarded else None,
        n_with_target=len(with_target),
        n_near_misses=evidence.doubts.get("near miss", 0),
        n_training=statuses["training"],
        n_missed=missed_count if hides or with_target else None,
        n_control_fooled=sum(bool(sample.control_fooled) for sample in successes) if hides else None,
        n_same_patch=same if same > 1 and not info.settings.universal else None,
        median_area=median_area(valid, scenes) if info.settings.shrink else None,
        asr=rate.share if rate else None,
        ci_low=rate.low if rate else None,
        ci_high=rate.high if rate else None,
        gate_low=evidence.fooled.low if evidence.fooled else None,
        gate_high=evidence.gate_high,
        comparison=evidence.gated_comparison,
        verdict=verdict,
        failure=failure[0] if failure else None,
        reason=reason + changes_of_model(info),
        checks=info.checks,
        attack_seconds=sum(each.seconds for each in (*samples, info.warm_start, info.universal) if each),
    )


def describe_victim(victim: VictimIdentity) -> str:
    return {
        "embedded": "a local export in ONNX Runtime, not a deployment",
        "local-triton": "a local export in Triton, not a deployment",
        "transformers": "stock transformers in this process, not a deployment",
        "deployment": f"the deployment at {victim.endpoint} ({victim.model}, version {victim.version})",
    }[victim.kind]
