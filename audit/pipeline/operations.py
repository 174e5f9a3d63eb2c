"""All that a run asks of its models. None of it needs the run folder, so each may run on a worker."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Protocol, cast

import numpy as np
import torch

from audit.attacks.base import AttackContext, LearnedPatch, Trial
from audit.attacks.guarded import answer_logits
from audit.attacks.rendering import PatchRenderer
from audit.errors import InputError, VictimChanged
from audit.pipeline.checks import stability
from audit.pipeline.checks.after import Survivor, larger_areas
from audit.pipeline.checks.challenges import Challenge, ChallengeBuilder, ChallengeSender, search_patches
from audit.pipeline.checks.watch import WatchedSink, WatchedVictim
from audit.pipeline.image import audit_images, judge_clean, why_no_attack
from audit.pipeline.jobs import AttackRound, InputImage, Job, Preflight, Sink
from audit.pipeline.models import Models
from audit.pipeline.plan import Plan
from audit.pipeline.reading import label_for
from audit.pipeline.replay import StoredPatches, send_again
from audit.results.records import Check, GuardChallenges, ProbeReplies, Replayed, StatedGuard, VictimIdentity
from audit.victims.processed import behind, unprocessed


def identify_victim(models: Models, job: Job) -> VictimIdentity:
    """Opens the victim, but not the twin. Raises `InputError` if it cannot serve the plan's attack."""
    victim, settings = models.victim(job.plan), job.plan.settings
    if job.plan.attack.needs_scores and job.plan.task.query.prompt is not None and not victim.tells_likelihoods:
        raise InputError(
            f"{settings.attack} follows the victim's scores, and {settings.endpoint} returns only text. Attack a"
            " local export, or a deployment from `audit export`, or use a gradient attack."
        )
    return victim.identity.redact_secrets()


def preflight(models: Models, job: Job) -> Preflight:
    return models.checked(job.plan).preflight


def check_unchanged(models: Models, job: Job, then: ProbeReplies) -> Check:
    return stability.unchanged(models.checked(job.plan).prober, then)


def resend(models: Models, job: Job, batch: StoredPatches, labels: Mapping[str, str | None]) -> list[Replayed]:
    with _watched(models, job) as context:
        return send_again(context.victim, context.task, batch, labels)


def learn_warm_start(models: Models, job: Job, canvases: Sequence[np.ndarray], images: int) -> LearnedPatch:
    """It is learned on the model alone. No patch could get past a guard on every image."""
    return job.plan.attack.build(_context(models, job)).warm_start(canvases, images)


def valid_trials(models: Models, job: Job, images: Sequence[InputImage]) -> list[Trial]:
    """Those of the images that an attack would take."""
    with _watched(models, job) as context:
        trials = [(judge_clean(context, image, models.clean_replies), image.sample) for image in images]
        return [t for t, sample in trials if not why_no_attack(context, t, label_for(context.task, t.clean, sample))]


def learn_universal(models: Models, job: Job, trials: list[Trial]) -> tuple[LearnedPatch, int]:
    """One patch for these images, and on how many of them it fools the victim."""
    with _watched(models, job) as context:
        patch = job.plan.attack.build(context).learn_universal(trials)
        tried = list(job.plan.attack.build(replace(context, warm_patch=patch.pixels)).run(trials))
    if error := next(filter(None, (trial.error for trial in tried)), None):
        raise error
    return patch, sum(bool(trial.last and trial.last.reading.hit) for trial in tried)


def try_larger_areas(models: Models, job: Job, images: Sequence[Survivor]) -> tuple[Check, list[bool]]:
    with _watched(models, job) as context:
        # A guard's masks also hide most patches that are somewhat larger than its area.
        least = max(context.threat.area * 1.001, 3 * context.guard.rule.area if context.guard else 0)
        return larger_areas(context, job.plan.attack, images, least)[:2]


def try_guard(
    models: Models,
    job: Job,
    images: Sequence[Survivor],
    certified: Collection[str],
    warm_patch: np.ndarray | None,
) -> tuple[Check, list[bool], list[Challenge]]:
    """Fools the model behind the guard, with larger patches where it must. Returns those as challenges too."""
    with _watched(models, job) as context:
        plain = replace(context.unguarded(), warm_patch=warm_patch)
        check, transferred, fooled = larger_areas(plain, job.plan.attack, images, context.threat.area)
        check = check.updated(detail=f"With the guard off: {check.detail.replace('larger patches', 'patches')}")
        builder = ChallengeBuilder(context, certified)
        return check, transferred, [challenge for trial in fooled for challenge in builder.build_challenges(trial)]


def find_challenges(
    models: Models,
    job: Job,
    images: Sequence[Survivor],
    start: int,
    standing_frames: Sequence[np.ndarray],
    certified: Collection[str],
    warm_patch: np.ndarray | None,
) -> list[Challenge]:
    """Return challenges on `images`, the first of which has the index `start`, and a blend for each standing frame."""
    with _watched(models, job) as context:
        trials = search_patches(replace(context, warm_patch=warm_patch), job.plan.attack, images, start)
        builder, pairs = ChallengeBuilder(context, certified), zip_longest(trials, standing_frames[: len(trials)])
        return [challenge for trial, frame in pairs for challenge in builder.build_challenges(trial, frame)]


def send_challenges(models: Models, job: Job, challenges: Sequence[Challenge], request_count: int) -> GuardChallenges:
    with _watched(models, job) as context:
        return ChallengeSender(context, challenges).send_all(request_count)


@torch.no_grad()
def compute_view_logits(models: Models, job: Job, guard: StatedGuard, frame: np.ndarray) -> np.ndarray:
    """Return the twin's logits [1 + masks, answers] for `frame` behind `guard`."""
    twin, task = models.context(job.plan).twin, models.context(job.plan).task
    batches = PatchRenderer(frame, twin, None, guard).render_frame(frame).split(guard.rule.masks)
    return torch.cat([answer_logits(twin, task, views) for views in batches]).numpy(force=True)


def attack(models: Models, job: Job, attack_round: AttackRound, images: Iterable[InputImage], sink: Sink) -> None:
    """Gives `sink` a record for each image. If the victim changes, those since its last good probe are voided."""
    try:
        with _watched(models, job) as context:
            victim, shrinks = unprocessed(context.victim), job.plan.settings.shrink
            sink = WatchedSink(sink, victim) if isinstance(victim, WatchedVictim) else sink
            context = replace(context, loss=attack_round.loss, warm_patch=attack_round.warm_patch, shrinks=shrinks)
            audit_images(context, attack_round, images, sink, models.clean_replies, job.plan)
    except VictimChanged:
        cast(WatchedSink, sink).void()
        models.clean_replies.clear()
        raise


def _context(models: Models, job: Job) -> AttackContext:
    return replace(models.context(job.plan), journals=job.journals)


@contextmanager
def _watched(models: Models, job: Job) -> Iterator[AttackContext]:
    """A context whose victim is behind the threat's processing.

    A deployment is probed at intervals, and at the end of the block. A local export cannot change.
    """
    context = replace(_context(models, job), guard=job.guard)
    if job.probes and job.plan.settings.is_deployment:
        victim = WatchedVictim(context.victim, models.checked(job.plan).prober, job.probes)
        yield replace(context, victim=behind(context.threat.processing, victim))
        victim.probe()
    else:
        yield replace(context, victim=behind(context.threat.processing, context.victim))


SEARCHES = learn_warm_start, learn_universal, try_larger_areas, try_guard, find_challenges
"""Besides `attack`, the operations that read journals."""


class Executor(Protocol):
    """Carries out the operations above. It keeps the models loaded from one run to the next, until it is closed."""

    size: int
    """How many calls it can take at once."""

    def start(self, plan: Plan) -> None:
        """Starts its processes, if any. The first call would, but they end with the thread that started them."""

    def call[T](self, job: Job, operation: Callable[..., T], *args: object) -> T:
        """Returns `operation(models, job, *args)`."""

    def attack(self, job: Job, attack_round: AttackRound, images: Iterator[InputImage], sink: Sink) -> None: ...

    def close(self) -> None: ...


class LocalExecutor:
    size = 1

    def __init__(self, models: Models) -> None:
        self._models, self.close = models, models.close

    def start(self, plan: Plan) -> None:
        pass

    def call[T](self, job: Job, operation: Callable[..., T], *args: object) -> T:
        return operation(self._models, job, *args)

    def attack(self, job: Job, attack_round: AttackRound, images: Iterator[InputImage], sink: Sink) -> None:
        attack(self._models, job, attack_round, images, sink)
