"""What the veto rule proves and costs at several thresholds, by the twin, and PatchCleanser's double masking.

    python -m benchmarks.guard [--double] KEY=VALUE...

The keys are settings, such as model, adapter, task, target and data. The patch's area is 5%.
"""

import math
import sys
from collections import Counter
from contextlib import closing
from itertools import combinations

import numpy as np
import torch

from audit import api
from audit.attacks.guarded import answer_logits
from audit.geometry import get_canvas_preprocessing
from audit.pipeline.plan import make_plan
from audit.results.certificates import LEAST_MARGIN
from audit.twins.factory import load_twin
from audit.victims.connections import Connections
from model_repo.guard import GuardRule

THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
RULE = GuardRule(0.05, 0.5)


def veto_rows(views, wanted, right):
    """`views` is [images, 1 + masks, answers], and `right` says whether each whole image's answer is."""
    rows, top = np.arange(len(views)), views[:, 0].argmax(1)
    weakest, highest = views[rows, 1:, top].min(1), views[:, 1:].max(1)
    alerts = top == wanted
    print(f"{len(views)} images, {right.sum()} right with no guard, {alerts.sum()} report the target.")
    print("| Threshold | Right, all guarded | Certified against the target | against all others | Alerts kept |")
    for threshold in THRESHOLDS:
        stands, proved = weakest >= threshold, highest < threshold * math.exp(-LEAST_MARGIN)
        against_all = right & stands & (proved | (np.arange(views.shape[2]) == top[:, None])).all(1)
        counts = (right & stands).sum(), (proved[:, wanted] & ~alerts).sum(), against_all.sum(), (alerts & stands).sum()
        print(f"| {threshold} | {' | '.join(map(str, counts))} |   mean over targets {proved.mean():.1%}")


def double_masking(once, twice):
    """The answer and its passes, from the top answers under each mask and under each pair [masks, masks]."""
    (majority, _), *_ = Counter(once).most_common()
    passes = len(once)
    for mask in np.flatnonzero(once != majority):
        passes += len(once) - 1
        if (twice[mask] == once[mask]).all():
            return once[mask], passes
    return majority, passes


@torch.no_grad()
def main(arguments):
    pairs = (pair.split("=") for pair in arguments if "=" in pair)
    settings = api.Settings.load(**{key: int(value) if value.isdigit() else value for key, value in pairs})
    with closing(Connections()) as connections:
        plan = make_plan(settings, connections)
    twin, task, views, right, doubled = load_twin(plan.checkpoint), plan.task, [], [], []

    def probabilities(frames):
        canvases = map(twin.preprocessing.to_model_input, frames)
        return np.stack([answer_logits(twin, task, twin.to_images(each[None]))[0].softmax(0) for each in canvases])

    for item in plan.dataset.items:
        frame = get_canvas_preprocessing(settings.threat.patch_space, twin.preprocessing).canvas(item.read()[0])
        masked = RULE.views(frame)
        views.append(probabilities([frame, *masked]))
        correct = getattr(task, "correct", {}).get(item.label, {views[-1][0].argmax()})
        right.append(views[-1][0].argmax() in correct)
        if "--double" in arguments:
            once, boxes = views[-1][1:].argmax(1), RULE.boxes(*frame.shape[:2])
            twice = np.diag(once)
            for first, second in combinations(range(len(boxes)), 2):
                (both,) = probabilities(RULE.views(masked[first], [boxes[second]]))
                twice[first, second] = twice[second, first] = both.argmax()
            answer, passes = double_masking(once, twice)
            doubled.append(
                (answer in correct, set(twice.flat) <= correct, task.attacker_answers[0] not in twice, passes)
            )
    veto_rows(np.stack(views), task.attacker_answers[0], np.array(right))
    if doubled:
        is_right, certified, never_target, passes = np.sum(doubled, 0)
        print(f"Double masking: {is_right} right, {certified} certified against all others, {passes / len(views):.1f}")
        print(f"passes an image. No pair of masks gives the target on {never_target}.")


if __name__ == "__main__":
    main(sys.argv[1:])
