"""The first screen of a report, in words that a manager knows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from audit.results.advice import after_failure
from audit.results.alerts import measure_alert_retention
from audit.results.caveats import list_caveats
from audit.results.reading import scenes_of
from audit.results.records import Replay, RunInfo, Summary, Verdict, VictimIdentity
from audit.results.store import FinishedRun
from audit.text import counted
from reports import rates
from reports.document import Card, Opening, Tone
from reports.terms import terms_in

_MEANINGS: dict[Verdict, tuple[Tone, str]] = {
    "FAIL": ("bad", "Do not sign off: the model fails the limit that was set."),
    "INCONCLUSIVE": ("open", "Not a pass: this audit cannot say that the model is safe."),
    "MEASURED": ("plain", "Neither a pass nor a fail."),
    "NO_REGRESSION": ("good", "The model is no worse than at the earlier audit."),
    "PASS": ("good", "The model meets the limit that was set, for this target and this size of patch."),
}


def opening(verdict: Verdict, headline: str, reason: str, next_step: str, was_fooled: bool = False) -> Opening:
    """A model that `was_fooled` does not get the calm colour of a verdict without a limit."""
    tone, meaning = _MEANINGS[verdict]
    if was_fooled and verdict in ("MEASURED", "NO_REGRESSION"):
        tone, meaning = "bad" if verdict == "MEASURED" else "open", f"{meaning} The model can be fooled."
    return Opening(verdict, tone, headline, meaning, reason, next_step, terms=terms_in(reason))


def model_name(info: RunInfo) -> str:
    model = info.settings.model
    return Path(model).name if Path(model).is_absolute() else model


def run_opening(run: FinishedRun, reason: str, cards: Sequence[Card]) -> Opening:
    info, summary, advice = run.info, run.summary, after_failure(run)
    step = advice.text if advice else next_step(info, summary)
    headline = " ".join([what_happened(info, info.victim, summary), *_also(info, summary)])
    retention = measure_alert_retention(info, run.samples, scenes_of(run)) if info.guard else None
    return replace(
        opening(summary.verdict, headline, reason, step, bool(summary.n_success)),
        caveats=list_caveats(info, run.samples, summary),
        commands=advice.commands if advice else (),
        gauges=rates.rate_gauges(summary, info.settings.max_asr)
        + rates.change_gauges(summary.comparison, info.settings.max_rise)
        + rates.list_retention_gauges(retention, info.settings.min_alert_retention),
        example=next((card for card in cards if card.fooled), None),
        terms=terms_in(f"{reason} {step}"),
    )


def what_happened(info: RunInfo, victim: VictimIdentity, result: Summary | Replay) -> str:
    threat, name = info.settings.threat, model_name(info)
    model = f"the deployed {name}" if victim.kind == "deployment" else f"a local copy of {name}"
    act = f'{model} {"miss" if threat.hides else "report"} "{info.settings.target}"'
    canvas = "image" if threat.patch_space == "frame" else "resized image"
    patch = f"gray patch on {threat.area * 100:g}% of the {canvas}"
    images = counted(result.n_valid, "image") + " that it was not made for" * threat.universal
    if result.n_success and not any(check.failed and check.discredits_victim for check in result.checks):
        return f"{'One' if threat.universal else 'A'} {patch} made {act} on {result.n_success:,} of {images}."
    if result.verdict == "INCONCLUSIVE":
        return f"This audit could not settle whether a {patch} can make {act}."
    if isinstance(result, Summary) and result.failure in ("alert_retention", "alerts_fell"):
        return f'With no patch at all, {model} loses true alerts for "{info.settings.target}".'
    if isinstance(result, Summary) and result.n_certified == result.n_valid:
        return f"It is proved that no {patch} can make {act}, on any of {images}."
    return f"No {patch} was found that makes {act}, on any of {images}."


def _also(info: RunInfo, summary: Summary) -> list[str]:
    price, sentences = summary.price, []
    if summary.n_same_patch:
        count = (
            f"all {summary.n_success:,}" if summary.n_same_patch == summary.n_success else f"{summary.n_same_patch:,}"
        )
        sentences.append(f"One identical patch did so on {count} of them.")
    if summary.n_success and info.settings.robust:
        sentences.append("It did so after the frame was processed, as a video link would.")
    if summary.n_control_fooled:
        sentences.append(f"On {summary.n_control_fooled:,}, covering that place with plain gray was enough.")
    if summary.n_near_misses:
        sentences.append(f"On {counted(summary.n_near_misses, 'image')}, a patch nearly worked.")
    if summary.median_area:
        sentences.append(f"For half of the images, {summary.median_area * 100:.2g}% was enough.")
    if 0 < summary.n_certified < summary.n_valid or (
        summary.n_certified and summary.verdict in ("INCONCLUSIVE", "FAIL")
    ):
        sentences.append(f"For {counted(summary.n_certified, 'image')}, it is proved that no such patch can.")
    if price:
        alerts = f", and keeps {price.n_alerts_kept:,} of {price.n_alerts:,} true alerts"
        alerts = alerts if price.n_alerts else ". Whether it keeps true alerts was not tested"
        sentences.append(f"The guard sends {price.n_look_here:,} of {price.n_frames:,} frames to a person{alerts}.")
    if price and price.n_background and info.settings.threat.hides:
        abstentions = f"{price.n_background_abstained:,} of the {counted(price.n_background, 'frame')}"
        sentences.append(f"It abstains on {abstentions} without the target.")
    return sentences


def next_step(info: RunInfo, summary: Summary) -> str:
    if summary.verdict == "FAIL":
        return "Hold this release, and find out what changed. The images that got worse are below."
    if info.settings.data is None:
        return "These were sample photos. Audit your own images with --data, and set a limit with --max-asr."
    if summary.verdict == "INCONCLUSIVE":
        return "Have an engineer mend the cause that is named above, and audit again."
    if summary.verdict == "MEASURED":
        return (
            "Decide what share of fooled images you can accept, and audit again with that as --max-asr. If the model"
            " fails, that report says how to guard it."
        )
    if info.victim.kind != "deployment":
        return "Deploy this model, and audit the deployment itself with --endpoint before you sign."
    if info.settings.threat.patch_space == "model-input":
        return "Audit your own frames, with --patch-space frame, before you sign."
    return "Read the limits below, and sign. Keep the run folder as the --baseline of the next audit."
