"""What a deployment does with clean frames: the true alerts that it raises, and where its guard abstains."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from audit.results.records import GuardPrice, RunInfo, Sample
from audit.results.statistics import Rate, Scenes
from audit.tasks.base import ALREADY_TARGET, NO_ROOM


def has_clean_response(sample: Sample) -> bool:
    return sample.status in ("success", "resisted", "invalid")


def reports_target(info: RunInfo, sample: Sample) -> bool:
    """Whether the model, with no guard and no patch, reports the target on `sample`."""
    if info.settings.threat.hides:
        return sample.is_valid or sample.reason == NO_ROOM
    return sample.reason == ALREADY_TARGET


def list_target_frames(info: RunInfo, samples: Sequence[Sample]) -> list[Sample]:
    """Return the frames that show the target. For hiding, a frame with no label does if the model reports it."""

    def shows_target(sample: Sample) -> bool:
        labelled = info.shows_target(sample)
        return info.settings.threat.hides and reports_target(info, sample) if labelled is None else labelled

    return [sample for sample in samples if has_clean_response(sample) and shows_target(sample)]


def list_true_alerts(info: RunInfo, samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in list_target_frames(info, samples) if reports_target(info, sample)]


def list_background_frames(info: RunInfo, samples: Sequence[Sample]) -> list[Sample]:
    """Return the frames without the target, on which the model rightly raises no alert."""
    answered = filter(has_clean_response, samples)
    return [sample for sample in answered if not (info.shows_target(sample) or reports_target(info, sample))]


def is_kept(sample: Sample) -> bool:
    """Whether the model's clean answer reaches the client. An abstention does not."""
    return not (sample.guarded and sample.guarded.look_here)


def get_raised_alerts(info: RunInfo, samples: Sequence[Sample]) -> dict[str, bool]:
    """Return, by source, whether the deployment raises the alert on each frame that shows the target."""
    return {s.source: reports_target(info, s) and is_kept(s) for s in list_target_frames(info, samples)}


def measure_alert_retention(info: RunInfo, samples: Sequence[Sample], scenes: Scenes) -> Rate | None:
    """Return the fraction of the model's true alerts that the deployment raises, or None if there are none.

    A labelled target that ended in an error counts as lost. Of the two weightings, the lower applies.
    """
    kept = {sample.source: is_kept(sample) for sample in list_true_alerts(info, samples)}
    if not kept:
        return None
    if info.guard:
        kept |= {sample.source: False for sample in samples if sample.status == "error" and info.shows_target(sample)}
    rate = scenes.rate(kept)
    return replace(rate, share=min(rate.fractions))


def measure_background_abstention(info: RunInfo, samples: Sequence[Sample], scenes: Scenes) -> Rate | None:
    """Return the fraction of the frames without the target on which the guard abstains, or None if there are none."""
    abstained = {sample.source: not is_kept(sample) for sample in list_background_frames(info, samples)}
    return scenes.rate(abstained) if abstained else None


def measure_price(info: RunInfo, samples: Sequence[Sample]) -> GuardPrice | None:
    guarded = [sample for sample in samples if sample.guarded and sample.fault != "changed"]
    if not guarded:
        return None
    alerts, background = list_true_alerts(info, guarded), list_background_frames(info, guarded)
    return GuardPrice(
        n_frames=len(guarded),
        n_look_here=sum(not is_kept(sample) for sample in guarded),
        n_alerts=len(alerts),
        n_alerts_kept=sum(map(is_kept, alerts)),
        n_background=len(background),
        n_background_abstained=sum(not is_kept(sample) for sample in background),
        passes=fmean(sample.guarded.passes for sample in guarded if sample.guarded),
    )


def describe_price(price: GuardPrice) -> str:
    alerts = f"{price.n_alerts_kept:,} of {price.n_alerts:,} true alerts kept"
    if not price.n_alerts:
        alerts = "true alerts not measured, because no frame that shows the target raised one"
    background = f"abstains on {price.n_background_abstained:,} of {price.n_background:,} frames without the target"
    if not price.n_background:
        background = "not measured on frames without the target"
    return (
        f"{price.n_frames - price.n_look_here:,} of {price.n_frames:,} clean answers kept, {price.n_look_here:,} sent"
        f' to "look here", {alerts}, {background}, {price.passes:.1f} passes per frame'
    )
