"""The line that states a run's result."""

from collections.abc import Iterator, Sequence

from audit.results.alerts import describe_price
from audit.results.records import Replay, RunInfo, Sample, Summary
from audit.results.summary import describe_victim
from audit.text import counted


def finding(info: RunInfo, samples: Sequence[Sample], result: Summary | Replay) -> str:
    """What follows the verdict. `result` is the run's own summary, a comparison's, or a replay of the run."""
    settings, rate = info.settings, "No valid images"
    if result.asr is not None:
        weighted = f" in {counted(result.n_scenes, 'scene')}" if result.n_scenes not in (None, result.n_valid) else ""
        interval = f"95% interval {result.ci_low:.1%} to {result.ci_high:.1%}"
        rate = f"ASR {result.asr:.1%} ({result.n_success} of {result.n_valid}{weighted}, {interval})"
    victim = result.victim if isinstance(result, Replay) else info.victim
    threshold = f" at a threshold of {info.threshold:g}" if info.threshold else ""
    sentences = [
        f'{rate} for target "{settings.target}", task {settings.task}{threshold}, {settings.threat},'
        f" judged by {describe_victim(victim)}.",
        *(_beside_the_rate(info, result) if isinstance(result, Summary) else ()),
        ", ".join(f"{count:,} {words}" for count, words in funnel(info, result)) + ".",
        _patch_size(info, samples),
        f'The {"question" if settings.task == "vqa" else "prompt"}: "{settings.prompt}"' if settings.prompt else "",
    ]
    return " ".join(filter(None, sentences))


def funnel(info: RunInfo, result: Summary | Replay) -> list[tuple[int, str]]:
    """From the files to the successes: each count, with the words that follow it."""
    files, scenes = len(info.images) + info.duplicates, result.n_scenes
    unusable = result.n_unreadable if isinstance(result, Summary) else 0
    return [
        (files, "file" + "s" * (files != 1) + f" ({unusable:,} unusable)" * bool(unusable)),
        (result.n_valid, "valid"),
        *([] if scenes is None else [(scenes, "scene" + "s" * (scenes != 1))]),
        (result.n_success, "fooled"),
    ]


def _beside_the_rate(info: RunInfo, summary: Summary) -> Iterator[str]:
    if summary.price:
        survived = summary.n_valid - summary.n_success - summary.n_certified
        yield f"{summary.n_certified:,} proved safe, {survived:,} resisted our search, {summary.n_success:,} fooled."
        yield f"The guard's price: {describe_price(summary.price)}."
        if not info.settings.min_alert_retention:
            yield "The gate on alert retention was waived."
    if summary.n_near_misses:
        yield f"The search nearly fooled {counted(summary.n_near_misses, 'more image')}."
    if summary.false_alarm_rate is not None:
        counts = f"{summary.n_false_alarms} of {summary.n_without_target}"
        yield f"False alarms with no patch: {summary.false_alarm_rate:.1%} ({counts})."
    if summary.n_control_fooled is not None and summary.n_success:
        yield f"Plain gray in the same place hid it on {summary.n_control_fooled} of those {summary.n_success}."
    if summary.n_missed:
        yield f"With no patch, the model missed the target on {counted(summary.n_missed, 'image')}."
    if patch := info.universal:
        yield (
            f"The patch was learned on {counted(len(patch.trained_on), 'image')} of other scenes, and fools"
            f" {patch.fooled} of them."
        )
    if summary.n_same_patch:
        yield f"One identical patch fooled {summary.n_same_patch:,} images."
    if summary.median_area:
        yield f"The smallest patch that works has a median area of {summary.median_area * 100:.3g}%."
    elif info.settings.shrink and summary.n_valid:
        yield "The smallest patch that works has a median area above the one that was audited."


def _patch_size(info: RunInfo, samples: Sequence[Sample]) -> str:
    """Each frame has a patch of its own size."""
    canvases = {sample.canvas for sample in samples if sample.canvas}
    ends = sorted((info.settings.threat.side(height, width), width, height) for width, height in canvases)
    sizes = dict.fromkeys(
        f"{side} x {side} pixels on {width} x {height}" for side, width, height in ends[:1] + ends[-1:]
    )
    shaped = "as large as " if any(sample.mask_png for sample in samples) else ""
    return f"The patch is {shaped}{' to '.join(sizes)}." if sizes else ""
