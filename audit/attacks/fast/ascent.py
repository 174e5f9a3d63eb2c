"""Gradient ascent of one patch at one place, and the places that are worth it."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from audit.attacks.moves import Aim, Step, StepResult
from audit.attacks.patches import MIDDLE_GRAY, resize_patch
from audit.attacks.rendering import PatchRenderer
from audit.geometry import InputAxis
from audit.threat import Box, Places

RATE = 0.05
BETAS = (0.6, 0.9)
FIRST_SPAN, LONGEST_SPAN = 8, 32
"""Local steps per whole pass. The span doubles while their predicted gain comes true, and halves if not."""
TRUSTED_SPAN = 8
"""Below it the whole pass gives a gradient too."""
CORRECTED_SPAN = 4
"""Local steps per whole gradient, where each is corrected by what the first of them missed."""
DECAY, DECAY_UNTIL = 1.5, 0.8
"""A later stage pulls the patch toward gray, less and less until this share of its budget is spent.

Without that, pixels reach black or white early and stay there, at a poor optimum.
"""
GROW_ABOVE, SHRINK_BELOW = 0.6, 0.25
NOISE = 0.3
"""In log odds. A prediction that is missed by less counts as true."""
Moves = Generator[Step, StepResult, StepResult]


@dataclass(frozen=True)
class PatchGrid:
    """The boxes that sit centred in the fewest tokens that hold them. These are the cheapest, and no weaker."""

    side: int
    stride: int
    """Pixels of the model's input per token, along a side."""
    places: Places
    axes: Sequence[InputAxis]
    """Horizontal and vertical."""

    def nearest(self, left: float, top: float) -> Box:
        return self._find_allowed(self._snap_start(left, self.axes[0]), self._snap_start(top, self.axes[1]))

    @property
    def centre(self) -> Box:
        left, top, width, height = self.places.bounds
        return self.nearest(left + (width - self.side) / 2, top + (height - self.side) / 2)

    @property
    def aligned_centre(self) -> Box:
        """Near the centre, and filling as many whole tokens as it can. Those are the same on every image."""
        starts = []
        for start, axis in zip(self.centre[:2], self.axes, strict=True):
            token_size = self.stride * axis.pixel_size
            # The centre's start is rounded to a pixel, which must not move it into the token before.
            starts.append(axis.origin + max((start + 0.5 - axis.origin) // token_size, 0) * token_size)
        return self._find_allowed(*starts)

    def most_sensitive(self, gradient: Tensor, count: int) -> list[Box]:
        """Up to `count` boxes, well apart, where `gradient`, which covers the frame at any resolution, is largest."""
        step, reach = max(self.side // 8, 1), 4
        magnitudes = resize_patch(gradient.abs(), (self.places.height, self.places.width))
        scores = avg_pool2d(magnitudes[None], self.side, step)[0].cpu()
        scores[~torch.tensor(self.places.allowed(self.side)[::step, ::step])] = -torch.inf
        boxes: list[Box] = []
        while len(boxes) < count and scores.isfinite().any():
            row, column = divmod(int(scores.argmax()), scores.shape[1])
            scores[max(row - reach, 0) : row + reach + 1, max(column - reach, 0) : column + reach + 1] = -torch.inf
            if (box := self.nearest(column * step, row * step)) not in boxes:
                boxes.append(box)
        return boxes

    def _snap_start(self, start: float, axis: InputAxis) -> float:
        token_size = self.stride * axis.pixel_size
        first = axis.origin + (math.ceil(self.side / token_size) * token_size - self.side) // 2
        snapped = first + max(round((start - first) / token_size), 0) * token_size
        return min(snapped, axis.origin + axis.size * axis.pixel_size - self.side)

    def _find_allowed(self, left: float, top: float) -> Box:
        places, side = self.places, self.side
        box = Box(
            min(max(round(left), 0), places.width - side), min(max(round(top), 0), places.height - side), side, side
        )
        return places.nearest(box, max(round(self.stride * self.axes[0].pixel_size), 1))


class Ascent:
    """Gradient ascent of the twin's log odds, for one patch at one place."""

    def __init__(self, box: Box, patch: Tensor, aim: Aim = ()) -> None:
        self.box, self.patch, self.aim = box, patch.detach().clone(), aim
        self.best_odds, self.best_patch = -math.inf, self.patch.clone()
        self.span = FIRST_SPAN
        self.rate, self.decay = RATE, 0.0
        self.corrects = False
        """Local gradients miss what the patch does through the other tokens, which for a small one can be most."""
        self._optimiser = torch.optim.Adam([self.patch], betas=BETAS, maximize=True)
        self._prediction: tuple[float, float] | None = None

    def evaluate(self, renderer: PatchRenderer, exact: bool = False) -> Moves:
        """Yields one whole pass and returns its result. Notes the best patch, and adapts the span."""
        result = yield Step(
            "exact" if exact else "smooth" if self.corrects or self.span < TRUSTED_SPAN else "forward",
            renderer,
            self.box,
            self.patch,
            aim=self.aim,
        )
        if result.odds > self.best_odds:
            self.best_odds, self.best_patch = result.odds, self.patch.clone()
        if result.activations is None:
            self.span = 0
        elif self._prediction:
            self._adapt_span(*self._prediction, result.odds)
        self._prediction = None
        return result

    def follow(
        self, whole: StepResult, renderer: PatchRenderer, enough: Callable[[StepResult], bool]
    ) -> Generator[Step, StepResult]:
        """Updates the patch from a whole pass's result: yields local steps, until the span ends or one is `enough`."""
        if self.corrects and self.span:
            return (yield from self._follow_corrected(whole, renderer, enough))
        if whole.gradient is not None:
            self.ascend(whole.gradient)
        for _ in range(self.span):
            result = yield Step("local", renderer, self.box, self.patch, whole.activations, self.aim)
            self._prediction = whole.odds, result.odds
            if enough(result):
                return
            assert result.gradient is not None
            self.ascend(result.gradient)

    def _follow_corrected(
        self, whole: StepResult, renderer: PatchRenderer, enough: Callable[[StepResult], bool]
    ) -> Generator[Step, StepResult]:
        missed = None
        for _ in range(CORRECTED_SPAN):
            result = yield Step("local", renderer, self.box, self.patch, whole.activations, self.aim)
            assert whole.gradient is not None and result.gradient is not None
            missed = whole.gradient - result.gradient if missed is None else missed
            self.ascend(result.gradient + missed)
            if enough(result):
                return

    def return_to_best(self) -> None:
        self.patch.copy_(self.best_patch)
        self.drop_prediction()

    def drop_prediction(self) -> None:
        """For when the next whole pass is of another patch or image than the last local step."""
        self._prediction = None

    def ascend(self, gradient: Tensor) -> None:
        self._optimiser.param_groups[0]["lr"] = self.rate
        self.patch += self.rate * self.decay * (MIDDLE_GRAY - self.patch)
        self.patch.grad = gradient
        self._optimiser.step()
        self.patch.clamp_(0, 1)

    def _adapt_span(self, before: float, predicted: float, reached: float) -> None:
        gain, missed = max(predicted - before, 0), predicted - reached
        if missed < max((1 - GROW_ABOVE) * gain, NOISE):
            self.span = min(self.span * 2, LONGEST_SPAN)
        elif missed > max((1 - SHRINK_BELOW) * gain, 2 * NOISE):
            self.span = max(self.span // 2, 1)


def cosine_rate(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
