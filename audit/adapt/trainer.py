"""The training loop with its patch-aware augmentation, and the accuracy on held-out images."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import get_cosine_schedule_with_warmup

from audit.adapt.objectives import TrainingObjective
from audit.adapt.progress import Progress
from audit.attacks.base import gradient_of
from audit.attacks.patches import render
from audit.config.training import AdaptSettings
from audit.data.dataset import Item
from audit.errors import AuditError
from audit.results.statistics import design_effect, wilson
from audit.results.training import Accuracy
from audit.threat import Box, Threat
from audit.twins.base import Twin
from model_repo.guard import CLASS_THRESHOLD, GuardRule

PATCHED_SHARE = 0.5
KEPT_PATCHES = 16
"""Each carries on from where it last stopped, so a few steps per use add up to a strong patch."""
STEPS, STEP_SIZE = 3, 0.1
RESTART_SHARE = 0.05
WARM_UP_SHARE = 0.1
LARGEST_GRADIENT = 1.0
REPORTS_PER_EPOCH = 5


class PatchAugmentation:
    """Puts patches on training images, and keeps them up to date against the model in training."""

    def __init__(self, threat: Threat, rng: np.random.Generator, dtype: torch.dtype = torch.float32) -> None:
        self._threat, self._rng, self._dtype = threat, rng, dtype
        self.kept: dict[int, Tensor] = {}

    def __call__(self, images: Tensor, loss: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
        """The images, about half of them patched. `loss` takes some of the images, and their rows."""
        rows = [row for row in range(len(images)) if self._rng.random() < PATCHED_SHARE]
        if not rows:
            return images
        boxes = [self._threat.random_box(self._rng, *images.shape[2:]) for _ in rows]
        slots = self._rng.integers(KEPT_PATCHES, size=len(rows)).tolist()
        patches = torch.stack([self._start(slot, boxes[0].width).to(images.device) for slot in slots])

        def rendered(patches: Tensor) -> Tensor:
            return torch.stack([render(images[r], box, p) for r, box, p in zip(rows, boxes, patches, strict=True)])

        for _ in range(STEPS):
            gradient = gradient_of(loss(rendered(patches.requires_grad_()), rows), patches, self._dtype)
            patches = (patches.detach() + STEP_SIZE * gradient.sign()).clamp(0, 1)
        self.kept.update(zip(slots, patches, strict=True))
        return images.index_copy(0, torch.tensor(rows, device=images.device), rendered(patches))

    def _start(self, slot: int, side: int) -> Tensor:
        if slot not in self.kept or self._rng.random() < RESTART_SHARE:
            return torch.tensor(self._rng.random((side, side)), dtype=torch.float32)
        return interpolate(self.kept[slot][None, None], (side, side))[0, 0]


def images_of(twin: Twin, frames: Sequence[np.ndarray]) -> Tensor:
    return twin.to_images(np.stack([twin.preprocessing.canvas(frame) for frame in frames]))


@torch.no_grad()
def accuracy(
    twin: Twin, objective: TrainingObjective, items: Sequence[Item], progress: Progress, name: str
) -> Accuracy:
    """`name` tells this measurement from the other in the progress."""
    right = sum(progress.results(name, lambda item: objective.is_right(images_of(twin, [item.read()[0]]), item), items))
    effect = design_effect(item.group for item in items)
    low, high = wilson(right / effect, len(items) / effect)
    return Accuracy(right=right, total=len(items), low=low, high=high)


class Trainer:
    def __init__(
        self, twin: Twin, objective: TrainingObjective, items: Sequence[Item], settings: AdaptSettings
    ) -> None:
        self._twin, self._objective, self._items, self._settings = twin, objective, items, settings
        # Two streams, so that a hardened adapter meets its images in the same order as a plain one.
        self._order, self._rng = np.random.default_rng(settings.seed).spawn(2)
        self._losses: list[list[float]] = [[] for _ in range(settings.epochs)]
        area = settings.patch_area
        self._patching = PatchAugmentation(Threat(area), self._rng, twin.dtype) if area else None
        self._weights = [weight for weight in twin.model.parameters() if weight.requires_grad]
        self.learning_rate = settings.learning_rate or objective.learning_rate
        self._optimiser = torch.optim.AdamW(self._weights, self.learning_rate, fused=True)
        self._batches = math.ceil(len(items) / settings.batch_size)
        steps = settings.epochs * self._batches
        self._schedule = get_cosine_schedule_with_warmup(self._optimiser, int(WARM_UP_SHARE * steps), steps)
        self._scaler = torch.amp.GradScaler(twin.device.type, enabled=twin.dtype == torch.float16)

    def train(self, progress: Progress, say: Callable[[str], None]) -> list[float]:
        """Trains from where `progress` stands, and gives each epoch's mean loss."""
        if "trainer" in progress.state:
            self._restore(progress.state["trainer"])
            say(f"Resuming after {sum(map(len, self._losses))} of {len(self._losses) * self._batches} batches.")
        for epoch, losses in enumerate(self._losses, 1):
            for batch in np.array_split(self._order.permutation(len(self._items)), self._batches)[len(losses) :]:
                losses.append(self._step([self._items[number] for number in batch.tolist()]))
                progress.save_if_due(trainer=self._state)
                if (self._batches - len(losses)) % math.ceil(self._batches / REPORTS_PER_EPOCH) == 0:
                    where = f"Epoch {epoch}/{self._settings.epochs}, batch {len(losses)}/{self._batches}"
                    say(f"{where}: mean loss {np.mean(losses):.3f}.")
        progress.state["trainer"] = self._state()
        return [float(np.mean(losses)) for losses in self._losses]

    @property
    def _stateful(self) -> list[Any]:
        return [self._optimiser, self._schedule, self._scaler]

    def _state(self) -> dict[str, Any]:
        return {
            "weights": [weight.detach() for weight in self._weights],
            "parts": [part.state_dict() for part in self._stateful],
            "rng": self._rng.bit_generator.state,
            "patches": self._patching.kept if self._patching else {},
            "losses": self._losses,
        }

    @torch.no_grad()
    def _restore(self, state: dict[str, Any]) -> None:
        for weight, saved in zip(self._weights, state["weights"], strict=True):
            weight.copy_(saved)
        for part, saved in zip(self._stateful, state["parts"], strict=True):
            part.load_state_dict(saved)
        self._rng.bit_generator.state, self._losses = state["rng"], state["losses"]
        if self._patching:
            self._patching.kept = state["patches"]

    def _step(self, batch: list[Item]) -> float:
        size, total = self._objective.images_at_once or len(batch), 0.0
        for start in range(0, len(batch), size):
            items = batch[start : start + size]
            loss = self._loss(items) * len(items) / len(batch)
            self._scaler.scale(loss).backward()
            total += float(loss.detach())
        if not math.isfinite(total):
            raise AuditError("The training loss is not finite. Lower --learning-rate, or use --precision fp32.")
        self._scaler.unscale_(self._optimiser)
        torch.nn.utils.clip_grad_norm_(self._weights, LARGEST_GRADIENT)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        self._schedule.step()
        return total

    def _loss(self, items: list[Item]) -> Tensor:
        twin = self._twin

        def loss(images: Tensor, rows: Sequence[int]) -> Tensor:
            with torch.autocast(twin.device.type, twin.dtype, enabled=twin.dtype != torch.float32):
                return self._objective.loss(images, [items[row] for row in rows], self._rng)

        frames = [item.read()[0] for item in items]
        if area := self._settings.consistency:
            frames = [self._draw_view(GuardRule(area, CLASS_THRESHOLD), frame) for frame in frames]
        images = images_of(twin, frames)
        return loss(self._patching(images, loss) if self._patching else images, range(len(items)))

    def _draw_view(self, rule: GuardRule, frame: np.ndarray) -> np.ndarray:
        """Return one of the views that a guard with `rule` makes of `frame`, so that its masks come to veto less."""
        masks = [Box(0, 0, 0, 0), *rule.boxes(*frame.shape[:2])]
        return rule.views(frame, [masks[self._rng.integers(len(masks))]])[0]
