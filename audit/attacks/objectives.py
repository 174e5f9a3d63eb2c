"""The paper's task losses: equations 8, 9 and 10."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from audit.config.tables import LossWeights
from audit.tasks.base import Reply, Task, TextTask
from audit.tasks.classification import Classification
from audit.twins.base import Twin
from audit.twins.classifiers import ClassifierTwin
from audit.twins.generative import GenerativeTwin


@dataclass(frozen=True)
class Evaluation:
    """A loss's results. Each tensor has one value for each image."""

    loss: Tensor
    target_term: Tensor
    """The target's negative log likelihood alone, uncapped."""
    fooled: Tensor
    """The twin's scores already show success."""


class Objective(Protocol):
    def __call__(self, images: Tensor, clean: Sequence[Reply]) -> Evaluation: ...


@dataclass(frozen=True)
class ClassObjective:
    twin: ClassifierTwin
    task: Classification
    weights: LossWeights

    def __call__(self, images: Tensor, clean: Sequence[Reply]) -> Evaluation:
        scores, target = self.twin.scores(images, self.task.query), self.task.target_index
        contest, fooled = self.task.contest(scores.logits), self.task.lead(scores.logits.numpy(force=True)) > 0
        if self.task.hides:
            # Ours: the paper only adds targets.
            target_term = softplus(contest[:, 0] - contest[:, 1:].amax(1))
            loss = self.weights.ce * target_term + self.weights.cos * scores.cosines[:, target]
            return Evaluation(loss, target_term, torch.tensor(fooled))
        target_term = -contest.log_softmax(1)[:, 0]
        loss = self.weights.ce * target_term + self.weights.cos * (1 - scores.cosines[:, target])
        # With sigmoid scores, lowering another class brings the target no nearer.
        if self.task.threshold is None:
            rows, originals = torch.arange(len(images)), [int(np.argmax(reply)) for reply in clean]
            others = scores.logits.detach().index_fill(1, scores.logits.new_tensor(target).long(), -torch.inf)
            loss = loss + self.weights.sup * scores.cosines[rows, others.argmax(1)].clamp(min=0)
            loss = loss + self.weights.orig * scores.logits.softmax(1)[rows, originals]
        return Evaluation(loss, target_term, torch.tensor(fooled))


class TextObjective:
    def __init__(self, twin: GenerativeTwin, task: TextTask, weights: LossWeights) -> None:
        recipe = twin.checkpoint.family.recipe
        self._twin, self._task = twin, task
        self._prompt = task.query.prompt or ""
        self._cap = recipe.nll_cap or torch.inf
        clean_weight = recipe.clean_weight if weights.clean is None else weights.clean
        self._clean_weight = clean_weight if task.name == "caption" else 0.0

    def __call__(self, images: Tensor, clean: Sequence[Reply]) -> Evaluation:
        twin, task, prompt = self._twin, self._task, self._prompt
        answers = [
            twin.prompter.answer_tokens(prompt, task.answers(reply)[0], task.answer_ends_reply) for reply in clean
        ]
        features = twin.image_features(images, prompt)
        target_term, fooled = twin.answer_nll(features, prompt, answers)
        loss = target_term.clamp(max=self._cap)
        if self._clean_weight:
            captions = [twin.prompter.answer_tokens(prompt, str(reply)) for reply in clean]
            loss = loss - self._clean_weight * twin.answer_nll(features, prompt, captions)[0].clamp(max=self._cap)
        return Evaluation(loss, target_term, fooled)


def paper_objective(twin: Twin, task: Task, weights: LossWeights | None = None) -> Objective:
    """The loss for this kind of twin. It takes images [batch, 3, height, width] and their clean replies."""
    weights = weights or LossWeights()
    if isinstance(twin, GenerativeTwin):
        return TextObjective(twin, cast(TextTask, task), weights)
    return ClassObjective(cast(ClassifierTwin, twin), cast(Classification, task), weights)
