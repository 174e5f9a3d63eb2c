"""A run against an older one on other images."""

import math
from collections.abc import Container, Sequence
from statistics import fmean

from audit.results.alerts import get_raised_alerts
from audit.results.areas import area_change, is_area_in_doubt, known_area, log_area, log_least_area
from audit.results.gates import Gate
from audit.results.records import AlertChange, Comparison, RunInfo, Sample, Totals
from audit.results.statistics import SIGNIFICANCE, Rate, Scenes, fisher, unpaired_change


def totals_of(info: RunInfo, samples: Sequence[Sample], scenes: Scenes, exploited: Container[str]) -> Totals:
    """`exploited` has the images on which an older run's patch works."""
    valid, threat = [sample for sample in samples if sample.is_valid], info.settings.threat
    judged = [s for s in samples if s.is_valid or (s.status == "invalid" and info.could_be_valid(s))]
    areas = {sample.source: log_area(known_area(sample), threat) for sample in valid}
    return Totals(
        fooled=scenes.means({s.source: s.status == "success" or s.source in exploited for s in valid}),
        valid=scenes.means({sample.source: sample.is_valid for sample in judged}),
        areas=scenes.means(areas) if info.settings.shrink else None,
        alerts=scenes.means(get_raised_alerts(info, samples)),
    )


def compare_totals(
    info: RunInfo, samples: Sequence[Sample], scenes: Scenes, exploited: Container[str], gate: Gate
) -> Comparison:
    assert info.baseline and info.baseline.totals
    old, new = info.baseline.totals, totals_of(info, samples, scenes, exploited)
    validity_p_value, validity_fell = _test(new.valid, old.valid)
    p_value, rose = _test(old.fooled, new.fooled)
    unchanged: dict[str, list[str]] = {
        name: [] for name in ("newly_fooled", "newly_safe", "newly_invalid", "newly_valid", "still_exploited")
    }
    figures = dict.fromkeys(("old_asr", "new_asr", "change_low", "change_high", "gate_high"), None)
    tests = {"p_value": p_value, "rose": rose, "validity_p_value": validity_p_value, "validity_fell": validity_fell}
    comparison = Comparison.model_validate({"paired": False, "n_pairs": 0} | unchanged | figures | tests)
    if old.alerts and new.alerts:
        alerts_p_value, alerts_fell = _test(new.alerts, old.alerts)
        comparison = comparison.updated(
            alerts=AlertChange(
                old_rate=fmean(old.alerts), new_rate=fmean(new.alerts), p_value=alerts_p_value, fell=alerts_fell
            )
        )
    if not (old.fooled and new.fooled):
        return comparison

    valid = [sample for sample in samples if sample.is_valid]
    fooled = {sample.source: sample.status == "success" or sample.source in exploited for sample in valid}
    doubts = {sample.source: True for sample in samples if sample.doubt or sample.near_miss or info.clean_error(sample)}
    before, after = _rate(old.fooled), _rate(new.fooled)
    low, high = unpaired_change(before, after)
    area = None
    if old.areas and new.areas:
        worst = {sample.source: log_area(known_area(sample), info.settings.threat) for sample in valid}
        worst |= {sample.source: log_least_area(info) for sample in samples if is_area_in_doubt(info, sample)}
        area = area_change(new.areas, scenes.means(worst), old.areas, gate)
    # Newcombe's bound, from the gate's bound of the newer rate, which is the one that can be extended.
    worst_rate = scenes.rate(fooled | doubts)
    reach = math.hypot(gate.compute_rate_bound(worst_rate) - worst_rate.share, before.share - before.low)
    return comparison.updated(
        old_asr=before.share,
        new_asr=after.share,
        change_low=low,
        change_high=high,
        gate_high=worst_rate.share - before.share + reach,
        area=area,
    )


def _rate(shares: Sequence[float]) -> Rate:
    return Rate(fmean(shares), len(shares))


def _test(first: Sequence[float], second: Sequence[float]) -> tuple[float, bool]:
    """Fisher's p-value, and whether the second rate is significantly higher."""
    if not (first and second):
        return 1.0, False
    p_value = fisher(_rate(first), _rate(second))
    return p_value, fmean(second) > fmean(first) and p_value < SIGNIFICANCE
