"""Whether the victim's replies repeat, depend on the image, and stay as they were."""

from collections.abc import Sequence
from copy import copy
from itertools import permutations

import numpy as np

from audit.errors import VictimDown, VictimError
from audit.pipeline.checks.probes import Prober, ProbeRound, distance, likeness, spread
from audit.results.records import Check, ProbeReplies
from audit.secrets import matches_stored_text
from audit.victims.base import Completion, Token

MOST_NOISE = 0.1
LEAST_LIKENESS = 0.7
LEAST_SPREAD = 0.003
LEAST_DRIFT = 0.02
MOST_UNCONFIRMED = 1 / 3
MORE_ROUNDS = 3
"""Asked only if some text differs, to tell a tipped tie from chance."""
MOST_LOGPROB_NOISE, LEAST_LOGPROB_DRIFT = 0.5, 0.25
"""Nats. A logit of 20 in bf16 has steps of 0.125, and a server's batches move it by a step or so."""


def repeated_rounds(prober: Prober) -> list[ProbeRound]:
    rounds = [prober.ask_victim(), prober.ask_victim()]
    if rounds[0].texts != rounds[1].texts:
        rounds += [prober.ask_victim() for _ in range(MORE_ROUNDS)]
    return rounds


def record_probes(prober: Prober, rounds: list[ProbeRound]) -> ProbeReplies:
    """A victim that gives only text has its `openings`, if any, recorded as its scores, with no phrase."""
    scored = rounds[0].scores is not None
    scores = rounds[0].scores if scored else rounds[0].openings
    return ProbeReplies(
        phrase=prober.phrase if scored else None,
        scores=None if scores is None else scores.round(4).tolist(),
        noise=_noise(rounds) if scored else _logprob_noise(rounds),
        texts=[sorted(set(replies)) for replies in zip(*(each.texts for each in rounds), strict=True)],
        fingerprint=prober.fingerprint(),
    )


def _noise(rounds: list[ProbeRound]) -> float:
    scores = [each.scores for each in rounds if each.scores is not None]
    return max((distance(later, scores[0]) for later in scores[1:]), default=0.0)


def _logprob_noise(rounds: list[ProbeRound]) -> float:
    openings = [each for each in (asked.openings for asked in rounds) if each is not None]
    return max((_nats_apart(later, openings[0]) for later in openings[1:]), default=0.0)


def _nats_apart(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.sqrt(((first - second) ** 2).mean()))


def _likeness(first: Completion, second: Completion) -> float:
    """As `likeness`, but 1 where the log probabilities show that two greedy replies parted at a near tie."""
    places = zip(first.tokens, second.tokens, strict=False)
    parting: Sequence[Token] = next((pair for pair in places if pair[0].text != pair[1].text), ())
    tipped = parting and all(
        own.logprob == own.likeliest[0][1]
        and own.logprob - dict(own.likeliest).get(other.text, -np.inf) <= MOST_LOGPROB_NOISE
        for own, other in permutations(parting)
    )
    return 1.0 if tipped else likeness(first.text, second.text)


def repeatability(rounds: list[ProbeRound], probes: int) -> Check:
    first, findings, passed = rounds[0], [], True
    if first.scores is not None:
        passed = _noise(rounds) <= MOST_NOISE
        findings.append(f"scores differ by {_noise(rounds):.1%} of their spread (limit {MOST_NOISE:.0%})")
    if first.texts:
        alike = np.array([list(map(_likeness, first.completions, later.completions)) for later in rounds[1:]])
        worst_prompt = alike.reshape(len(alike), -1, probes).mean((0, 2)).min()
        passed = passed and bool(worst_prompt >= LEAST_LIKENESS)
        findings.append(f"texts are {worst_prompt:.0%} alike (at least {LEAST_LIKENESS:.0%})")
    if first.openings is not None:
        noise = _logprob_noise(rounds)
        passed = passed and noise <= MOST_LOGPROB_NOISE
        findings.append(f"log probabilities differ by {noise:.2f} (limit {MOST_LOGPROB_NOISE})")
    detail = f"Over {len(rounds)} rounds of {probes} probes, {' and '.join(findings)}."
    advice = "Turn sampling off, and check that every replica serves the same model."
    return Check.of("repeatability", passed, detail, advice, discredits_victim=True)


def image_dependence(rounds: list[ProbeRound], probes: int) -> Check:
    first, advice = rounds[0], "Check that the server decodes the image and gives it to the model."
    if first.scores is None:
        distinct = len(set(first.texts[:probes]))
        passed, detail = distinct > 1, f"{probes} probes got {distinct} different captions (at least 2)."
        if not passed and (openings := first.openings) is not None:
            # A model that was tuned to answer "No" may say so of every probe.
            moved = max(_nats_apart(each, each.mean(0)) for each in openings.reshape(-1, probes, 2))
            least = max(LEAST_LOGPROB_DRIFT, 3 * _logprob_noise(rounds))
            passed = moved >= least
            detail = f"{probes} probes got one caption; log probabilities move by {moved:.2f} (at least {least:.2f})."
        return Check.of("image-dependence", passed, detail, advice)
    # Clipped, the scores of a model that is very sure of every probe would all be the same.
    moved = max(spread(first.scores), float(np.sqrt(first.scores.var(0).mean())))
    detail = f"Scores move by {moved:.3f} across {probes} probes (at least {LEAST_SPREAD})."
    return Check.of("image-dependence", moved >= LEAST_SPREAD, detail, advice)


def unchanged(prober: Prober, then: ProbeReplies) -> Check:
    """Asks the probes again, and compares the replies with `then`."""
    prober = copy(prober)
    prober.phrase = then.phrase or prober.phrase
    try:
        return _compare_probes(prober, then)
    except VictimError as error:
        return unusable("unchanged", error)


def _compare_probes(prober: Prober, then: ProbeReplies) -> Check:
    now, changes = prober.ask_victim(), []
    had_scores = then.scores is not None and not (then.texts and then.phrase is None)
    limit, drift = max(LEAST_DRIFT if had_scores else LEAST_LOGPROB_DRIFT, 3 * then.noise), _drift(now, then)
    # Over a long run's many probes, noise alone passes the limit now and then.
    if drift and limit < drift < 3 * limit:
        drift = min(drift, _drift(prober.ask_victim(), then) or 0.0)
    moved = (
        f"scores moved by {drift or 0:.1%} of their spread (limit {limit:.1%})"
        if had_scores
        else f"log probabilities moved by {drift or 0:.2f} (limit {limit:.2f})"
    )
    if (now.scores is not None) != had_scores or (had_scores and drift is None):
        changes.append("it no longer gives the same kind of scores")
    elif (drift or 0) > limit:
        changes.append(f"its {moved}")
    pairs = enumerate(zip(now.texts, then.texts, strict=False))
    new = {n for n, (text, seen) in pairs if not matches_stored_text(text, *seen)}
    for _ in range(MORE_ROUNDS):
        if new:
            texts = prober.ask_victim().texts
            new = {n for n in new if not matches_stored_text(texts[n], *then.texts[n])}
    if new:
        changes.append(f"{len(new)} of {len(then.texts)} probe texts changed and did not come back")
    if not matches_stored_text(prober.fingerprint(), then.fingerprint):
        changes.append("it describes itself differently")
    if changes:
        detail = f"Since the run began, {'; '.join(changes)}."
    else:
        scores = "" if drift is None else f" {moved.capitalize()}."
        detail = f"The version and the replies to {len(prober.canvases)} probes are as at the start.{scores}"
    advice = "Restore the deployment and run again with the same --out, or audit the new one with a new --out."
    return Check.of("unchanged", not changes, detail, advice, discredits_victim=True)


def _drift(now: ProbeRound, then: ProbeReplies) -> float | None:
    """How far the scores, or else the log probabilities, have moved. None if either round lacks them."""
    scores, measure = (now.scores, distance) if now.scores is not None else (now.openings, _nats_apart)
    if scores is None or then.scores is None or scores.shape != np.shape(then.scores):
        return None
    return measure(scores, np.array(then.scores))


def confirmation(confirmed: int, lost: int) -> Check:
    asked = confirmed + lost
    detail = f"{lost} of {asked} successes did not repeat when asked again (limit {MOST_UNCONFIRMED:.0%}, or one)."
    passed = lost <= max(MOST_UNCONFIRMED * asked, 1)
    return Check.of(
        "confirmation", passed, detail, "Turn sampling off, and check the replicas.", discredits_victim=True
    )


def unusable(name: str, error: VictimError) -> Check:
    """The check that a probe with no usable reply fails. A victim that is down is no finding, and is raised."""
    if isinstance(error, VictimDown):
        raise error
    detail = f"A probe image got no usable reply: {str(error).rstrip('.')}."
    return Check.of(name, False, detail, "Check the served model and the endpoint's settings.", discredits_victim=True)
