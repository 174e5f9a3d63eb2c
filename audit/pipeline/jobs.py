"""What passes between a run and its models, which may be on other machines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from audit.config.tables import LossWeights
from audit.pipeline.plan import Plan
from audit.results.journals import Journals
from audit.results.records import Check, ProbeReplies, Sample, StatedGuard
from audit.tasks.base import Query
from audit.twins.loading.placement import Placement


@dataclass(frozen=True)
class Preflight:
    """The outcome of the checks before an attack."""

    checks: list[Check]
    probes: ProbeReplies | None
    """None if the victim gave no usable reply."""
    placement: Placement
    """The twin's."""
    query: Query
    """The task's, with a zero-shot model's class weights."""
    guard: StatedGuard | None = None
    update_seconds: float = 0.0
    """For one gradient of the twin."""
    query_seconds: float = 0.0


@dataclass(frozen=True)
class Job:
    """All that a call on the models needs, so that any worker can take it."""

    plan: Plan
    reference: Preflight | None = None
    """The run's own. A worker has to do as well before it works for the run."""
    probes: ProbeReplies | None = None
    """If set, a deployment is probed at intervals, and a call raises `VictimChanged` if it answers otherwise."""
    guard: StatedGuard | None = None
    """The victim's, as the run found it at its start."""
    journals: Journals | None = None


@dataclass(frozen=True)
class AttackRound:
    """One attack on `count` images."""

    attack: str
    count: int
    loss: LossWeights = field(default_factory=LossWeights)
    warm_patch: np.ndarray | None = None
    earlier: Mapping[str, Sample] = field(default_factory=dict)
    """By source, the records of the images that have resisted another attack."""


@dataclass(frozen=True)
class InputImage:
    """An image that has been read, and that no model has seen yet."""

    sample: Sample
    """Its record so far."""
    canvas: np.ndarray
    is_sampled: bool


class Sink(Protocol):
    """Where finished images go."""

    def keep_png(self, content: bytes) -> str:
        """Stores the file, and returns the path to record."""

    def record(self, sample: Sample) -> None: ...
