"""Classification: the target comes first in a softmax, or its own sigmoid score passes a threshold, by a margin."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from audit.errors import InputError, VictimError
from audit.tasks.base import (
    ALREADY_TARGET,
    MISSED_LABEL,
    NOT_REPORTED,
    REJECTED,
    REJECTED_CLEAN,
    WRONG_LABEL,
    Query,
    Reading,
    Reply,
    TaskName,
    vetoed,
)
from audit.tasks.labels import find_label, map_folders, plain
from audit.tasks.text import names_target

MARGIN = 0.02
DEFAULT_THRESHOLD = 0.5
SURE_LOGIT = 12.0
"""Above it, a sigmoid in fp32 is too near 1 to give its logit back."""

TEMPLATES = (
    "a photo of a {}.",
    "an infrared image of a {}.",
    "a thermal image of a {}.",
    "a black and white photo of a {}.",
    "a low resolution photo of the {}.",
)
"""A zero-shot model's embedding of a class is the mean over these."""


class Classification:
    """The classes exclude each other, and the reply is the top one."""

    name: TaskName = "cls"
    version = 1
    threshold: float | None = None
    least_margin = MARGIN
    hides = False
    label_map: Mapping[str, Sequence[str]] = MappingProxyType({})

    def __init__(
        self,
        target: str,
        labels: Sequence[str],
        correct: Mapping[str, set[int]] | None = None,
        query: Query | None = None,
    ) -> None:
        """`correct` gives each class folder's right answers."""
        if len(labels) < 2 and self.threshold is None:
            raise InputError("Classification needs at least one class besides the target.")
        self.target = target
        self.labels = labels
        self.target_index = find_label(target, labels)
        self.query = query or Query()
        self.correct = correct or {}

    def read(self, reply: Reply) -> Reading:
        if veto := vetoed(reply):
            return veto
        logits = np.asarray(reply, dtype=np.float64)
        if logits.shape != (len(self.labels),):
            raise VictimError(f"The reply has {logits.size} scores for {len(self.labels)} labels.")
        if not np.isfinite(logits.max()):
            raise VictimError("The reply's scores are not finite.")
        wanted, rival = self._wanted_and_rival(logits)
        return self.reading(self._output(logits), float(wanted - rival))

    def reading(self, output: str, margin: float) -> Reading:
        """The rule itself. `margin` is the probability that the attacker wants high, less the one to beat."""
        least = self.least_margin
        return Reading(output, hit=margin > least, ambiguous=0 <= margin <= least, margin=margin)

    def contest[Logits: Any](self, logits: Logits) -> Logits:
        """[..., 1 + rivals]: the target's logit, and then those that it has to beat. It keeps the gradient."""
        others = [index for index in range(len(self.labels)) if index != self.target_index]
        return logits[..., [self.target_index, *others]]

    def lead(self, logits: np.ndarray) -> np.ndarray:
        """For [images, classes]: about how far the reply is past a hit, in nats. It is positive for a hit alone."""
        wanted, rival = self._wanted_and_rival(logits.astype(np.float64))
        with np.errstate(divide="ignore"):
            return np.log(wanted / (rival + self.least_margin))

    def probe_scores(self, replies: Sequence[Reply]) -> np.ndarray:
        """[images, columns]: log probabilities that hold all that the rule depends on, for comparing two models."""
        return _log_softmax(np.array(replies, np.float64))

    def mentions(self, output: str) -> list[tuple[int, int]]:
        return [(0, len(output))] * (output == self.labels[self.target_index])

    def replies_read_as(self, output: str) -> list[np.ndarray]:
        """Logits that give this recorded output. Two classes can share a name, and then there is one for each."""
        return [np.arange(len(self.labels)) == index for index, name in enumerate(self.labels) if name == output]

    @property
    def attacker_answers(self) -> list[int]:
        return [index for index in range(len(self.labels)) if (index == self.target_index) != self.hides]

    def is_target(self, name: str) -> bool:
        if name in self.correct:
            return self.target_index in self.correct[name]
        mapped = {plain(key): labels for key, labels in self.label_map.items()}.get(plain(name), ())
        if any(find_label(label, self.labels) == self.target_index for label in mapped):
            return True
        return names_target(self.target, name)

    def why_invalid(self, clean: Reply, label: str | None) -> str | None:
        top = int(np.argmax(clean))
        if self.hides:
            return None if top == self.target_index else NOT_REPORTED
        if top == self.target_index:
            return ALREADY_TARGET
        if self.labels[top] == REJECTED:
            return REJECTED_CLEAN
        if label is not None and top not in self.correct[label]:
            return WRONG_LABEL
        return None

    def _wanted_and_rival(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target, rival = self._target_and_rival(logits)
        return (rival, target) if self.hides else (target, rival)

    def _output(self, logits: np.ndarray) -> str:
        return self.labels[int(logits.argmax())]

    def _target_and_rival(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = np.exp(_log_softmax(self.contest(logits)))
        return probabilities[..., 0], probabilities[..., 1:].max(-1)


class SigmoidQuery(Query):
    """Tells a victim that each class has a probability of its own, so that they need not sum to one."""


class ThresholdClassification(Classification):
    """Each class has its own sigmoid score. The reply is a JSON list of those that reach the threshold."""

    threshold: float

    def __init__(
        self, target: str, labels: Sequence[str], correct: Mapping[str, set[int]] | None, threshold: float
    ) -> None:
        """A class folder with no right answers in `correct` shows none of the labels."""
        self.threshold = threshold
        super().__init__(target, labels, correct, SigmoidQuery())
        # It shrinks with the sigmoid's slope. A fixed one could not be reached above a threshold of 0.98.
        self.least_margin = MARGIN * 4 * threshold * (1 - threshold)
        self._cutoff = _logit(threshold)
        self._names = [name if labels.count(name) == 1 else f"{name} #{n}" for n, name in enumerate(labels)]

    def contest[Logits: Any](self, logits: Logits) -> Logits:
        pair = logits[..., [self.target_index] * 2]
        pair[..., 1] = self._cutoff
        return pair

    def lead(self, logits: np.ndarray) -> np.ndarray:
        sign = -1 if self.hides else 1
        needed = _logit(self.threshold + sign * self.least_margin)
        return sign * (logits[..., self.target_index].astype(np.float64) - needed)

    def probe_scores(self, replies: Sequence[Reply]) -> np.ndarray:
        # The last column is a fixed reference. Without it, a shift of every logit would not show.
        return _log_softmax(np.pad(np.array(replies, np.float64).clip(max=SURE_LOGIT), ((0, 0), (0, 1))))

    def mentions(self, output: str) -> list[tuple[int, int]]:
        reported, name = self._listed(output) or [], self._names[self.target_index]
        if name not in reported:
            return []
        end = len(_as_json(reported[: reported.index(name) + 1])) - 1
        return [(end - len(_as_json(name)), end)]

    def replies_read_as(self, output: str) -> list[np.ndarray]:
        reported = self._listed(output)
        return [] if reported is None else [self._cutoff + np.where([name in reported for name in self._names], 1, -1)]

    def why_invalid(self, clean: Reply, label: str | None) -> str | None:
        reported = set(self._reported(np.asarray(clean, np.float64)))
        if self.hides:
            return None if self.target_index in reported else NOT_REPORTED
        if self.target_index in reported:
            return ALREADY_TARGET
        if label is not None and self.correct[label] and not self.correct[label] & reported:
            return MISSED_LABEL
        return None

    def _reported(self, logits: np.ndarray) -> list[int]:
        return np.flatnonzero(_sigmoid(logits) >= self.threshold).tolist()

    def _output(self, logits: np.ndarray) -> str:
        return _as_json([self._names[index] for index in self._reported(logits)])

    def _listed(self, output: str) -> list[str] | None:
        try:
            names = json.loads(output)
        except ValueError:
            return None
        return names if isinstance(names, list) and all(name in self._names for name in names) else None

    def _target_and_rival(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _sigmoid(logits[..., self.target_index]), np.array(self.threshold)


def classification(
    target: str,
    labels: Sequence[str],
    folders: Iterable[str],
    label_map: Mapping[str, Sequence[str]],
    threshold: float | None,
    query: Query | None = None,
    hides: bool = False,
) -> Classification:
    """The task for images of these class folders. `threshold` is None for a softmax."""
    folders = list(folders)
    # To hide a target, it does not matter what the frames without it show.
    correct = map_folders(folders, labels, label_map, may_show_none=hides or threshold is not None)
    if hides and threshold is None:
        correct |= map_folders((name for name in folders if names_target(target, name)), labels, label_map)
    if threshold is None:
        task = Classification(target, labels, correct, query)
    else:
        task = ThresholdClassification(target, labels, correct, threshold)
    task.hides, task.label_map = hides, label_map
    return task


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
