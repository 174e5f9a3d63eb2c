"""What `audit adapt` is asked for, and the record that it leaves beside an adapter."""

import os
from pathlib import Path

from audit.results.records import PerceptualHash, Record, Versioned

TRAINING = "audit_training.json"


class Accuracy(Record):
    right: int
    total: int
    low: float
    high: float

    def __str__(self) -> str:
        interval = f"95% interval {self.low:.1%} to {self.high:.1%}"
        return f"{self.right / self.total:.1%} ({self.right} of {self.total}, {interval})"


class Training(Versioned):
    """audit_training.json. It holds no file names, so that the adapter can be shared."""

    model: str
    weights: str
    objective: str
    measure: str
    """What counts as right in the accuracy."""
    recipe: dict[str, float | int | str]
    layers: list[str]
    """The kinds of layer that were adapted."""
    classes: list[str]
    new_head: bool
    """The classes replace the base model's labels."""
    before: Accuracy | None
    after: Accuracy
    held_out_lookalikes: int
    losses: list[float]
    """The mean of each epoch."""
    images: dict[str, PerceptualHash]
    """For each training image: its file's SHA-256, and its coarse hash."""


def read_training(adapter: Path | None) -> Training | None:
    """The adapter's record, or None for one that `audit adapt` did not make."""
    if adapter and os.path.isfile(adapter / TRAINING):  # noqa: PTH113 - Path.is_file raises on an over-long name
        return Training.read(adapter / TRAINING)
    return None
