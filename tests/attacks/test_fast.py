import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from audit.attacks.base import GradientError, TwinError
from audit.attacks.fast.ascent import PatchGrid
from audit.attacks.fast.attack import FastAttack
from audit.attacks.fast.steps import Stepper
from audit.attacks.recipe import InfraPatch
from audit.errors import VictimError
from audit.geometry import FRAME_ITSELF, get_input_axes, get_visible_box
from audit.threat import Box, Places, Threat
from model_repo.preprocessing import Preprocessing
from tests.support.contexts import Stubborn, make_context, make_trials


@pytest.fixture
def cold(tiny):
    return make_context(tiny("vit"))


@pytest.fixture
def context(cold):
    return replace(
        cold, warm_patch=FastAttack(cold).warm_start([trial.canvas for trial in make_trials(cold, 3)], 6).pixels
    )


def attack(context, trials):
    return sorted(FastAttack(context).run(trials), key=lambda trial: int(trial.source))


def watch_steps(monkeypatch, before):
    take = Stepper.take
    monkeypatch.setattr(Stepper, "take", lambda self, steps: before(steps) or take(self, steps))


def test_it_fools_what_the_recipe_fools_for_less(context):
    fast, published = attack(context, make_trials(context, 6)), list(InfraPatch(context).run(make_trials(context, 6)))
    assert all(trial.last.reading.hit for trial in fast + published)
    assert sum(trial.cost for trial in fast) < sum(trial.cost for trial in published) / 4


def test_an_image_resists_only_after_other_places_and_exact_gradients(context, monkeypatch):
    (trial,), taken = make_trials(context), []
    context = replace(context, threat=Threat(0.004), victim=Stubborn(trial.clean), warm_patch=None)
    watch_steps(monkeypatch, taken.extend)
    attack(context, [trial])
    assert 337 < trial.cost <= 340
    assert len({step.box for step in taken}) > 8
    assert {step.kind for step in taken[-25:]} == {"exact"}
    assert (trial.last.box, trial.full_recipe) == (taken[-1].box, False)
    assert (context.victim.seen[-1] == trial.last.patched).all()


def test_fooling_the_twin_alone_neither_ends_the_search_nor_floods_the_victim(cold):
    (trial,) = make_trials(cold)
    attack(replace(cold, victim=Stubborn(trial.clean)), [trial])
    assert cold.task.read(cold.twin.ask(trial.last.patched[None], cold.task.query)[0]).hit
    assert (trial.cost > 337, 2 < trial.queries < 50, trial.last.reading.hit) == (True, True, False)


def test_a_victim_that_needs_a_larger_lead_is_fooled_at_the_same_place(cold, monkeypatch):
    monkeypatch.setattr("audit.attacks.fast.search.CENTRE_COST", 3)
    (trial,), taken, ask = make_trials(cold), [], cold.victim.ask
    handicap = 2 * (np.arange(len(trial.clean)) == cold.task.target_index)
    monkeypatch.setattr(cold.victim, "ask", lambda *asked: [logits - handicap for logits in ask(*asked)])
    monkeypatch.setattr("audit.attacks.fast.search.ASK_LEAD", -np.inf)
    watch_steps(monkeypatch, taken.extend)
    attack(cold, [trial])
    assert (trial.last.reading.hit, trial.cost > 3, len({step.box for step in taken})) == (True, True, 1)


def test_the_victim_is_asked_about_other_places_than_the_twins_best(cold):
    """This victim is blind at the centre, where the twin is fooled as well as anywhere."""
    (trial,) = make_trials(cold)
    (first,) = attack(cold, make_trials(cold))
    box, ask = first.last.box, cold.victim.ask
    outside = np.ones(trial.canvas.shape[:2], bool)
    outside[box.rows, box.columns] = False
    victim = Stubborn(trial.clean)
    victim.ask = lambda canvases, query: (
        ask(canvases, query) if (canvases[0] != trial.canvas)[outside].any() else [trial.clean]
    )
    attack(replace(cold, victim=victim), [trial])
    assert trial.last.reading.hit and trial.last.box != box


def test_a_patch_does_not_depend_on_the_other_images(cold):
    alone = [attack(replace(cold, batch_size=1), [trial])[0] for trial in make_trials(cold, 5)]
    for one, batched in zip(alone, attack(cold, make_trials(cold, 5)[::-1]), strict=True):
        assert (one.last.box, one.updates) == (batched.last.box, batched.updates)
        assert np.abs(one.last.patched.astype(int) - batched.last.patched).mean() < 0.1


def test_images_share_batches_and_only_a_window_of_them_is_in_hand(cold, monkeypatch):
    sizes, drawn = [], []
    watch_steps(monkeypatch, lambda steps: sizes.append(len(steps)))
    trials = (drawn.append(trial) or trial for trial in make_trials(cold, 12))
    for done, _ in enumerate(FastAttack(replace(cold, batch_size=3)).run(trials)):
        assert len(drawn) - done <= 3
    assert (done, max(sizes)) == (11, 3)


def test_out_of_memory_shrinks_the_batch(cold, monkeypatch):
    def limited(steps):
        if len(steps) > 2:
            raise torch.OutOfMemoryError

    watch_steps(monkeypatch, limited)
    assert all(trial.last.reading.hit for trial in attack(cold, make_trials(cold, 8)))


def test_out_of_memory_for_one_image_puts_the_others_off_and_then_is_its_error(cold, monkeypatch):
    trials = make_trials(cold, 6)

    def limited(steps):
        if any(step.renderer.frame is trials[0].canvas for step in steps):
            raise torch.OutOfMemoryError

    watch_steps(monkeypatch, limited)
    first, *others = attack(cold, trials)
    assert isinstance(first.error, torch.OutOfMemoryError)
    assert [trial.last.reading.hit for trial in others] == [True] * 5


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_failed_query_is_one_images_error(context, monkeypatch, elsewhere):
    trials, ask, threads = make_trials(context, 4), context.victim.ask, set()

    def flaky(canvases, query):
        threads.add(threading.current_thread())
        if (canvases[0, 0] == trials[1].canvas[0]).all():
            raise VictimError("broken")
        return ask(canvases, query)

    monkeypatch.setattr(context.victim, "ask", flaky)
    done = attack(replace(context, overlap_queries=elsewhere), trials)
    assert [bool(trial.error) for trial in done] == [False, True, False, False]
    assert (threading.main_thread() not in threads) == elsewhere


@pytest.mark.parametrize("fault", [torch.Tensor.detach, lambda pixels: pixels * 0, lambda pixels: pixels * torch.nan])
def test_a_twin_with_no_usable_gradient_is_an_error(context, monkeypatch, fault):
    trials, normalise = make_trials(context, 2), context.twin.normalise
    monkeypatch.setattr(context.twin, "normalise", lambda images: fault(normalise(images)))
    context = replace(context, warm_patch=None)
    assert [type(trial.error) for trial in attack(context, trials)] == [GradientError] * 2


@pytest.mark.parametrize("fault", [RuntimeError("a kernel failed"), MemoryError()])
def test_a_pass_that_fails_is_an_error_and_not_a_weaker_search(cold, monkeypatch, fault):
    (trial,), passes, scores = make_trials(cold), itertools.count(), cold.twin.scores

    def failing(*arguments):
        if next(passes) >= 2:
            raise fault
        return scores(*arguments)

    monkeypatch.setattr(cold.twin, "scores", failing)
    attack(replace(cold, threat=Threat(0.004)), [trial])
    assert isinstance(trial.error, TwinError | torch.OutOfMemoryError)


@pytest.mark.parametrize("doubtful", ["Maybe", ""])
def test_a_later_no_does_not_erase_a_reply_that_could_not_be_read(tiny, doubtful):
    context = make_context(tiny("llava"), exported=False)
    (trial,) = make_trials(context)
    for reply in ("No", doubtful, "No"):
        replace(context, victim=Stubborn(reply)).judge(trial, Box(0, 0, 1, 1), torch.zeros(1, 1))
    assert trial.last.reading.output == doubtful


@given(st.integers(1, 40), st.integers(1, 16), st.integers(40, 70), st.integers(40, 70), st.booleans())
def test_every_place_is_on_the_canvas(side, stride, height, width, is_cropped):
    preprocessing = Preprocessing(False, None, 36, None, 3, (32, 32), True, (), ()) if is_cropped else FRAME_ITSELF
    places = Places(height, width, region=get_visible_box(preprocessing, height, width))
    grid = PatchGrid(side, stride, places, get_input_axes(preprocessing, height, width))
    gradient = torch.randn(height, width, generator=torch.Generator().manual_seed(side))
    boxes = grid.most_sensitive(gradient, 10)
    assert len(set(boxes)) == len(boxes) > 0
    for box in [grid.centre, grid.aligned_centre, *boxes]:
        assert gradient[box.rows, box.columns].shape == (side, side)
