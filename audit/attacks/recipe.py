"""InfraPatch as published: sections 4.2 and 4.4, with the constants of appendix A."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from audit.attacks.base import Attack, AttackContext, Trial, gradient_of
from audit.attacks.batching import Scheduler
from audit.attacks.moves import Search, Step, StepResult, VictimQuery, render_steps, twin_errors
from audit.attacks.objectives import paper_objective
from audit.attacks.patches import luminance, total_variation
from audit.attacks.rendering import PatchRenderer
from audit.threat import Box

CANDIDATES = 5
PROXY_UPDATES = 10
CONTINUATION_UPDATES = 290
LEARNING_RATE = 0.03
FINAL_RATE_SHARE = 0.05


class InfraPatch(Attack):
    """Images share passes, and each gets the very updates that it would get alone."""

    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        self._objective = paper_objective(context.twin, context.task, context.loss)

    def run(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        return Scheduler(self._context, self._take, self._search).run(trials)

    def _search(self, trial: Trial) -> Search:
        context, rng = self._context, trial.rng(self._context.seed)
        renderer = context.create_renderer(trial.canvas)
        candidates = []
        for _ in range(CANDIDATES):
            box = context.random_box(trial, rng)
            patch, scores = luminance(trial.canvas, box).to(renderer.device), []
            optimiser = torch.optim.Adam([patch], LEARNING_RATE)
            for _ in range(PROXY_UPDATES):
                result = yield Step("exact", renderer, box, patch, clean=trial.clean)
                scores.append(self._update(trial, box, patch, optimiser, result))
            if (yield VictimQuery(box, patch)):
                return True
            result = yield Step("forward", renderer, box, patch, clean=trial.clean)
            candidates.append((min(*scores, float(self._smoothness(patch)) - result.odds), box, patch))
        _, box, patch = min(candidates, key=lambda candidate: candidate[0])
        fooled = yield from self._descend(trial, renderer, box, patch, CONTINUATION_UPDATES)
        trial.full_recipe = not fooled and not context.loss.changed
        return fooled

    def _descend(self, trial: Trial, renderer: PatchRenderer, box: Box, patch: Tensor, updates: int) -> Search:
        cadence = self._context.twin.checkpoint.family.recipe.decode_every
        optimiser = torch.optim.Adam([patch], LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimiser, updates, eta_min=LEARNING_RATE * FINAL_RATE_SHARE
        )
        for done in range(updates):
            if done and cadence and done % cadence == 0 and (yield VictimQuery(box, patch)):
                return True
            result = yield Step("exact", renderer, box, patch, clean=trial.clean)
            if done and not cadence and result.lead > 0 and (yield VictimQuery(box, patch)):
                return True
            self._update(trial, box, patch, optimiser, result)
            schedule.step()
        return (yield VictimQuery(box, patch))

    @twin_errors()
    def _take(self, steps: Sequence[Step]) -> list[StepResult]:
        updates = steps[0].kind == "exact"
        patches = torch.stack([step.patch for step in steps]).requires_grad_(updates)
        found = self._context.evaluate(self._objective, render_steps(steps, patches), [step.clean for step in steps])
        gradients = gradient_of(-found.loss, patches, self._context.twin.dtype) if updates else [None] * len(steps)
        rows = zip(found.loss.tolist(), found.fooled.tolist(), gradients, strict=True)
        return [StepResult(-loss, fooled, gradient, None, float(updates)) for loss, fooled, gradient in rows]

    def _update(self, trial: Trial, box: Box, patch: Tensor, optimiser: torch.optim.Adam, result: StepResult) -> float:
        """One step on equation 5. Returns its value before the step."""
        assert result.gradient is not None
        is_first, values = trial.updates == 1, patch.detach().requires_grad_()
        trial.stalled = (trial.stalled or is_first) and not result.gradient.any()
        if trial.stalled and is_first:
            # The published cap also gives zero. Only a twin with no gradient at all is at fault.
            self._context.check_gradient(trial, box)
        smoothness = self._smoothness(values)
        patch.grad = gradient_of(smoothness, values) - result.gradient
        optimiser.step()
        return float(smoothness.detach()) - result.odds

    def _smoothness(self, patch: Tensor) -> Tensor:
        return self._context.loss.tv * total_variation(patch.clamp(0, 1))
