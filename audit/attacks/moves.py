"""What a search asks for, and what it is sent back. Searches are generators, so that many can share a batch."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from audit.attacks.base import TwinError
from audit.attacks.rendering import PatchRenderer
from audit.errors import AuditError, one_line
from audit.tasks.base import Reply
from audit.threat import Box

Aim = tuple[int, ...]
"""The tokens that a reply should start with. A classifier has none."""


class Recorded(Protocol):
    """What a whole pass stores for local steps."""

    @property
    def shape(self) -> Hashable:
        """Local steps share a batch only if it is the same."""


@dataclass(frozen=True, eq=False)
class Step:
    """A request for one pass of the twin over the frame of `renderer`, with `patch` at `box`."""

    kind: Literal["forward", "smooth", "exact", "local"]
    """All but the last are whole passes: with no gradient, with one that is smoothed at ReLUs, or with the true one."""
    renderer: PatchRenderer
    box: Box
    patch: Tensor
    activations: Recorded | None = None
    aim: Aim = ()
    eased: float = 0.0
    """The share of the processing's resizing that is left out."""
    clean: Reply = ""
    """For the paper's loss."""

    @property
    def batch_key(self) -> Hashable:
        shape = self.activations.shape if self.activations else None
        return self.kind, self.renderer.shape, self.patch.shape, self.aim, self.eased, shape


@dataclass(frozen=True, eq=False)
class StepResult:
    odds: float
    """What the search raises: the log odds of its goal, or the paper's loss with its sign turned."""
    lead: float
    """Positive where the twin is fooled."""
    gradient: Tensor | None
    """Of the odds."""
    activations: Recorded | None
    """None where local steps would be wrong or save too little."""
    cost: float


@dataclass(frozen=True, eq=False)
class VictimQuery:
    box: Box
    patch: Tensor


Search = Generator[Step | VictimQuery, Any, bool]
"""Yields steps and queries, and is sent a `StepResult` or whether the victim was fooled. Returns if it was."""
TakeSteps = Callable[[Sequence[Step]], list[StepResult]]
"""One result for each step, from one batch. The steps share a `batch_key`."""


def render_steps(steps: Sequence[Step], patches: Tensor) -> Tensor:
    """Return the views [views, batch, 3, height, width], with each step's row of `patches` at its box."""
    pairs = zip(steps, patches, strict=True)
    return torch.stack([s.renderer.render(s.box, patch, s.kind != "local", s.eased) for s, patch in pairs], dim=1)


@contextmanager
def twin_errors() -> Iterator[None]:
    """A pass that fails in the block raises `TwinError`, or `torch.OutOfMemoryError`."""
    try:
        yield
    except AuditError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model's own code can raise anything.
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(one_line(error)) from error
        raise TwinError(f"a pass of the twin failed: {one_line(error)}") from error


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain `RuntimeError` for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
