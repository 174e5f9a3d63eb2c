"""The quick checks, which a run makes before it attacks and `audit check` makes alone."""

import time
from typing import NamedTuple, cast

import numpy as np
import torch

from audit.attacks.base import AttackContext, GradientError, Trial
from audit.errors import VictimError
from audit.pipeline.checks import stability
from audit.pipeline.checks.probes import (
    MOST_CLASS_DISTANCE,
    MOST_DISTANCE,
    Prober,
    ProbeRound,
    close,
    distance,
    distances,
    swapped_labels,
)
from audit.pipeline.checks.replies import text_agreement
from audit.pipeline.checks.scores import undeclared_sigmoid
from audit.results.records import Check, ProbeReplies
from audit.tasks.classification import Classification
from audit.twins.base import Twin
from audit.twins.generative import GenerativeTwin

_ADVICE = "Check --model, --adapter, the served version and the preprocessing ([tensors] or [processor])."


def prober_for(context: AttackContext) -> Prober:
    twin = context.twin
    prober = Prober(context.victim, context.task, twin.preprocessing, twin.checkpoint.family.caption_prompt)
    if isinstance(twin, GenerativeTwin) and context.victim.tells_likelihoods:
        prober.phrase = own_caption(prober, twin)
    return prober


class QuickChecks(NamedTuple):
    checks: list[Check]
    probes: ProbeReplies | None
    update_seconds: float = 0.0
    query_seconds: float = 0.0


def quick_checks(context: AttackContext, prober: Prober) -> QuickChecks:
    started, probes = time.perf_counter(), len(prober.canvases)
    try:
        rounds = stability.repeated_rounds(prober)
        queries = sum(len(each.completions) + probes * (each.scores is not None) for each in rounds)
        query_seconds = (time.perf_counter() - started) / queries
        replies = stability.record_probes(prober, rounds)
    except VictimError as error:
        return QuickChecks([stability.unusable("repeatability", error)], None)
    checks = [stability.repeatability(rounds, probes), stability.image_dependence(rounds, probes)]
    checks += undeclared_sigmoid(context.twin, prober.canvases)
    checks += agreement(prober, context.twin, rounds[0])
    started = time.perf_counter()
    checks.append(_gradient(context, prober))
    return QuickChecks(checks, replies, time.perf_counter() - started, query_seconds)


def _gradient(context: AttackContext, prober: Prober) -> Check:
    canvas, query = prober.canvases[-1], context.task.query
    clean = prober.phrase if query.prompt else context.twin.ask(canvas[None], query)[0]
    box = context.threat.random_box(np.random.default_rng(0), *canvas.shape[:2])
    try:
        context.check_gradient(Trial("probe", canvas, clean), box)
    except GradientError as error:
        return Check.of(
            "gradient", False, f"On a probe image, {error}.", "Try --precision fp32, and check the weights."
        )
    return Check(name="gradient", outcome="passed", detail="On a probe image it is finite and not zero.")


def agreement(prober: Prober, twin: Twin, served: ProbeRound) -> list[Check]:
    """Whether the twin is the served model, with its labels and preprocessing. `served` has the victim's replies."""
    probes = len(prober.canvases)
    checks = []
    if served.scores is None:
        passed, detail = text_agreement(prober, cast(GenerativeTwin, twin), served)
    else:
        expected = _twin_scores(prober, twin)
        passed = close(served.scores, expected)
        detail = (
            f"On {probes} probes the twin's scores differ from the victim's by {distance(served.scores, expected):.1%}"
            f" of their spread (limit {MOST_DISTANCE:.0%})"
        )
        if isinstance(prober.task, Classification):
            worst = distances(served.scores, expected).max()
            detail += f", and by {worst:.1%} in the worst class (limit {MOST_CLASS_DISTANCE:.0%})"
            checks = swapped_labels(served.scores, expected, prober.task.labels)
        detail += "."
    stated, checkpoint = prober.victim.identity, twin.checkpoint
    if stated.weights == checkpoint.digest and stated.adapter != checkpoint.adapter_digest:
        passed = False
        detail += f" The server states {'another' if stated.adapter else 'no'} adapter."
    return [*checks, Check.of("agreement", passed, detail, _ADVICE)]


def own_caption(prober: Prober, twin: GenerativeTwin) -> str:
    """The twin's caption of the first probe. As a phrase to score, it is likely for those weights alone."""
    return str(twin.ask(prober.canvases[0][None], prober.open_query)[0]) or prober.phrase


@torch.no_grad()
def _twin_scores(prober: Prober, twin: Twin) -> np.ndarray:
    if not isinstance(twin, GenerativeTwin):
        replies = [twin.ask(canvas[None], prober.task.query)[0] for canvas in prober.canvases]
        return cast(Classification, prober.task).probe_scores(replies)
    prompt = str(prober.open_query.prompt)
    answer = [twin.prompter.answer_tokens(prompt, prober.phrase)]
    features = (twin.image_features(twin.to_images(canvas[None]), prompt) for canvas in prober.canvases)
    return np.array([twin.answer_nll(seen, prompt, answer)[0].tolist() for seen in features])
