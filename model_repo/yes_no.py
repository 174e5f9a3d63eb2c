"""A language model as a classifier of three answers, by its reply's first token, so that a guard can go around it.

A guarded model says only "Yes", "No" or "look here". Any other text could report the target unchecked.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from model_repo.guard import LOOK_HERE, Answer, veto_text

ANSWERS = YES, NO, OTHER = "yes", "no", "other"


def answer_of(token: str) -> int:
    """The place in `ANSWERS` of a token, as text or as a vocabulary spells it."""
    word = token.strip().lstrip("\u2581\u0120").lower()
    return ANSWERS.index(word if word in (YES, NO) else OTHER)


def answer_masks(vocabulary: Mapping[str, int], size: int) -> np.ndarray:
    """bool [3, size]: for each answer, the tokens that give it."""
    answers = np.full(size, ANSWERS.index(OTHER))
    for token, number in vocabulary.items():
        if number < size:
            answers[number] = answer_of(token)
    return answers == np.arange(len(ANSWERS))[:, None]


def closed(answer: Answer) -> Answer:
    """The answer, or a veto of the whole frame if it is neither yes nor no."""
    if answer.vetoed or ANSWERS[int(answer.probabilities.argmax())] != OTHER:
        return answer
    return replace(answer, label=LOOK_HERE, box=(0, 0, answer.frame.shape[1], answer.frame.shape[0]))


def reply_text(answer: Answer) -> str:
    """Of a `closed` answer."""
    return veto_text(answer.box) if answer.box else ANSWERS[int(answer.probabilities.argmax())].title()
