"""How far the twin is from a victim's text replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from audit.pipeline.checks.logprobs import divergences, token_ids
from audit.tasks.base import Query
from audit.twins.generative import GenerativeTwin
from audit.victims.base import Completion

Exchange = tuple[np.ndarray, Completion]
"""A probe's canvas, and the victim's reply."""


@dataclass(frozen=True)
class Fit:
    """How far the twin is from the replies to one prompt, in nats per token."""

    tokens: int
    regret: float
    divergence: float | None = None
    """None without log probabilities."""

    @property
    def distance(self) -> float:
        return self.regret if self.divergence is None else self.divergence


def fit_of(twin: GenerativeTwin, query: Query, exchanges: Sequence[Exchange]) -> Fit:
    """By the log probabilities where there are any, and otherwise by the text."""
    return fit_by_logprobs(twin, query, exchanges) or _fit_by_text(twin, query, exchanges)


def fit_by_logprobs(twin: GenerativeTwin, query: Query, exchanges: Sequence[Exchange]) -> Fit | None:
    """None unless the victim gave log probabilities, for tokens that are mostly the twin's."""
    prompt, prompter = str(query.prompt), twin.prompter
    known = [token_ids(prompter, prompt, reply) for _, reply in exchanges]
    if 2 * sum(map(len, known)) <= sum(len(reply.tokens) for _, reply in exchanges):
        return None
    if not all(reply.tokens for _, reply in exchanges):
        return None
    as_decoded, unpenalised, regrets = list[float](), list[float](), list[float]()
    for (canvas, reply), ids in zip(exchanges, known, strict=True):
        if not ids:
            continue
        features, answer = twin.image_features(twin.to_images(canvas[None]), prompt), twin.ids(ids)[None]
        logits = twin.answer_logits(features, prompt, answer)[0]
        as_decoded += divergences(prompter, reply.tokens, logits)
        # Servers differ on whether their log probabilities come before the repetition penalty.
        unpenalised += divergences(prompter, reply.tokens, _unpenalised(twin, features, prompt, answer, logits))
        # A choice is explained if either side finds it the likeliest.
        own = [token.likeliest[0][1] - token.logprob for token in reply.tokens]
        regrets += map(min, own, _regrets(logits, answer[0]))
    return Fit(len(regrets), float(np.mean(regrets)), float(min(np.mean(as_decoded), np.mean(unpenalised))))


def _unpenalised(twin: GenerativeTwin, features: Tensor, prompt: str, answer: Tensor, logits: Tensor) -> Tensor:
    if (form := twin.prompter.form).repetition_penalty == 1:
        return logits
    twin.prompter.form = replace(form, repetition_penalty=1.0)
    try:
        return twin.answer_logits(features, prompt, answer)[0]
    finally:
        twin.prompter.form = form


def _fit_by_text(twin: GenerativeTwin, query: Query, captions: Sequence[Exchange]) -> Fit:
    """Unlike a comparison of two captions, the regret is small when noise has tipped a near tie."""
    prompt, regrets = str(query.prompt), list[float]()
    for canvas, reply in captions:
        if reply.text and (tokens := twin.prompter.answer_tokens(prompt, reply.text)):
            ids, features = twin.ids(tokens), twin.image_features(twin.to_images(canvas[None]), prompt)
            lost = _regrets(twin.answer_logits(features, prompt, ids[None])[0], ids)
            # Text does not always give back the tokens that made it. The cap limits what that can cost, too.
            is_own = any(lost) and twin.ask(canvas[None], query) == [reply.text]
            regrets += [0.0] * len(lost) if is_own else lost
    return Fit(len(regrets), sum(regrets) / max(len(regrets), 1))


def _regrets(logits: Tensor, ids: Tensor) -> list[float]:
    """For each token, the nats by which the twin prefers its own choice, up to 1."""
    return (logits.amax(-1) - logits.gather(-1, ids[:, None])[:, 0]).clamp(max=1).tolist()
