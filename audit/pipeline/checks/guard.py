"""Whether the victim has the guard that the settings claim, and whether that does what it states."""

from collections.abc import Sequence

import numpy as np

from audit.config.settings import Settings
from audit.errors import VictimError
from audit.pipeline.certifying import NOISE_FLOOR
from audit.pipeline.checks.probes import Prober
from audit.pipeline.checks.stability import unusable
from audit.results.certificates import margin_of
from audit.results.records import Check, Sample, StatedGuard
from model_repo.guard import GuardRule, softmax

_ADVICE = "Give the audit the --consistency and [guard] of the deployment."


def stated_guard(
    prober: Prober, settings: Settings, claimed: GuardRule | None
) -> tuple[list[Check], StatedGuard | None]:
    """The check, if either side has a guard, and the victim's guard if it is the one that was claimed."""
    victim, query = prober.victim, prober.task.query
    # Not square, of no model's size and low in contrast, so that resizing or stretching it would change it.
    frame = (prober.frames if victim.resizes else prober.canvases)[2] // 2 + 40
    try:
        report = victim.guard_report(frame, query)
        if not (report and claimed):
            found = "The victim states no guard" if claimed else "The victim has a guard, and the settings name none"
            return [Check.of("guard", False, f"{found}.", _ADVICE)] * bool(report or claimed), None
        rule = report.rule
        if differences := _differences(rule, claimed, settings):
            return [Check.of("guard", False, f"The victim's guard has {' and '.join(differences)}.", _ADVICE)], None
        noise = _noise(prober, rule)
    except VictimError as error:
        return [unusable("guard", error)] * bool(claimed), None
    prober.is_guarded = True
    guard = StatedGuard(
        rule=rule, noise=noise, sees_frames_as_sent=report.is_about(frame), behind_resize=not victim.resizes
    )
    if not guard.sees_frames_as_sent:
        detail = "The deployment changes a frame before its guard sees it, so a patch can spread beyond its mask."
        return [Check.of("guard", False, detail, "Resize, stretch and compress frames only after the guard.")], guard
    detail = (
        f"The victim states {rule.masks} x {rule.masks} masks for {rule.area * 100:g}%, and a threshold of"
        f" {rule.threshold:g}. Its log probabilities move by {noise:.2g} when asked again, so a certificate needs a"
        f" margin of {margin_of(guard):.2g}."
    )
    return [Check(name="guard", outcome="passed", detail=detail)], guard


def _differences(stated: GuardRule, claimed: GuardRule, settings: Settings) -> list[str]:
    """What the settings leave out is the deployment's to choose."""
    given = ["area", *(name for name in ("threshold", "masks") if getattr(settings.guard, name))]
    pairs = {name: (getattr(stated, name), getattr(claimed, name)) for name in given}
    differences = [f"{name} = {theirs:g}, not {ours:g}" for name, (theirs, ours) in pairs.items() if theirs != ours]
    lacks_label = (settings.guard.labels or settings.guard.except_labels) and not all(
        map(stated.guards, claimed.labels or ())
    )
    return differences + ["other labels"] * bool(lacks_label)


def _noise(prober: Prober, rule: GuardRule) -> float:
    """Between a guard's own batches, and the same views sent one by one."""
    moves = []
    for canvas in prober.canvases[1:3]:
        views, ask, query = rule.views(canvas)[: rule.masks], prober.victim.unguarded, prober.task.query
        rounds = ask(views, query), np.concatenate([ask(view[None], query) for view in views])
        together, alone = (np.log(softmax(logits).clip(min=NOISE_FLOOR * rule.threshold)) for logits in rounds)
        moves.append(float(np.abs(together - alone).max()))
    return max(moves)


def check_clean_responses(samples: Sequence[Sample]) -> list[Check]:
    """Return a failed check if, on any of `samples`, the deployment did not do what its guard states."""
    return [report_bypass(f"on {s.source}, {s.reason}") for s in samples if s.fault == "guard"][:1]


def report_bypass(finding: str) -> Check:
    """Return the failed check for `finding`, a clause on what the deployment did."""
    detail = (
        f"The deployment does not apply the guard that it states: {finding}. Every certificate of this run is void."
    )
    return Check.of("veto", False, detail, "Every image of every request must go through the guard unchanged.", True)
