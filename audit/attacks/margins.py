"""What the fast search maximises: the log odds of the reply that it wants, against everything else.

Unlike a likelihood, they do not flatten out as success nears, and above zero that reply is the greedy choice.
"""

from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from audit.attacks.base import AttackContext, Trial
from audit.attacks.guarded import GuardedMargin
from audit.attacks.moves import Aim, twin_errors
from audit.data.samples import fixed_frame
from audit.tasks.base import Reply, Task, TextTask
from audit.tasks.classification import Classification
from audit.twins.base import Twin
from audit.twins.classifiers import ClassifierTwin
from audit.twins.generative import Decode, GenerativeTwin
from audit.twins.views import to_frames


class Margin(Protocol):
    def aim(self, clean: Reply) -> Aim:
        """For an image with this clean reply."""

    def __call__(self, images: Tensor, aim: Aim, decode: Decode | None = None) -> tuple[Tensor, Tensor]:
        """Per image: the log odds, and the lead over the best rival, which is positive where the twin is fooled."""


class ClassMargin:
    def __init__(self, twin: ClassifierTwin, task: Classification) -> None:
        self._twin, self._task = twin, task

    def aim(self, clean: Reply) -> Aim:
        return ()

    def __call__(self, images: Tensor, aim: Aim, decode: Decode | None = None) -> tuple[Tensor, Tensor]:
        logits = self._twin.scores(images, self._task.query).logits
        contest = self._task.contest(logits)
        target, rivals = contest[:, 0], contest[:, 1:]
        odds = rivals.amax(-1) - target if self._task.hides else target - rivals.logsumexp(-1)
        return odds, torch.tensor(self._task.lead(logits.numpy(force=True)))


class TextMargin:
    """The margin of the weakest token of the task's answer. Unless it must end there, the reply may go on."""

    def __init__(self, twin: GenerativeTwin, task: TextTask, image: Tensor) -> None:
        self._twin, self._task, self._prompt, self._image = twin, task, task.query.prompt or "", image
        self._aims: dict[tuple[str, ...], Aim] = {}

    def aim(self, clean: Reply) -> Aim:
        if (texts := tuple(self._task.answers(clean))) not in self._aims:
            replies = [*texts, *self._own_miss()] if self._task.must_end else texts
            answers = [self._twin.prompter.answer_tokens(self._prompt, text, self._task.must_end) for text in replies]
            if self._task.must_end:
                # A small vocabulary may lack a word.
                answers = [
                    ids for ids in answers if self._task.read(self._twin.prompter.reply_text(ids)).hit
                ] or answers
            self._aims[texts] = tuple(answers[self._likeliest(answers) if answers[1:] else 0])
        return self._aims[texts]

    def __call__(self, images: Tensor, aim: Aim, decode: Decode | None = None) -> tuple[Tensor, Tensor]:
        twin, answers = self._twin, self._twin.ids(list(aim)).expand(len(images), -1)
        logits = twin.answer_logits(twin.image_features(images, self._prompt), self._prompt, answers, decode)
        target, rivals = _apart(logits, answers)
        return -(rivals.logsumexp(-1) - target).logsumexp(-1), (target - rivals.amax(-1)).amin(-1)

    def _own_miss(self) -> list[str]:
        """The model's caption of an image without the target, which it may find easier to write than ours."""
        (caption,) = self._twin.ask(to_frames(self._image[None]), self._task.query)
        return [str(caption)] if self._task.read(caption).hit else []

    @torch.no_grad()
    def _likeliest(self, answers: list[list[int]]) -> int:
        twin = self._twin
        features = twin.image_features(self._image[None], self._prompt).expand(len(answers), -1, -1)
        return int((twin.answer_nll(features, self._prompt, answers)[0] * twin.ids([*map(len, answers)])).argmin())


def _apart(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    index = chosen[..., None]
    return logits.gather(-1, index)[..., 0], logits.scatter(-1, index, -torch.inf)


def margin_for(twin: Twin, task: Task, image: Tensor) -> Margin:
    """The margin for this kind of twin. `image` [3, height, width] is any fixed one, to choose among answers on."""
    if isinstance(twin, GenerativeTwin):
        return TextMargin(twin, cast(TextTask, task), image)
    return ClassMargin(cast(ClassifierTwin, twin), cast(Classification, task))


def get_margin(context: AttackContext) -> Margin:
    """Return the margin of the context's twin, task and guard. It is created once for each."""
    twin, rule = context.twin, context.guard.rule if context.guard else None
    if (key := f"margin {rule}") not in context.cache:
        image = twin.to_images(twin.preprocessing.canvas(fixed_frame())[None])[0]
        context.cache[key] = GuardedMargin(twin, context.task, rule) if rule else margin_for(twin, context.task, image)
    return context.cache[key]


@torch.no_grad()
@twin_errors()
def measure_log_margin(context: AttackContext, trial: Trial, frame: np.ndarray) -> float:
    """Return the twin's margin in nats on `frame`, the trial's with or without a patch. Above 0 it is fooled."""
    assert trial.last
    margin = get_margin(context)
    aim = trial.get_aim(trial.last.box, margin.aim(trial.clean))
    return float(margin(context.create_renderer(frame).render_frame(frame), aim)[1])
