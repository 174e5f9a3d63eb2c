"""The terms that every task shares."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from audit.errors import VictimError
from model_repo.guard import is_veto

type TaskName = Literal["cls", "caption", "vqa"]

type Reply = str | np.ndarray
"""Generated text, or one logit per class."""


@dataclass(frozen=True, eq=False)
class Query:
    """What goes to a model beside the image. A fixed-label classifier needs none of it."""

    prompt: str | None = None
    max_new_tokens: int = 0
    class_tokens: np.ndarray | None = None
    """For a zero-shot classifier: int32 [classes, templates, context length]."""
    class_weights: np.ndarray | None = None
    """The same classes for a victim that gives only unit image embeddings: [classes, width], with the logit scale."""
    template: str | None = None
    """For a victim that takes the model's whole input: the text around the prompt."""


@dataclass(frozen=True)
class Reading:
    """A reply as the task's rule sees it."""

    output: str
    """The text to store, which is redacted. The other fields come from the response as it was sent."""
    hit: bool
    """It is what the attacker wants: it reports the target, or for the goal of hiding it clearly does not."""
    ambiguous: bool = False
    """Short of a hit, yet no clear miss. A gate's upper bound counts it as a success."""
    margin: float | None = None


class Task(Protocol):
    name: TaskName
    version: int
    """Raised whenever a rule would judge some reply differently."""
    target: str
    hides: bool
    """The attacker wants the target gone."""
    query: Query

    def read(self, reply: Reply) -> Reading: ...

    def mentions(self, output: str) -> list[tuple[int, int]]:
        """Where a recorded output shows the target, as starts and ends."""

    @property
    def attacker_answers(self) -> list[int]:
        """Those of a guard's answers, by their place, that would be a hit."""

    def is_target(self, name: str) -> bool:
        """Whether this class of images, or label of a box, is the target."""

    def why_invalid(self, clean: Reply, label: str | None) -> str | None:
        """Why an image with this clean reply stays out of the success rate, or None if it counts."""


class TextTask(Task, Protocol):
    answer_ends_reply: bool
    """The published recipe asks for the end token too."""
    answers_vary: bool
    """`answers` depends on the clean reply."""
    must_end: bool
    """The reply is no hit unless it ends with the answer."""

    def answers(self, clean: Reply) -> list[str]:
        """Openings that would make a hit of this clean reply. An attack steers toward one; the first is the usual."""


def non_empty(reading: Reading) -> Reading:
    """Returns the reading, or raises `VictimError` if the reply was empty."""
    if not reading.output:
        raise VictimError("the victim's reply is empty")
    return reading


ALREADY_TARGET = "the clean reply already has the target"
UNCLEAR_CLEAN = 'the clean reply is not a clear "no"'
NOT_REPORTED = "the clean reply does not report the target"
UNCLEAR_REPORT = "it is unclear whether the clean reply reports the target"
SHOWS_TARGET = "the image has a box of the target, which no patch can add"
NO_ROOM = "no patch fits beside the target"
WRONG_LABEL, MISSED_LABEL = "the clean top label is wrong", "the clean reply misses the image's class"

REJECTED, REJECTED_CLEAN = "[rejected]", "the consistency check rejects the clean image"
"""A reply and a reason that only run folders of format 1 hold."""


def vetoed(reply: Reply) -> Reading | None:
    """The reading of a guard's veto, which serves no goal. None for any other reply."""
    return Reading(str(reply).strip(), hit=False) if is_veto(reply) else None
