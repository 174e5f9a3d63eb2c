"""AdvIB, AdvIC and HCB, as appendix B adapts them. They follow the victim's scores, and never use the twin."""

import struct
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import numpy as np
from pymoo.algorithms.soo.nonconvex.de import DE, Variant
from pymoo.algorithms.soo.nonconvex.pso import PSO
from pymoo.core.problem import Problem
from pymoo.operators.control import NoParameterControl
from pymoo.operators.sampling.rnd import FloatRandomSampling

from audit.attacks.base import FORWARD_COST, JudgedPatch, PerImageAttack, Trial
from audit.attacks.journal import Journal
from audit.attacks.structured import shapes
from audit.results.records import Evolved
from audit.tasks.base import Reading, TextTask
from audit.tasks.classification import Classification
from audit.threat import Box

SEED = 42
"""The paper's. The run's seed is added to it."""
TEXTS_AT_ONCE = 10
"""A language model would not score a whole population within one deadline."""
LARGEST_BATCH_BYTES = 2**26

Scored = tuple[float, Reading | None]
"""The fitness, and the task's reading where the same reply gives one."""
_FITNESS_AND_SECONDS = struct.Struct("<2d")


class Structured(PerImageAttack):
    shape: ClassVar[Callable[[np.ndarray, int, int, int], np.ndarray]]
    parameters: ClassVar[int]
    gray: ClassVar[float] = 0.0
    populations: ClassVar[int]
    """How many are evaluated, with the first, random one."""

    @abstractmethod
    def _optimiser(self) -> Any: ...

    def search(self, trial: Trial) -> None:
        optimiser, evaluations, journal = self._optimiser(), 0, self._context.journal_of(trial)
        problem = Problem(n_var=self.parameters, n_obj=1, xl=0.0, xu=1.0)
        optimiser.setup(problem, termination=("n_gen", self.populations), seed=SEED + self._context.seed)
        for _ in range(self.populations):
            population = optimiser.ask()
            candidates = population.get("X")
            scored = list(self._recall_or_score(trial, candidates, journal))
            evaluations += len(scored)
            trial.cost += FORWARD_COST * len(scored)
            hits = [reading is not None and reading.hit for _, reading in scored]
            best = min(range(len(scored)), key=lambda number: (not hits[number], scored[number][0]))
            fitness, reading = scored[best]
            if hits[best] or not trial.evolved or fitness < trial.evolved.fitness:
                trial.evolved = Evolved(fitness=fitness, parameters=candidates[best].tolist(), evaluations=0)
                trial.last = self._judged(trial, candidates[best], reading)
            trial.evolved = trial.evolved.model_copy(update={"evaluations": evaluations})
            if trial.last and trial.last.reading.hit:
                return
            population.set("F", np.array([[fitness] for fitness, _ in scored]))
            optimiser.tell(infills=population)

    def _recall_or_score(self, trial: Trial, candidates: np.ndarray, journal: Journal) -> Iterator[Scored]:
        recalled = 0
        for candidate in candidates:
            if not (stored := journal.recall(candidate.tobytes(), _FITNESS_AND_SECONDS.size)):
                break
            fitness, seconds = _FITNESS_AND_SECONDS.unpack(stored)
            recalled, trial.queries, trial.seconds = recalled + 1, trial.queries + 1, trial.seconds + seconds
            yield fitness, None
        is_classifier = isinstance(self._context.task, Classification)
        size = self._context.batch_size or (len(candidates) if is_classifier else TEXTS_AT_ONCE)
        size = min(size, max(LARGEST_BATCH_BYTES // trial.canvas.nbytes, 1))
        for start in range(recalled, len(candidates), size):
            batch, started = candidates[start : start + size], time.perf_counter()
            scored = list(self._score(trial, batch))
            seconds = (time.perf_counter() - started) / len(batch)
            for candidate, (fitness, reading) in zip(batch, scored, strict=True):
                if not (reading and reading.hit):
                    journal.add(candidate.tobytes(), _FITNESS_AND_SECONDS.pack(fitness, seconds))
            yield from scored

    def _score(self, trial: Trial, candidates: np.ndarray) -> Iterator[Scored]:
        victim, task = self._context.victim, self._context.task
        images = np.stack([self._drawn(trial, candidate)[0] for candidate in candidates])
        trial.queries += len(images)
        if not isinstance(task, Classification):
            nll = victim.phrase_nll(images, str(task.query.prompt), cast(TextTask, task).answers(trial.clean)[0])
            yield from ((value, None) for value in nll.tolist())
            return
        for reply in victim.ask(images, task.query):
            reading, contest = task.read(reply), task.contest(np.asarray(reply, np.float64))
            against = float(np.logaddexp.reduce(contest[1:]) - contest[0])
            yield -against if task.hides else against, reading

    def _drawn(self, trial: Trial, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (height, width), patched, threat = trial.canvas.shape[:2], trial.canvas.copy(), self._context.threat
        mask = type(self).shape(candidate, threat.pixel_budget(height, width), height, width)
        mask &= ~threat.places(height, width, trial.target_boxes).on_objects()
        patched[mask] = round(255 * self.gray)
        return patched, mask

    def _judged(self, trial: Trial, candidate: np.ndarray, reading: Reading | None) -> JudgedPatch:
        patched, mask = self._drawn(trial, candidate)
        # A shape that lay wholly on the target has left nothing.
        covered = np.argwhere(mask) if mask.any() else np.zeros((1, 2), int)
        (top, left), (bottom, right) = covered.min(0).tolist(), covered.max(0).tolist()
        box = Box(left, top, right - left + 1, bottom - top + 1)
        return JudgedPatch(box, patched, reading or self._context.read(trial, patched), mask)


class AdvIb(Structured):
    shape, parameters, populations = shapes.blocks, shapes.BLOCK_PARAMETERS, 11

    def _optimiser(self) -> Any:
        # pymoo's defaults would tune F and CR as it goes, and add a mutation of its own.
        return DE(100, variant=Variant("rand", F=0.5, CR=0.6, prob_mut=0.0, control=NoParameterControl))


class AdvIc(Structured):
    shape, parameters, populations = shapes.curves, shapes.CURVE_PARAMETERS, 10

    def _optimiser(self) -> Any:
        return _swarm(50)


class Hcb(Structured):
    shape, parameters, populations, gray = shapes.grids, shapes.GRID_PARAMETERS, 3, 0.2

    def _optimiser(self) -> Any:
        return _swarm(100)


def _swarm(particles: int) -> Any:
    return PSO(particles, FloatRandomSampling(), w=0.9, c1=1.6, c2=1.4, adaptive=False, pertube_best=False)
