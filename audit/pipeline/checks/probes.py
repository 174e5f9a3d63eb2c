"""Fixed images that twin and victim are both asked about, and the measures that compare the replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import cast

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from audit.data.samples import check_frames
from audit.files import json_digest
from audit.results.records import Check
from audit.tasks.base import Query, Task
from audit.tasks.classification import Classification
from audit.tasks.text import Caption
from audit.tasks.words import split_words
from audit.victims.base import Completion, Victim
from model_repo.preprocessing import Preprocessing

OPEN_TOKENS, TASK_TOKENS = 24, 8
SPREAD_FLOOR = 0.1
"""Scores that barely vary would make any rounding look large."""
_UNDERFLOW, _RESOLVED = -60.0, -14.0
MOST_DISTANCE, MOST_CLASS_DISTANCE = 0.15, 0.5


@dataclass(frozen=True)
class ProbeRound:
    scores: np.ndarray | None
    """[probes, classes] log probabilities, or [probes, 1] likelihoods of a phrase."""
    completions: list[Completion] = field(default_factory=list)
    """For each of `Prober.text_queries`, and for each probe."""

    @property
    def texts(self) -> list[str]:
        return [completion.text for completion in self.completions]

    @property
    def openings(self) -> np.ndarray | None:
        """[texts, 2]: the log probabilities of each text's two likeliest first tokens, if the victim gives them.

        They stay put when noise tips a near tie, and with it the rest of the text.
        """
        if not self.completions or not all(completion.tokens for completion in self.completions):
            return None
        listed = [[value for _, value in completion.tokens[0].likeliest] for completion in self.completions]
        return np.array([[*values, _RESOLVED][:2] for values in listed]).clip(min=_RESOLVED)


class Prober:
    def __init__(self, victim: Victim, task: Task, preprocessing: Preprocessing, open_prompt: str | None) -> None:
        self.victim, self.task = victim, task
        self.phrase = task.target
        """The text whose likelihood a generative victim scores."""
        self.is_guarded = False
        self.frames = frames = check_frames()
        self.canvases = [preprocessing.canvas(frame) for frame in frames]
        # Some go as the attack sends them, and some as a camera would, to test the server's own resizing.
        self._sent = self.canvases[:2] + (frames if victim.resizes else self.canvases)[2:]
        self.open_query = Query(
            Caption(task.target, open_prompt).query.prompt, OPEN_TOKENS, template=task.query.template
        )

    @property
    def text_queries(self) -> list[Query]:
        """What a generative victim is asked. Unless it scores a phrase, an open-ended caption comes first."""
        query = self.task.query
        own = Query(query.prompt, min(query.max_new_tokens, TASK_TOKENS), template=query.template)
        if self.victim.tells_likelihoods:
            return [own]
        return [self.open_query] if query.prompt == self.open_query.prompt else [self.open_query, own]

    def fingerprint(self) -> str:
        """What the victim now says of its version, and of its guard if it was found to have one."""
        report = self.victim.guard_report(self.canvases[1], self.task.query) if self.is_guarded else None
        return self.victim.fingerprint() + (f" {json_digest(vars(report.rule))[:16]}" if report else "")

    def ask_victim(self) -> ProbeRound:
        victim, query = self.victim, self.task.query
        if query.prompt is None:
            ask = victim.unguarded if victim.guards_scores else victim.ask
            replies = [ask(image[None], query)[0] for image in self._sent]
            return ProbeRound(cast(Classification, self.task).probe_scores(replies), [])
        scores, by_image = [], []
        # Image by image, because a server may keep only the last one encoded.
        for image in self._sent:
            if victim.tells_likelihoods:
                scores.append(victim.phrase_nll(image[None], str(self.open_query.prompt), self.phrase))
            by_image.append([victim.complete(image, asked) for asked in self.text_queries])
        completions = [each for replies in zip(*by_image, strict=True) for each in replies]
        return ProbeRound(np.stack(scores) if scores else None, completions)


def comparable(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Both sets of scores [probes, classes], centred on each probe and clipped where one side rounds to zero."""
    if first.shape[1] == 1:
        return [first, second]
    floor = _RESOLVED if min(first.min(), second.min()) < _UNDERFLOW else -np.inf
    clipped = [scores.clip(min=floor) for scores in (first, second)]
    return [scores - scores.mean(1, keepdims=True) for scores in clipped]


def spread(scores: np.ndarray) -> float:
    """How far the scores move from one probe to another."""
    return float(np.sqrt(comparable(scores, scores)[0].var(0).mean()))


def distances(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each class, the root mean square difference over the probes, as a share of the reference's spread."""
    scores, reference = comparable(scores, reference)
    return np.sqrt(((scores - reference) ** 2).mean(0)) / max(spread(reference), SPREAD_FLOOR)


def distance(scores: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt((distances(scores, reference) ** 2).mean()))


def likeness(first: str, second: str) -> float:
    """How alike two replies are, from 0 to 1, by their common start. Noise can tip a near tie late in a reply."""
    words = split_words(first), split_words(second)
    common = len(list(takewhile(bool, map(eq, *words))))
    return 1.0 if words[0] == words[1] else common / max(*map(len, words), TASK_TOKENS)


def close(scores: np.ndarray, expected: np.ndarray) -> bool:
    return distance(scores, expected) <= MOST_DISTANCE and distances(scores, expected).max() <= MOST_CLASS_DISTANCE


def swapped_labels(scores: np.ndarray, expected: np.ndarray, labels: Sequence[str]) -> list[Check]:
    """A failed check if only another order of the classes makes the scores agree, and otherwise none."""
    if close(scores, expected) or not np.isfinite(expected).all():
        return []
    served, ours = comparable(scores, expected)
    _, order = linear_sum_assignment(cdist(ours.T, served.T, "sqeuclidean"))
    if not close(scores[:, order], expected):
        return []
    worst = int(distances(scores, expected)[: len(labels)].argmax())
    detail = f"Its classes are in another order: {labels[worst]!r} seems to be at {order[worst]}, not {worst}."
    return [Check.of("labels", False, detail, "List the served order as `labels` under [tensors].", True)]
