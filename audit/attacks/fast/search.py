"""The fast search on one image. It yields each pass and query that it needs, so that many can share a batch."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from audit.attacks.base import GradientError, Trial
from audit.attacks.fast.ascent import DECAY, DECAY_UNTIL, RATE, Ascent, PatchGrid, cosine_rate
from audit.attacks.moves import Aim, Search, Step, StepResult, VictimQuery
from audit.attacks.patches import MIDDLE_GRAY, luminance, paste, resize_patch
from audit.attacks.rendering import PatchRenderer
from audit.threat import Box

BUDGET = 340
"""In exact updates: the most that the paper's recipe spends."""
WARM_COST, CENTRE_COST, GRAY_COST = 6, 20, 24
ROUNDS = ((10, 6), (4, 15), (2, 30))
"""Successive halving: how many ascents stay in, and what each may spend."""
EXACT_COST = 30
"""Kept for the end, so that no image resists local gradients alone."""
LATE_RATE, FINAL_RATE = 0.015, 0.005
ASK_LEAD, STOP_LEAD = 0.2, 1.0
"""The twin's lead at which the victim is asked, and at which local steps stop to have it checked."""
ASK_AGAIN_ODDS, ASK_AGAIN_COST = 1.0, 12
"""After a refusal, the victim is asked again once the odds have risen by so much, or so much was spent."""
PUSH_COST = 40
"""What an image may spend beyond the rounds' shares, on places that fool the twin and not yet the victim."""

SHRINK_COST = 130
"""What one smaller side may take. Shrinking ends at the first that fails, so this is spent in full only once."""
CROP_COST, SHRINK_ROUND = 24, (4, 6)
"""Of that: for the best part of the larger patch, and then for so many other places at so much each."""


class ImageSearch:
    """Tries the centre, then halves a set of sensitive places, and spends what is left on the best."""

    def __init__(self, trial: Trial, renderer: PatchRenderer, aim: Aim, grid: PatchGrid) -> None:
        self._trial, self._renderer, self._aim, self._grid = trial, renderer, aim, grid
        self._ask_above, self._ask_after = -math.inf, math.inf
        self._push_left = float(PUSH_COST)

    def run(self, warm_patch: Tensor | None, smaller_sides: Sequence[int] = (), moves_warm: bool = False) -> Search:
        """After a success, it goes down the `smaller_sides` until one fails.

        The `warm_patch` goes to the victim as it is, and then starts an ascent near the centre. With `moves_warm` it
        also starts those at every other of the sensitive places.
        """
        if not (yield from self._from_nothing(warm_patch, moves_warm)):
            return False
        if smaller_sides:
            self._trial.shrinking_from = self._trial.cost
        search = self
        for side in smaller_sides:
            larger, grid = search._asked, replace(self._grid, side=side)
            search = ImageSearch(self._trial, self._renderer, self._aim, grid)
            if not grid.places.allowed(side).any() or not (yield from search._from_larger(larger)):
                break
        return True

    def _from_nothing(self, warm_patch: Tensor | None, moves_warm: bool) -> Search:
        centre = self._grid.centre
        openings = [(self._from_image(centre), CENTRE_COST)]
        if warm_patch is not None:
            warm = self._start_ascent(self._grid.aligned_centre, warm_patch)
            if (yield from self._ask(warm.box, warm.patch)):
                return True
            openings.insert(0, (warm, WARM_COST))
        gray = self._start_ascent(centre, torch.full((1, 1), MIDDLE_GRAY))
        gray.corrects = True
        openings.append((gray, GRAY_COST))
        for ascent, cost in openings:
            if (yield from self._try_place(ascent, cost)):
                return True
        ascents = [ascent for ascent, _ in openings]
        # The victim may be fooled where the twin shows no sign: a caption can name the target anywhere.
        (best,) = _best(ascents, 1)
        if (yield from self._ask(best.box, best.best_patch)):
            return True
        boxes = yield from self._sensitive_boxes(ROUNDS[0][0])
        new = [self._from_image(box) for box in boxes]
        if warm_patch is not None and moves_warm:
            new[::2] = [self._start_ascent(box, warm_patch) for box in boxes[::2]]
        ascents += new
        for number, (count, cost) in enumerate(ROUNDS):
            for ascent in _best(ascents, count) if number else new:
                ascent.corrects = number > 0
                if (yield from self._try_place(ascent, cost)):
                    return True
        return (yield from self._finish(_best(ascents, 1)[0], BUDGET, EXACT_COST))

    def _from_larger(self, larger: VictimQuery) -> Search:
        """Starts from the part of a larger patch that keeps the most of its effect."""
        grid, end, spare = self._grid, self._trial.cost + SHRINK_COST, larger.box.width - self._grid.side
        shifts = [(spare / 2, spare / 2), *product((0, spare), repeat=2)]
        boxes = dict.fromkeys(grid.nearest(larger.box.left + across, larger.box.top + down) for across, down in shifts)
        patched = paste(self._renderer.frame, larger.box, larger.patch)
        crops = [self._start_ascent(box, luminance(patched, box)) for box in boxes]
        for crop in crops if crops[1:] else ():
            yield from crop.evaluate(self._renderer)
        ascents = _best(crops, 1)
        if (yield from self._try_place(ascents[0], CROP_COST)):
            return True
        count, cost = SHRINK_ROUND
        for box in (yield from self._sensitive_boxes(count)):
            ascents.append(self._start_ascent(box, ascents[0].best_patch))
            if (yield from self._try_place(ascents[-1], cost)):
                return True
        return (yield from self._finish(_best(ascents, 1)[0], end, EXACT_COST / 3))

    def _ask(self, box: Box, patch: Tensor) -> Search:
        self._asked = VictimQuery(box, patch.clone())
        return (yield self._asked)

    def _try_place(self, ascent: Ascent, cost: float) -> Search:
        """Spends `cost`, and again while the lead grows past refusals: a quantised victim often needs a little more."""
        refused_at = self._ask_above
        fooled = yield from self._ascend(ascent, cost)
        while not fooled and self._ask_above > refused_at and self._push_left >= cost:
            refused_at, self._push_left = self._ask_above, self._push_left - cost
            fooled = yield from self._ascend(ascent, cost)
        return fooled

    def _finish(self, ascent: Ascent, end: float, exact_cost: float) -> Search:
        """Ascends until the trial's cost reaches `end`, and for the last `exact_cost` with exact gradients."""
        ascent.corrects = True
        if (yield from self._ascend(ascent, end - exact_cost - self._trial.cost, (RATE, LATE_RATE))):
            return True
        ascent.return_to_best()
        if (yield from self._ascend(ascent, end - self._trial.cost, (LATE_RATE, FINAL_RATE), exact=True)):
            return True
        return (yield from self._ask(ascent.box, ascent.best_patch))

    def _from_image(self, box: Box) -> Ascent:
        return self._start_ascent(box, self._renderer.get_luminance(box))

    def _start_ascent(self, box: Box, patch: Tensor) -> Ascent:
        resized = resize_patch(patch.to(self._renderer.device), self._renderer.get_resolution(box))
        return Ascent(box, resized, self._trial.get_aim(box, self._aim))

    def _sensitive_boxes(self, count: int) -> Generator[Step, StepResult, list[Box]]:
        everywhere = Box(0, 0, self._grid.places.width, self._grid.places.height)
        gray = self._renderer.get_luminance(everywhere)
        gradient = (yield Step("exact", self._renderer, everywhere, gray, aim=self._aim)).gradient
        assert gradient is not None
        if not gradient.any():
            raise GradientError("the twin's target term has no gradient in the image")
        return self._grid.most_sensitive(gradient, count)

    def _ascend(
        self, ascent: Ascent, cost: float, rates: tuple[float, float] = (RATE, RATE), exact: bool = False
    ) -> Search:
        """Ascends until the victim is fooled or `cost` is spent. The rate falls along a cosine between `rates`."""
        start = self._trial.cost
        while True:
            whole = yield from ascent.evaluate(self._renderer, exact)
            # A victim that differs from the twin ranks patches differently, so the twin's best is not the only try.
            if whole.lead > ASK_LEAD and (whole.odds > self._ask_above or self._trial.cost > self._ask_after):
                if (yield from self._ask(ascent.box, ascent.patch)):
                    return True
                self._ask_above = max(self._ask_above, whole.odds + ASK_AGAIN_ODDS)
                self._ask_after = self._trial.cost + ASK_AGAIN_COST
            spent = self._trial.cost - start
            if spent + 1 >= cost:
                return False
            ascent.rate = cosine_rate(*rates, spent / cost)
            ascent.decay = DECAY * max(1 - spent / cost / DECAY_UNTIL, 0) if ascent.corrects and not exact else 0
            if exact:
                ascent.span = 0

            def enough(local: StepResult) -> bool:
                fooled = local.lead > STOP_LEAD and local.odds > self._ask_above + STOP_LEAD
                return fooled or self._trial.cost - start + 1.5 > cost

            yield from ascent.follow(whole, self._renderer, enough)


def _best(ascents: list[Ascent], count: int) -> list[Ascent]:
    return sorted(ascents, key=lambda ascent: -ascent.best_odds)[:count]
