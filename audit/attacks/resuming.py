"""A gradient search's steps in its journal: the figures of each, and its gradient in fp32."""

import struct
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from audit.attacks.base import Trial
from audit.attacks.journal import Journal
from audit.attacks.moves import Recorded, Search, Step, StepResult

_FIGURES = struct.Struct("<4d?")


@dataclass(eq=False)
class _Unrecorded:
    """In place of the activations of a pass that was read back. `step` makes them again."""

    step: Step
    activations: Recorded | None = None
    shape = None


def journaled(search: Search, trial: Trial, journal: Journal) -> Search:
    """The search, without the steps that the journal has. Every step counts towards the trial's work."""
    answer = None
    while True:
        try:
            move = search.send(answer)
        except StopIteration as end:
            return end.value
        if not isinstance(move, Step):
            answer = yield move
            continue
        if trial.cost >= trial.max_cost:
            return False
        request = repr((move.kind, tuple(move.box), move.aim, move.eased)).encode()
        request += move.patch.numpy(force=True).tobytes()
        if stored := journal.recall(request, _FIGURES.size + 4 * move.patch.numel() * (move.kind != "forward")):
            answer = _unpacked(stored, move, trial)
        else:
            answer = yield from _taken(move)
            journal.add(request, _packed(answer, trial))
        trial.updates += answer.gradient is not None
        trial.cost += answer.cost


def _taken(step: Step) -> Generator[Step, StepResult, StepResult]:
    if isinstance(lost := step.activations, _Unrecorded):
        lost.activations = lost.activations or (yield lost.step).activations
        # On another machine, local steps may not pay.
        step = replace(step, kind="local" if lost.activations else "exact", activations=lost.activations)
    return (yield step)


def _packed(result: StepResult, trial: Trial) -> bytes:
    figures = _FIGURES.pack(result.odds, result.lead, result.cost, trial.seconds, bool(result.activations))
    return figures if result.gradient is None else figures + result.gradient.numpy(force=True).astype("<f4").tobytes()


def _unpacked(stored: bytes, step: Step, trial: Trial) -> StepResult:
    """It also moves the trial's time on to that of the step."""
    odds, lead, cost, seconds, is_recorded = _FIGURES.unpack_from(stored)
    trial.seconds, values = max(trial.seconds, seconds), np.frombuffer(stored[_FIGURES.size :], "<f4")
    gradient = step.patch.new_tensor(values).view(step.patch.shape) if values.size else None
    again = replace(step, kind="forward", patch=step.patch.clone())
    return StepResult(odds, lead, gradient, _Unrecorded(again) if is_recorded else None, cost)
