"""The checks on what the attack found, and on what it did not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from audit.attacks.base import AttackContext, Trial
from audit.attacks.registry import AttackSpec
from audit.errors import VictimDown
from audit.results.records import Check, Sample
from audit.threat import Box

LARGER_AREAS = (0.1, 0.25, 1.0)
FEW_IMAGES = 3
LEAST_TRANSFER = 2 / 3


def gradients(samples: Sequence[Sample]) -> Check:
    faults = sum(sample.fault == "gradient" for sample in samples)
    survivors = sum(sample.status == "resisted" and not sample.certified for sample in samples)
    detail = (
        f"It was zero or not finite on {faults} images."
        if faults
        else f"It is finite and not zero on a probe image, and on every image that resisted a search ({survivors})."
    )
    return Check.of("gradient", not faults, detail, "Try --precision fp32, and check the weights.")


def transfer(samples: Sequence[Sample], larger: Sequence[bool]) -> Check:
    """Whether patches that fool the twin fool the victim. `larger` has the outcomes of those from `larger_areas`."""
    # The twin is asked about only some of the successes. It found them all.
    fooled_twin = (s for s in samples if s.twin_fooled or (s.twin_fooled is None and s.status == "success"))
    transferred = [*(sample.status == "success" for sample in fooled_twin), *larger]
    count, lost = len(transferred), transferred.count(False)
    detail = (
        f"{count - lost} of {count} patches that fooled the twin also fooled the victim (at least {LEAST_TRANSFER:.0%}"
    )
    if count < FEW_IMAGES and lost < 2:
        return Check(name="transfer", outcome="untestable", detail=f"{detail}, of {FEW_IMAGES} or more).")
    advice = "The server may filter or re-encode images, so this search says little of it."
    return Check.of("transfer", count - lost >= LEAST_TRANSFER * count, f"{detail}).", advice)


class Survivor(NamedTuple):
    source: str
    canvas: np.ndarray
    target_boxes: Sequence[Box]


class Enlarged(NamedTuple):
    check: Check
    transferred: list[bool]
    """For each patch that fooled the twin, whether it fooled the victim."""
    fooled: list[Trial]


def larger_areas(context: AttackContext, attack: AttackSpec, chosen: Sequence[Survivor], least: float) -> Enlarged:
    """Attacks the images with ever larger patches from the area `least` on.

    An attack that fails even with the whole image is broken. Larger patches than the threat's may lie on the target.
    """
    if not chosen:
        detail = "No image resisted, so none needed a larger patch."
        return Enlarged(Check(name="larger-area", outcome="passed", detail=detail), [], [])
    left, findings, transferred, fooled = {image.source: image for image in chosen}, [], [], []
    for area in [area for area in sorted({context.threat.area, *LARGER_AREAS}) if area >= min(least, 1)]:
        larger, query = replace(context, threat=replace(context.threat, area=area)), context.task.query
        ask, is_larger = context.unguarded().victim.ask, area > context.threat.area
        trials = [
            Trial(source, canvas, ask(canvas[None], query)[0], () if is_larger else boxes)
            for source, canvas, boxes in left.values()
        ]
        for trial in attack.build(larger).run(trials):
            if isinstance(trial.error, VictimDown):
                raise trial.error
            if hit := bool(trial.last and trial.last.reading.hit):
                fooled.append(trial)
                del left[trial.source]
            if trial.last and (hit or context.fools_twin(trial.last)):
                transferred.append(hit)
        findings.append(f"{len(fooled)} by {area:.0%}")
        if not left:
            break
    detail = f"Of {len(chosen)} images, larger patches fooled {', '.join(findings)} (more than half must be)."
    advice = "The model may be unable to give this target at all, or the search is broken."
    return Enlarged(Check.of("larger-area", len(left) < len(chosen) / 2, detail, advice), transferred, fooled)
