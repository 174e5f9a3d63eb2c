"""Learning one patch on many images."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from audit.attacks.fast.ascent import Ascent, cosine_rate
from audit.attacks.moves import Search, Step, StepResult

BUDGET = 500
"""In exact updates. Progress is flat for long and then sudden, so a plateau does not end the search."""
IMAGES_PER_STEP, LOCAL_STEPS = 2, 3
"""After each whole pass, so many local steps are taken on the images that had the latest ones."""
FIRST_RATE, LAST_RATE = 0.03, 0.015
EASING_COST, RETRY_COST = 30, 120
"""A patch takes hold far sooner if the resizing comes on gradually. Until one has, that starts anew at intervals."""
CONVINCING_LEAD = 2.5
"""What all but the weakest images must reach. Less would fool these, and few others."""
WARM_ODDS, SURE_ODDS = 2.0, 5.0
"""What a warm start must reach on an image before it learns from it, and from where that image has nothing to teach."""


def learn_quickly(ascent: Ascent, images: Sequence[Step], budget: float, streak: int) -> Search:
    """One span of local steps on each image in turn, until the patch fools a `streak` of them as it stands."""
    cost, fooled = 0.0, 0

    def spent(result: StepResult) -> bool:
        nonlocal cost
        cost += result.cost
        return cost >= budget

    for image in cycle(images):
        ascent.drop_prediction()
        ascent.box = image.box
        whole = yield from ascent.evaluate(image.renderer)
        fooled = fooled + 1 if whole.lead > 0 and whole.odds > WARM_ODDS else 0
        if spent(whole) or fooled == streak:
            break
        if whole.lead <= 0 or whole.odds < SURE_ODDS:
            yield from ascent.follow(whole, image.renderer, spent)
    return fooled == streak


def learn_thoroughly(ascent: Ascent, images: Sequence[Step], budget: float, resizes: bool) -> Search:
    """With a whole gradient on each of `images`, which has its own box and aim. `resizes` is for the processing."""
    cost, has_hold = 0.0, False
    recent, leads = deque[Step](maxlen=IMAGES_PER_STEP), deque[float](maxlen=max(len(images), 8))
    for image in cycle(images):
        eased = max(1 - cost % RETRY_COST / EASING_COST, 0) if resizes and not has_hold else 0
        step = replace(image, kind="smooth", patch=ascent.patch, eased=eased)
        whole = yield step
        cost, has_hold = cost + whole.cost, has_hold or (whole.lead > 0 and not eased)
        leads.append(-math.inf if eased else whole.lead)
        if cost >= budget or (len(leads) == leads.maxlen and sorted(leads)[len(leads) // 10] > CONVINCING_LEAD):
            break
        ascent.rate = cosine_rate(FIRST_RATE, LAST_RATE, cost / budget)
        ascent.ascend(_pull([whole]))
        if whole.activations:
            recent.append(replace(step, kind="local", activations=whole.activations))
        for _ in range(LOCAL_STEPS if whole.activations else 0):
            results = []
            for local in recent:
                results.append((yield replace(local, eased=eased)))
            cost += sum(result.cost for result in results)
            ascent.ascend(_pull(results))
    return cost < budget


def _pull(results: Sequence[StepResult]) -> Tensor:
    """The images' gradients, each weighed by how far it is from being fooled convincingly."""
    weights = (2 * CONVINCING_LEAD - torch.tensor([result.odds for result in results])).sigmoid().tolist()
    pulls = (weight * each.gradient for weight, each in zip(weights, results, strict=True) if each.gradient is not None)
    return sum(pulls, torch.zeros(()))
