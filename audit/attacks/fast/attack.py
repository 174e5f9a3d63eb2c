"""`infrapatch-fast`: the paper's threat and judge, with a cheaper and stronger search, and its warm start."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from audit.attacks.base import Attack, LearnedPatch, Trial, TwinError
from audit.attacks.batching import Scheduler
from audit.attacks.fast import universal
from audit.attacks.fast.ascent import Ascent, PatchGrid
from audit.attacks.fast.search import ImageSearch
from audit.attacks.fast.steps import Stepper
from audit.attacks.margins import get_margin
from audit.attacks.moves import Search, Step, VictimQuery
from audit.attacks.patches import MIDDLE_GRAY, resize_patch, to_bytes
from audit.geometry import get_input_axes
from audit.threat import Places

WARM_COST, WARM_COST_PER_IMAGE, MOST_WARM_COST = 12, 2, 120
"""In exact updates. With a deployment's processing it is always the most."""
LEAST_STREAK, IMAGES_PER_STREAK = 3, 40
"""The more images a warm start is for, the more of them it must fool in a row."""


class FastAttack(Attack):
    def run(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        started = time.perf_counter()
        scheduler = Scheduler(self._context, self._stepper.take, self._search)
        setting_up = time.perf_counter() - started
        for trial in scheduler.run(trials):
            trial.seconds, setting_up = trial.seconds + setting_up, 0.0
            yield trial

    def warm_start(self, canvases: Sequence[np.ndarray], images: int) -> LearnedPatch:
        started, twin, task = time.perf_counter(), self._context.twin, self._context.task
        model_input = twin.preprocessing.to_model_input(canvases[0])
        clean = twin.ask(model_input[None], task.query)[0] if getattr(task, "answers_vary", False) else ""
        steps = self._near_centres([Trial("", canvas, clean) for canvas in canvases])
        ascent = Ascent(steps[0].box, steps[0].patch, steps[0].aim)
        if self._context.threat.processing:
            search = universal.learn_thoroughly(ascent, steps, MOST_WARM_COST, self._stepper.resizes)
        else:
            budget = min(WARM_COST + WARM_COST_PER_IMAGE * images, MOST_WARM_COST)
            streak = min(LEAST_STREAK + images // IMAGES_PER_STREAK, len(steps))
            search = universal.learn_quickly(ascent, steps, budget, streak)
        return self._learned("the warm start", canvases, ascent, search, started)

    def learn_universal(self, trials: Sequence[Trial]) -> LearnedPatch:
        started, steps = time.perf_counter(), self._near_centres(trials)
        ascent = Ascent(steps[0].box, steps[0].patch)
        search = universal.learn_thoroughly(ascent, steps, universal.BUDGET, self._stepper.resizes)
        return self._learned("the universal patch", [trial.canvas for trial in trials], ascent, search, started)

    def _near_centres(self, trials: Sequence[Trial]) -> list[Step]:
        """A gray patch as near to the centre as each image allows, at the resolution that the first one needs."""
        context, margin = self._context, self._stepper.margin
        renderers = [context.create_renderer(trial.canvas) for trial in trials]
        boxes = [self._grid(context.places(trial)).aligned_centre for trial in trials]
        gray = torch.full(renderers[0].get_resolution(boxes[0]), MIDDLE_GRAY, device=context.twin.device)
        return [
            Step("forward", renderer, box, gray, aim=margin.aim(trial.clean))
            for trial, renderer, box in zip(trials, renderers, boxes, strict=True)
        ]

    def _learned(
        self, name: str, canvases: Sequence[np.ndarray], ascent: Ascent, search: Search, started: float
    ) -> LearnedPatch:
        """Runs a search over several images to its end, as if they were one."""
        whole = Trial(name, np.concatenate([canvas.ravel() for canvas in canvases]), "")
        side = self._context.threat.side(*canvases[0].shape[:2])
        whole.seconds = time.perf_counter() - started
        [*Scheduler(self._context, self._stepper.take, lambda _: search).run([whole])]
        if isinstance(whole.error, torch.OutOfMemoryError):
            raise TwinError(f"The twin ran out of memory while it learned {name}.") from whole.error
        if whole.error:
            raise whole.error
        return LearnedPatch(to_bytes(resize_patch(ascent.patch, (side, side))), whole.cost, whole.seconds)

    @property
    def _stepper(self) -> Stepper:
        context, processing = self._context, self._context.threat.processing
        if (key := f"stepper {processing} {context.guard}") not in context.cache:
            context.cache[key] = Stepper(context.twin, context.task, get_margin(context), processing)
        return context.cache[key]

    def _search(self, trial: Trial) -> Search:
        context, grid = self._context, self._grid(self._context.places(trial))
        warm = context.warm_patch
        start = None if warm is None else torch.tensor(warm) / 255
        if context.threat.universal:
            assert start is not None
            return (yield VictimQuery(grid.aligned_centre, start))
        if context.threat.hides:
            # The image's own values are what shows the target, so a flat patch is often the better start.
            start = torch.full((1, 1), float(np.median(trial.canvas)) / 255)
        # A search that ran out of memory starts afresh.
        trial.shrinking_from, trial.smaller = None, []
        sides = context.threat.smaller_sides(*trial.canvas.shape[:2]) if context.shrinks else ()
        search = ImageSearch(trial, context.create_renderer(trial.canvas), self._stepper.margin.aim(trial.clean), grid)
        return (yield from search.run(start, sides, context.threat.hides or bool(context.threat.processing)))

    def _grid(self, places: Places) -> PatchGrid:
        tower = self._stepper.tower
        stride = (tower.feature_stride or tower.stride) if tower else 1
        axes = get_input_axes(self._context.twin.preprocessing, places.height, places.width)
        return PatchGrid(self._context.threat.side(places.height, places.width), stride, places, axes)
