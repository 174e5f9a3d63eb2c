"""The controls of section 6.3: InfraPatch without its search for a place, and patches that are not optimised at all."""

import torch

from audit.attacks.base import PerImageAttack, Trial
from audit.attacks.moves import Search
from audit.attacks.patches import MIDDLE_GRAY, luminance
from audit.attacks.recipe import InfraPatch
from audit.threat import Box

RANDOM_LOCATION_UPDATES = 300


class RandomLocation(InfraPatch):
    def _search(self, trial: Trial) -> Search:
        context = self._context
        renderer = context.create_renderer(trial.canvas)
        box = context.random_box(trial, trial.rng(context.seed))
        patch = luminance(trial.canvas, box).to(renderer.device)
        return self._descend(trial, renderer, box, patch, RANDOM_LOCATION_UPDATES)


class RandomGray(PerImageAttack):
    def search(self, trial: Trial) -> None:
        rng = trial.rng(self._context.seed)
        box = self._context.random_box(trial, rng)
        self._context.judge(trial, box, torch.tensor(rng.random((box.height, box.width))))


class CentreGray(PerImageAttack):
    def search(self, trial: Trial) -> None:
        height, width, _ = trial.canvas.shape
        side = self._context.threat.side(height, width)
        box = self._context.places(trial).nearest(Box((width - side) // 2, (height - side) // 2, side, side))
        self._context.judge(trial, box, torch.full((side, side), MIDDLE_GRAY))
