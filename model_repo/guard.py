"""The veto rule: an answer stands unless some masked view of the frame gives it a probability under a threshold.

The masks overlap so that one of them hides any square up to the stated area. That view is the same with and without
such a patch. So if every masked view of a clean frame gives an answer less than the threshold, no such patch can make
that answer stand.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

LOOK_HERE = "[look here]"
"""The third answer. A small real object looks like a patch, so a vetoed answer never becomes another one."""

GUARD, UNGUARDED = "guard", "unguarded_logits"
"""A served model's outputs for `Answer.report`, and for the logits of one pass with no guard."""

MASK_GRAY = 128
LARGEST_AREA, MASKS, MOST_MASKS = 0.25, 3, 8
CLASS_THRESHOLD, YES_NO_THRESHOLD = 0.05, 0.5
"""The defaults. docs/mitigations.md has the measurements."""

_LEAST_PROBABILITY, _FAR = 1e-30, 100.0
_VETO = re.compile(r"\[look here(: \d+, \d+, \d+, \d+)?\]")

Box = tuple[int, int, int, int]
"""Left, top, width and height."""


@dataclass(frozen=True)
class GuardRule:
    area: float
    """The largest patch, as a share of the frame."""
    threshold: float
    labels: tuple[int, ...] | None = None
    """The answers that are guarded, by their place among the probabilities. None is all."""
    masks: int = MASKS
    """Along each side."""

    def __post_init__(self) -> None:
        if not 0 < self.area <= LARGEST_AREA:
            raise ValueError(f"The area must be a share above 0 and at most {LARGEST_AREA}, not {self.area}.")
        if not 0 < self.threshold < 1:
            raise ValueError(f"The threshold must be a probability between 0 and 1, not {self.threshold}.")
        if self.masks not in range(2, MOST_MASKS + 1):
            raise ValueError(f"There must be 2 to {MOST_MASKS} masks along a side, not {self.masks}.")
        if self.labels is not None and (not self.labels or min(self.labels) < 0):
            raise ValueError("The labels must be one or more places among the probabilities, from 0.")

    def guards(self, answer: int) -> bool:
        return self.labels is None or answer in self.labels

    def boxes(self, height: int, width: int) -> list[Box]:
        """The masks of a frame of this size, row by row."""
        side = math.ceil(math.sqrt(self.area * height * width))
        rows, columns = (self._bands(min(side, extent), extent) for extent in (height, width))
        return [(left, top, across, down) for top, down in rows for left, across in columns]

    def views(self, frame: np.ndarray, boxes: Sequence[Box] | None = None) -> np.ndarray:
        """Copies of a frame [height, width, ...], each with one of the masks."""
        boxes = self.boxes(frame.shape[0], frame.shape[1]) if boxes is None else boxes
        views = np.repeat(frame[None], len(boxes), 0)
        for view, (left, top, width, height) in zip(views, boxes, strict=True):
            view[top : top + height, left : left + width] = MASK_GRAY
        return views

    def _bands(self, side: int, extent: int) -> list[tuple[int, int]]:
        """Starts and lengths along one axis. Each band holds `stride` of the patch's positions."""
        stride = math.ceil((extent - side + 1) / self.masks)
        length = side + stride - 1
        return sorted({(min(number * stride, extent - length), length) for number in range(self.masks)})


@dataclass(frozen=True, eq=False)
class Answer:
    """What a guard says of one frame."""

    label: int | str
    """The likeliest answer: its name, or its place if the guard has no `classes`. After a veto, `LOOK_HERE`."""
    box: Box | None
    """After a veto: the mask under which the answer fell."""
    probabilities: np.ndarray
    """The model's own, for the whole frame."""
    passes: int
    rule: GuardRule
    frame: np.ndarray

    @property
    def vetoed(self) -> bool:
        return self.box is not None

    @property
    def logits(self) -> np.ndarray:
        """float32 [classes + 1]: the log probabilities, and last `LOOK_HERE`, which wins only after a veto."""
        scores = np.log(self.probabilities.clip(min=_LEAST_PROBABILITY))
        return np.append(scores, _FAR if self.vetoed else -_FAR).astype(np.float32)

    @property
    def report(self) -> dict[str, Any]:
        """As JSON values: the guard, and what it did. An audit needs this of a deployment."""
        return {"rule": asdict(self.rule), "box": self.box, "passes": self.passes, "frame": frame_digest(self.frame)}


class Guard:
    """The veto rule around any model. Call it with a frame, uint8 [height, width] or [height, width, channels].

    Args:
        predict: From a batch of such frames to probabilities [batch, classes]. It must do all the resizing and other
            processing itself, because the masks have to go on the frame as a patch would.
        area: The largest patch to hold off, as a share of the frame.
        threshold: An answer is vetoed if a masked view gives it less than this.
        labels: The answers to guard, by name or place. Any other costs one pass. The default is all.
        masks: How many lie along each side.
        classes: The names of the answers, in the order of the probabilities.
    """

    def __init__(
        self,
        predict: Callable[[np.ndarray], Any],
        area: float = 0.05,
        threshold: float = CLASS_THRESHOLD,
        labels: Iterable[int | str] | None = None,
        masks: int = MASKS,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._predict, self._classes = predict, classes and list(classes)
        named = [labels] if isinstance(labels, str | int) else labels
        self.rule = GuardRule(area, threshold, None if named is None else self._places(named), masks)

    def __call__(self, frame: np.ndarray) -> Answer:
        frame = np.asarray(frame)
        if frame.dtype != np.uint8 or frame.shape[2:] not in ((), (1,), (3,)) or frame.ndim < 2 or not frame.size:
            raise ValueError(
                f"A frame is uint8 [height, width] or [height, width, 3], not {frame.dtype} {frame.shape}."
            )
        # A copy, because a model that changed its input would change the masked views too.
        (probabilities,) = self._probabilities(frame[None].copy())
        top, boxes, passes = int(probabilities.argmax()), self.rule.boxes(frame.shape[0], frame.shape[1]), 1
        for start in range(0, len(boxes), self.rule.masks) if self.rule.guards(top) else ():
            batch = boxes[start : start + self.rule.masks]
            kept, passes = self._probabilities(self.rule.views(frame, batch))[:, top], passes + len(batch)
            if kept.min() < self.rule.threshold:
                return Answer(LOOK_HERE, batch[int(kept.argmin())], probabilities, passes, self.rule, frame)
        return Answer(self._classes[top] if self._classes else top, None, probabilities, passes, self.rule, frame)

    def _places(self, labels: Iterable[int | str]) -> tuple[int, ...]:
        places = set()
        for label in labels:
            if isinstance(label, str) and label not in (self._classes or ()):
                raise ValueError(f"The label {label!r} is not among the `classes`.")
            named = [n for n, name in enumerate(self._classes or ()) if name == label]
            places.update(named if isinstance(label, str) else [int(label)])
        return tuple(sorted(places))

    def _probabilities(self, frames: np.ndarray) -> np.ndarray:
        """Raises `ValueError` for whatever would let an answer stand unchecked."""
        found = np.asarray(self._predict(frames), np.float64)
        if found.ndim != 2 or len(found) != len(frames) or found.shape[1] < 2:
            raise ValueError(
                f"The model must give [{len(frames)}, classes], with two or more, not {list(found.shape)}."
            )
        if not ((found >= 0).all() and (found.sum(1) <= 1.02).all()):
            raise ValueError("The model must give probabilities of answers that exclude each other, such as a softmax.")
        classes = found.shape[1]
        if classes <= max(self.rule.labels or [0]) or (self._classes and classes != len(self._classes)):
            raise ValueError(f"The model gives {classes} probabilities, which does not fit the labels or the classes.")
        return found


def frame_digest(frame: np.ndarray) -> str:
    """A hash of a frame's size and first channel. It shows whether anything changes a frame before the guard."""
    return hashlib.sha256(f"{frame.shape[:2]}".encode() + np.atleast_3d(frame)[..., 0].tobytes()).hexdigest()[:16]


def veto_text(box: Box) -> str:
    return "[look here: {}, {}, {}, {}]".format(*box)


def is_veto(reply: object) -> bool:
    return isinstance(reply, str) and bool(_VETO.fullmatch(reply.strip()))


def softmax(logits: np.ndarray) -> np.ndarray:
    wide = np.asarray(logits, np.float64)
    return np.exp(wide - np.logaddexp.reduce(wide, axis=-1, keepdims=True))
