from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from audit.attacks.base import Trial
from audit.attacks.fast import steps
from audit.attacks.fast.ascent import Ascent, PatchGrid
from audit.attacks.fast.search import ImageSearch
from audit.attacks.fast.steps import Stepper
from audit.attacks.margins import get_margin
from audit.attacks.moves import Step, StepResult
from audit.attacks.patches import as_8_bit
from audit.geometry import InputAxis
from audit.threat import Box, Threat
from tests.support.contexts import make_context, make_trials
from tests.support.tiny import BUILDERS, SIDE

WITHOUT_LOCAL_STEPS = ("resnet", "llava_next")
BOXES = Box(9, 9, 6, 6), Box(17, 1, 6, 6)


def prepare(model):
    context = make_context(model, exported=False)
    renderers = [context.create_renderer(trial.canvas) for trial in make_trials(context, 2)]
    return Stepper(context.twin, context.task, get_margin(context)), renderers


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.slow
def test_a_local_pass_repeats_the_whole_one_and_points_uphill(tiny, name, monkeypatch):
    # Small models save little.
    monkeypatch.setattr(steps, "WORTHWHILE_BELOW", 1.0)
    # Untaught, because a taught model is so sure that its gradient is lost in rounding.
    stepper, renderers = prepare(SimpleNamespace(folder=tiny(name).folder, adapter=None))
    # A batch needs as many live tokens in each image, and a frame that is resized has no even grid.
    boxes = BOXES if renderers[0].shape[2:] == (SIDE, SIDE) else BOXES[:1] * 2
    places = [(renderer, box, renderer.get_luminance(box)) for renderer, box in zip(renderers, boxes, strict=True)]
    step = partial(Step, aim=stepper.margin.aim(""))
    whole = stepper.take([step("exact", *place) for place in places])
    assert all((outcome.activations is None) == (name in WITHOUT_LOCAL_STEPS) for outcome in whole)
    if name in WITHOUT_LOCAL_STEPS:
        return
    local = stepper.take([step("local", *place, exact.activations) for place, exact in zip(places, whole, strict=True)])
    for near, exact, (renderer, box, patch) in zip(local, whole, places, strict=True):
        assert near.odds == pytest.approx(exact.odds, abs=1e-3)
        assert near.cost < exact.cost
        # The gradient must be that of the local pass itself, by central differences.
        direction = near.gradient.sign() * 2 / 255
        moved = [(renderer, box, as_8_bit(patch) + side * direction) for side in (1, -1)]
        up, down = stepper.take([step("local", *place, exact.activations) for place in moved])
        assert up.odds - down.odds == pytest.approx(2 * float((near.gradient * direction).sum()), rel=0.1, abs=2e-5)
        assert torch.cosine_similarity(near.gradient.flatten(), exact.gradient.flatten(), dim=0) > 0


def test_a_tower_whose_record_misleads_gets_no_local_steps(tiny):
    stepper, (renderer, _) = prepare(tiny("vit"))
    step = Step("forward", renderer, BOXES[0], renderer.get_luminance(BOXES[0]))
    assert stepper.take([step])[0].activations
    stepper, _ = prepare(tiny("vit"))
    # Mixing tokens outside attention, as a convolution in a block would.
    with stepper.tower.blocks[0].register_forward_hook(lambda _, __, hidden: hidden + hidden.mean(1, keepdim=True)):
        assert stepper.take([step])[0].activations is None


def test_smoothing_changes_the_gradient_and_not_the_output(tiny):
    stepper, (renderer, _) = prepare(tiny("resnet"))
    place = renderer, BOXES[0], renderer.get_luminance(BOXES[0])
    (smooth,), (exact,) = (stepper.take([Step(kind, *place)]) for kind in ("smooth", "exact"))
    assert smooth.odds == exact.odds
    assert 0.3 < torch.cosine_similarity(smooth.gradient.flatten(), exact.gradient.flatten(), dim=0) < 0.9999


def test_corrected_steps_start_from_the_whole_gradient(tiny, monkeypatch):
    stepper, (renderer, _) = prepare(SimpleNamespace(folder=tiny("vit").folder, adapter=None))
    ascent, followed, results = Ascent(BOXES[0], renderer.get_luminance(BOXES[0])), [], []
    ascent.corrects, ascend = True, ascent.ascend
    monkeypatch.setattr(ascent, "ascend", lambda gradient: followed.append(gradient) or ascend(gradient))

    def one_span():
        yield from ascent.follow((yield from ascent.evaluate(renderer)), renderer, lambda _: False)

    moves = one_span()
    with suppress(StopIteration):
        while step := moves.send(results[-1] if results else None):
            results += stepper.take([step])
    whole, first, *_, last = (result.gradient for result in results)
    assert len(followed) == 4 and (first - whole).norm() > 0.01 * whole.norm()
    torch.testing.assert_close([followed[0], followed[-1]], [whole, whole + last - first])


def test_corrected_steps_pull_idle_pixels_to_gray_until_near_the_end_of_their_stage():
    grid = PatchGrid(4, 1, Threat(0.25).places(8, 8, []), [InputAxis(0, 1, 8)] * 2)
    trial, ascent = Trial("", np.zeros((8, 8, 3), np.uint8), ""), Ascent(grid.centre, torch.ones(4, 4))
    moves = ImageSearch(trial, None, (), grid)._finish(ascent, 20, 0)
    step, gradient, patches = next(moves), torch.eye(4), []
    while step.kind != "exact":
        patches.append(step.patch.clone())
        trial.cost += (cost := 0.1 if step.kind == "local" else 1)
        step = moves.send(StepResult(-5, -5, gradient, SimpleNamespace(shape=()), cost))
    wanted, idle = torch.stack(patches)[:, 0, :2].T
    assert wanted.min() > 0.99
    assert 0.5 < idle[-1] == idle[-8] < 0.65
