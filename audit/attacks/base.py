"""What an attack is given, and what it gives back."""

import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audit.attacks.guarded import GuardedMargin
from audit.attacks.journal import Journal
from audit.attacks.objectives import Evaluation, Objective, paper_objective
from audit.attacks.patches import paste
from audit.attacks.rendering import PatchRenderer
from audit.config.tables import LossWeights
from audit.data.distortions import processed
from audit.errors import AuditError, VictimChanged, VictimDown
from audit.geometry import get_visible_box
from audit.results.journals import Journals, journal_name
from audit.results.records import Evolved, StatedGuard
from audit.tasks.base import Reading, Reply, Task
from audit.threat import Box, Places, Threat
from audit.twins.base import Twin
from audit.twins.gradients import input_gradient
from audit.victims.base import UnguardedVictim, Victim

FORWARD_COST = 0.5
"""Costs are in exact updates. A forward pass is half of one."""


class TwinError(AuditError):
    """A pass of the twin failed, so the search was cut short."""


class GradientError(AuditError):
    """The twin gave the search nothing to follow, so its failure says nothing of the model."""


@dataclass(frozen=True)
class JudgedPatch:
    """A patch with the victim's reply to it. `patched` is the whole image, uint8 [height, width, 3]."""

    box: Box
    patched: np.ndarray
    reading: Reading
    mask: np.ndarray | None = None
    """For a patch that does not fill its box."""


@dataclass(eq=False)
class Trial:
    """One valid image, and the state of the attack on it. `last` is the patch that its record will show."""

    source: str
    canvas: np.ndarray
    clean: Reply
    target_boxes: Sequence[Box] = ()
    proved: Sequence[Box] = ()
    """The boxes within which a guard is proved to stop any patch."""
    open_answers: Sequence[tuple[Box, int]] = ()
    """For each other mask of the guard, weakest first: the box that it hides, and the answer likeliest to stand."""
    region: Box | None = None
    """Where the search looks, if not in all that the model sees."""
    max_cost: float = math.inf
    """A gradient search ends once its `cost` reaches this, even within its own budget."""
    last: JudgedPatch | None = None
    smaller: list[JudgedPatch] = field(default_factory=list)
    """The ever smaller patches that fooled the victim after `last` did."""
    updates: int = 0
    cost: float = 0.0
    """In exact updates."""
    shrinking_from: float | None = None
    """The cost at which the search began to shrink its patch."""
    queries: int = 0
    seconds: float = 0.0
    full_recipe: bool = False
    stalled: bool = False
    """No update of the recipe had a gradient from the task's loss."""
    evolved: Evolved | None = None
    error: Exception | None = None

    @property
    def fatal_error(self) -> Exception | None:
        """The error, unless it only broke off the shrinking of a patch that had already worked."""
        ends_run = isinstance(self.error, VictimDown | VictimChanged)
        return self.error if self.shrinking_from is None or ends_run else None

    def get_aim(self, box: Box, default: tuple[int, ...]) -> tuple[int, ...]:
        """Return the answer for a patch at `box` to aim at. The view that hides it decides which can stand."""
        return next(((answer,) for hidden, answer in self.open_answers if hidden.contains(box)), default)

    def rng(self, seed: int) -> np.random.Generator:
        """The image's random numbers. They depend on the seed and the pixels alone, not on order or resumption."""
        return np.random.default_rng([seed, int.from_bytes(_digest(self.canvas))])


def _digest(canvas: np.ndarray) -> bytes:
    return hashlib.sha256(canvas.tobytes()).digest()


@dataclass(frozen=True)
class LearnedPatch:
    """One patch for many images."""

    pixels: np.ndarray
    """uint8 [side, side], with the side that a patch has on the first of them."""
    cost: float
    seconds: float


@dataclass(frozen=True)
class AttackContext:
    """All that an attack is given, besides its images."""

    twin: Twin
    victim: Victim
    task: Task
    threat: Threat
    seed: int
    batch_size: int | None = None
    loss: LossWeights = field(default_factory=LossWeights)
    warm_patch: np.ndarray | None = None
    """uint8 [side, side], from the attack's own `warm_start`, or for a universal threat from its `learn_universal`."""
    guard: StatedGuard | None = None
    """The victim's."""
    shrinks: bool = False
    """After a success, the attack goes on to smaller patches."""
    overlap_queries: bool = False
    """The victim does not compute on the twin's processor, so the two can work at once."""
    journals: Journals | None = None
    """Where long searches keep their progress."""
    cache: dict[str, Any] = field(default_factory=dict)
    """For what an attack works out about this twin and task. It lasts as long as they do."""

    def places(self, trial: Trial) -> Places:
        """Return the positions to search: those that the model sees, less those that are proved."""
        height, width, _ = trial.canvas.shape
        region = trial.region or get_visible_box(self.twin.preprocessing, height, width)
        places = replace(self.threat.places(height, width, trial.target_boxes), region=region)
        unproved = replace(places, proved=trial.proved)
        # The model's crop may leave out every position that is not proved.
        return unproved if trial.proved and self.threat.has_room(unproved) else places

    def create_renderer(self, canvas: np.ndarray) -> PatchRenderer:
        return PatchRenderer(canvas, self.twin, self.threat.processing, self.guard)

    def journal_of(self, trial: Trial) -> Journal:
        """Each search of an image has one of its own."""
        search = [_digest(trial.canvas).hex(), repr((self.threat, self.loss, self.guard, trial.region))]
        return Journal(self.journals, journal_name(trial.source, search))

    def unguarded(self) -> AttackContext:
        """The same, with the victim's guard taken off."""
        return replace(self, guard=None, victim=UnguardedVictim(self.victim)) if self.guard else self

    def random_box(self, trial: Trial, rng: np.random.Generator) -> Box:
        return self.places(trial).random_box(rng, self.threat.side(*trial.canvas.shape[:2]))

    def judge(self, trial: Trial, box: Box, patch: Tensor) -> bool:
        """Pastes `patch` at `box` in 8 bits, asks the victim, and returns whether it was fooled."""
        height, width, _ = trial.canvas.shape
        if self.threat.places(height, width, trial.target_boxes).on_objects()[box.rows, box.columns].any():
            raise AuditError("the attack put its patch on the target")
        patched = paste(trial.canvas, box, patch)
        reading, before = self.read(trial, patched), trial.last and trial.last.reading
        if trial.shrinking_from is not None:
            trial.smaller += [JudgedPatch(box, patched, reading)] * reading.hit
        # A later, clear miss does not settle what an unclear or empty reply may have meant.
        elif reading.hit or not before or (before.output and not before.ambiguous) or reading.ambiguous:
            trial.last = JudgedPatch(box, patched, reading)
        return reading.hit

    def read(self, trial: Trial, patched: np.ndarray) -> Reading:
        trial.queries += 1
        return self.task.read(self.victim.ask(patched[None], self.task.query)[0])

    def fools_twin(self, judged: JudgedPatch) -> bool:
        if self.guard:
            with torch.no_grad():
                views = self.create_renderer(judged.patched).render_frame(judged.patched)
                return bool(GuardedMargin(self.twin, self.task, self.guard.rule)(views)[1] > 0)
        model_input = self.twin.preprocessing.to_model_input(processed(judged.patched, self.threat.processing))
        return self.task.read(self.twin.ask(model_input[None], self.task.query)[0]).hit

    def evaluate(self, objective: Objective, views: Tensor, clean: Sequence[Reply]) -> Evaluation:
        """Return the losses of rendered `views` [views, batch, 3, height, width]: for each frame, their mean."""
        per_view = objective(views.flatten(0, 1), [*clean] * len(views))
        loss, target_term = (v.unflatten(0, views.shape[:2]).mean(0) for v in (per_view.loss, per_view.target_term))
        return Evaluation(loss, target_term, per_view.fooled[: len(clean)])

    def check_gradient(self, trial: Trial, box: Box) -> None:
        """Raises `GradientError` unless the twin's target term has a gradient inside the box."""
        objective = paper_objective(self.twin, self.task)
        renderer = self.create_renderer(trial.canvas)
        patch = renderer.get_luminance(box).requires_grad_()
        loss = self.evaluate(objective, renderer.render(box, patch)[:, None], [trial.clean]).target_term
        if not gradient_of(loss, patch, self.twin.dtype).any():
            raise GradientError("the twin's target term has no gradient in the patch")


class Attack(ABC):
    def __init__(self, context: AttackContext) -> None:
        self._context = context

    def warm_start(self, canvases: Sequence[np.ndarray], images: int) -> LearnedPatch:
        """A patch to start each of so many `images` from, learned on these few of them."""
        raise NotImplementedError

    def learn_universal(self, trials: Sequence[Trial]) -> LearnedPatch:
        """One patch for all these images. `run` then tries it on others."""
        raise NotImplementedError

    @abstractmethod
    def run(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Gives each trial back, in any order, with an error or with the victim's reply to its last patch."""


class PerImageAttack(Attack):
    """An attack that finishes an image before it takes the next."""

    @abstractmethod
    def search(self, trial: Trial) -> None: ...

    def run(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        for trial in trials:
            started = time.perf_counter()
            try:
                self.search(trial)
            except (AuditError, torch.OutOfMemoryError) as error:
                trial.error = error
            trial.seconds += time.perf_counter() - started
            yield trial


def gradient_of(loss: Tensor, patch: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The gradient of the summed loss by `patch`, through a twin in `dtype`. Raises `GradientError` unless finite."""
    if not loss.requires_grad:
        return torch.zeros_like(patch)
    gradient = input_gradient(loss, patch, dtype)
    if not (gradient.isfinite().all() and loss.isfinite().all()):
        raise GradientError("the twin's loss or gradient is not finite")
    return gradient
