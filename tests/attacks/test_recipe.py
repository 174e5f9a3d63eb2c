import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from audit.attacks.base import GradientError
from audit.attacks.objectives import paper_objective
from audit.attacks.recipe import InfraPatch
from audit.threat import Threat
from tests.support.contexts import Stubborn, make_context, make_trials


def attack(context, trials):
    return list(InfraPatch(context).run(trials))


def test_the_published_schedule(tiny):
    context = make_context(tiny("llava"))
    (trial,), steps = make_trials(context), []

    def note(optimiser, *_):
        steps.append((optimiser, optimiser.param_groups[0]["lr"], trial.queries))

    with register_optimizer_step_pre_hook(note):
        attack(replace(context, victim=Stubborn("No")), [trial])
    optimisers, rates, queries = zip(*steps, strict=True)
    assert [optimisers.count(one) for one in dict.fromkeys(optimisers)] == [10] * 5 + [290]
    cosine = [0.0015 + (0.03 - 0.0015) * (1 + math.cos(math.pi * step / 290)) / 2 for step in range(290)]
    assert rates == pytest.approx([0.03] * 50 + cosine)
    asked_after = [step for step in range(1, 340) if queries[step] > queries[step - 1]]
    assert asked_after == [10, 20, 30, 40, 50, 100, 150, 200, 250, 300]
    assert (trial.updates, trial.queries, trial.full_recipe) == (340, 11, True)


def test_it_agrees_with_the_papers_method_written_out_with_masks(tiny):
    context = make_context(tiny("vit"), area=0.01)
    (trial,) = make_trials(context)
    victim, objective = Stubborn(trial.clean), paper_objective(context.twin, context.task)
    attack(replace(context, victim=victim), [trial])

    x, rng, candidates = context.twin.to_images(trial.canvas[None])[0], trial.rng(0), []

    def descend(p, box, rates):
        mask, optimiser, values = torch.zeros_like(p), torch.optim.Adam([p]), []
        mask[box.rows, box.columns] = 1
        for rate in [*rates, None]:
            adversarial = (1 - mask) * x + mask * p.clamp(0, 1)
            q = adversarial[0, box.rows, box.columns]
            tv = (q[:, 1:] - q[:, :-1]).abs().mean() + (q[1:] - q[:-1]).abs().mean()
            loss = objective(adversarial[None], [trial.clean]).loss[0] + 1e-3 * tv
            values.append(loss.item())
            if rate:
                optimiser.param_groups[0]["lr"] = rate
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        return min(values), (adversarial.detach() * 255).round().permute(1, 2, 0).numpy()

    for seen in victim.seen[:5]:
        p, box = (0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2]).requires_grad_(), Threat(0.01).random_box(rng, 32, 32)
        score, image = descend(p, box, [0.03] * 10)
        assert np.abs(image - seen).max() <= 1
        candidates.append((score, p, box))
    _, p, box = min(candidates, key=lambda candidate: candidate[0])
    _, image = descend(p, box, [0.0015 + 0.0285 * (1 + math.cos(math.pi * t / 290)) / 2 for t in range(290)])
    assert trial.last.box == box
    assert np.abs(image - trial.last.patched).max() <= 2


def test_the_first_candidate_that_succeeds_ends_the_search(tiny):
    context = make_context(tiny("llava"))
    (trial,) = attack(replace(context, victim=Stubborn("Yes")), make_trials(context))
    assert (trial.updates, trial.queries, trial.full_recipe) == (10, 1, False)


def test_fooling_the_twin_alone_does_not_end_the_search(tiny):
    context = make_context(tiny("vit"))
    (trial,) = make_trials(context)
    attack(replace(context, victim=Stubborn(trial.clean)), [trial])
    assert context.task.read(context.twin.ask(trial.last.patched[None], context.task.query)[0]).hit
    assert (trial.updates, trial.last.reading.hit) == (340, False)


def test_a_patch_depends_on_the_seed_and_the_image_and_not_on_the_order(tiny):
    context = make_context(tiny("vit"))
    forward, backward = attack(context, make_trials(context, 3)), attack(context, make_trials(context, 3)[::-1])
    assert all((a.last.patched == b.last.patched).all() for a, b in zip(forward, backward[::-1], strict=True))
    reseeded = attack(replace(context, seed=1), make_trials(context, 3))
    assert [trial.last.box for trial in forward] != [trial.last.box for trial in reseeded]


@pytest.mark.parametrize(
    ("fault", "updates"),
    [(torch.Tensor.detach, 1), (lambda pixels: pixels * 0, 1), (lambda pixels: pixels * torch.nan, 0)],
)
def test_a_twin_with_no_usable_gradient_is_an_error(tiny, monkeypatch, fault, updates):
    context = make_context(tiny("vit"))
    normalise = context.twin.normalise
    monkeypatch.setattr(context.twin, "normalise", lambda images: fault(normalise(images)))
    (trial,) = attack(context, make_trials(context))
    assert isinstance(trial.error, GradientError)
    assert (trial.updates, trial.queries) == (updates, 0)
