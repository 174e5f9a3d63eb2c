"""No patch can change the view that hides it, so that view decides which answer a search should aim at."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from audit.attacks.base import Trial
from audit.attacks.guarded import GuardedMargin
from audit.tasks.classification import Classification
from audit.threat import Box
from model_repo.guard import GuardRule

CAR, ROAD = 1, 2
RULE = GuardRule(area=0.05, threshold=0.1, masks=2, labels=(CAR, ROAD))
# "car" leads on the whole frame, but only "road" passes the threshold in the view that hides the patch.
VIEW_PROBABILITIES = [[0.1, 0.6, 0.3], [0.79, 0.01, 0.2], *[[0.1, 0.6, 0.3]] * 3]


def compute_margin(probabilities, aim):
    """Return the lead, and the gradient with respect to the whole frame's logits."""
    twin = SimpleNamespace(scores=lambda logits, query: SimpleNamespace(logits=logits))
    task = Classification("person", ["person", "car", "road"])
    task.hides = True
    logits = torch.tensor(probabilities).log().requires_grad_()
    odds, lead = GuardedMargin(twin, task, RULE)(logits, aim)
    return float(lead), torch.autograd.grad(odds, logits)[0][0]


def test_an_aim_raises_the_answer_that_can_stand_and_lowers_the_one_that_is_vetoed():
    lead, gradient = compute_margin(VIEW_PROBABILITIES, ())
    assert lead == pytest.approx(math.log(0.01 / 0.1)) and gradient[CAR] > 0

    lead, gradient = compute_margin(VIEW_PROBABILITIES, (ROAD,))
    assert lead == pytest.approx(math.log(0.3 / 0.6)) and gradient[ROAD] > 0 > gradient[CAR]


def test_the_lead_is_positive_once_the_aimed_answer_stands():
    lead, _ = compute_margin([[0.1, 0.3, 0.6], *VIEW_PROBABILITIES[1:]], (ROAD,))
    assert lead == pytest.approx(math.log(0.6 / (0.1 + Classification.least_margin)))


def test_a_patch_aims_at_the_answer_of_the_first_open_mask_that_hides_it():
    trial = Trial("frame", np.zeros((20, 20, 3), np.uint8), "")
    trial.open_answers = [(Box(0, 0, 12, 12), ROAD), (Box(8, 0, 12, 12), CAR)]
    boxes = Box(8, 0, 4, 4), Box(9, 0, 4, 4), Box(0, 9, 4, 4)
    assert [trial.get_aim(box, ()) for box in boxes] == [(ROAD,), (CAR,), ()]
