"""Agreement with a victim that gives only text: whether the twin would have written its replies, and as surely."""

from collections.abc import Sequence

import torch

from audit.pipeline.checks.fit import Exchange, fit_by_logprobs
from audit.pipeline.checks.following import follow_server
from audit.pipeline.checks.probes import Prober, ProbeRound
from audit.tasks.base import Query
from audit.twins.generative import GenerativeTwin

MOST_REGRET = 0.03
"""Nats per token by which the twin would rather have written something else."""
MOST_DIVERGENCE, MOST_DIVERGENCE_IN_8_BITS = 0.1, 0.03
"""Nats per token. The second is for a server that states 8 bits or more to a weight."""
ROUNDING_ONLY = 0.005
"""The limit of either measure where the prompts' lengths differ: only a near match shows that the server miscounts."""


@torch.no_grad()
def text_agreement(prober: Prober, twin: GenerativeTwin, served: ProbeRound) -> tuple[bool, str]:
    """Whether they agree, and the finding in words. The twin is left following the server, where it can."""
    probes, bits = len(prober.canvases), prober.victim.weight_bits
    open_query, *other_queries = prober.text_queries
    captions = list(zip(prober.canvases, served.completions[:probes], strict=True))
    fit, followed = follow_server(twin, prober, captions)
    lengths = _other_length(twin, open_query, captions)
    if fit.divergence is None:
        limit = ROUNDING_ONLY if lengths else MOST_REGRET
        passed = fit.tokens > 0 and fit.regret <= limit
        detail = (
            f"The twin finds the victim's {probes} captions ({fit.tokens} tokens) less likely than its own choices by"
            f" {fit.regret:.3f} nats per token (limit {limit})."
        )
    else:
        answers = list(zip(prober.canvases, served.completions[probes:], strict=False))
        fits = [fit, *filter(None, (fit_by_logprobs(twin, query, answers) for query in other_queries))]
        limit = ROUNDING_ONLY if lengths else MOST_DIVERGENCE_IN_8_BITS if bits and bits >= 8 else MOST_DIVERGENCE
        passed = all(each.distance <= limit for each in fits) and fit.regret <= MOST_REGRET
        parts = zip(fits, ("captions", "answers"), strict=False)
        found = " and ".join(f"{each.distance:.3f} over {each.tokens} tokens of {what}" for each, what in parts)
        detail = f"The twin's log probabilities diverge from the victim's by {found} (limit {limit} nats per token)."
        if fit.regret > MOST_REGRET:
            detail += " The server passes over its own likeliest tokens, so it samples, penalises or constrains them."
    if followed:
        detail += f" The twin follows {' and '.join(followed)}."
    return passed, f"{detail} {lengths}".strip()


def _other_length(twin: GenerativeTwin, query: Query, captions: Sequence[Exchange]) -> str:
    """How the server's input differs from the twin's in length, and the likely cause. Empty if it does not."""
    prompt = str(query.prompt)
    text_alone = len(twin.prompter.tokenizer.encode(twin.prompter.text(prompt)).ids)
    # Some servers count no tokens for an image.
    lengths = [
        (reply.prompt_tokens, twin.prompt_length(canvas, prompt))
        for canvas, reply in (captions[0], captions[-1])
        if reply.prompt_tokens and reply.prompt_tokens > text_alone
    ]
    if not (gaps := {theirs - ours for theirs, ours in lengths} - {0}):
        return ""
    theirs, ours = max(lengths, key=lambda pair: abs(pair[0] - pair[1]))
    if len({theirs - ours for theirs, ours in lengths}) > 1:
        cause = "The gap varies, so the server resizes or tiles the image in another way"
    elif abs(*gaps) < (ours - text_alone) / 2:
        cause = "The likely cause is another chat template or system prompt"
    else:
        cause = "The server resizes or tiles the image in another way, or adds a long system prompt"
    return f"The server's input has {theirs} tokens, and the twin's {ours}. {cause}."
