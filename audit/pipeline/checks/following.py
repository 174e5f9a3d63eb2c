"""Making the twin do what a server does to prompts, images and weights. It states none, so its replies decide."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from audit.errors import VictimError
from audit.pipeline.checks.fit import Exchange, Fit, fit_of
from audit.pipeline.checks.probes import Prober
from audit.tasks.base import Query
from audit.twins.generative import GenerativeTwin
from audit.twins.llama_cpp import FollowsLlamaCpp, LlamaCppLayout
from audit.twins.quantisation import round_to_q4_if

NEAR_ENOUGH = 0.01
"""Nats per token. A twin that is this near has nothing to gain from rounding."""


def follow_server(twin: GenerativeTwin, prober: Prober, captions: Sequence[Exchange]) -> tuple[Fit, list[str]]:
    """Returns the twin's fit to the captions afterwards, and what it now follows, in words."""
    query, is_llama_cpp = prober.open_query, captions[0][1].from_llama_cpp
    of_text = _follow_text(twin, query, captions)
    layouts = _likely_layouts(twin, str(query.prompt), captions)
    telling = captions
    if len(layouts) > 1:
        with suppress(VictimError):
            telling = [(strip_of(prober), prober.victim.complete(strip_of(prober), query))]

    def best_layout() -> tuple[Fit, LlamaCppLayout | None]:
        def distance(layout: LlamaCppLayout | None) -> float:
            return fit_of(_following(twin, layout), query, telling).distance

        best = min(layouts, key=distance) if len(layouts) > 1 else layouts[0]
        return fit_of(_following(twin, best), query, captions), best

    found = [best_layout()]

    def is_much_nearer() -> bool:
        found.append(best_layout())
        return found[1][0].distance < found[0][0].distance / 2

    may_be_q4 = is_llama_cpp and (prober.victim.weight_bits or 0) < 8 and found[0][0].distance > NEAR_ENOUGH
    rounded = may_be_q4 and round_to_q4_if(twin.model, is_much_nearer)
    fit, layout = found[-1] if rounded else found[0]
    _following(twin, layout)
    return fit, [str(each) for each in (*of_text, layout, rounded and "the rounding of Q4_0 weights") if each]


def _follow_text(twin: GenerativeTwin, query: Query, captions: Sequence[Exchange]) -> list[str]:
    """Adds or drops the start token, and drops the repetition penalty, where the server does. Returns which, in words.

    vLLM's chat API adds no start token and applies the penalty. Triton's vLLM backend does the opposite of both.
    """
    prompt, prompter, processor = str(query.prompt), twin.prompter, twin.checkpoint.processor
    if not processor:
        return []
    own, stated, (canvas, reply) = prompter.form, processor.model_dump(), captions[0]
    changes: dict[str, dict[str, Any]] = {}
    if "add_special_tokens" not in stated and prompter.tokenizer.encode("").ids:
        words = f"the server in {'leaving out' if own.add_special_tokens else 'adding'} a start token"
        changes[words] = {"add_special_tokens": not own.add_special_tokens}
    if "repetition_penalty" not in stated and own.repetition_penalty != 1:
        changes["the server in applying no repetition penalty"] = {"repetition_penalty": 1.0}

    def misfit() -> tuple[int, float]:
        miscount = abs(twin.prompt_length(canvas, prompt) - reply.prompt_tokens) if reply.prompt_tokens else 0
        return miscount, fit_of(twin, query, captions).distance

    followed, best = list[str](), misfit() if changes else (0, 0.0)
    for words, change in changes.items():
        before, prompter.form = prompter.form, replace(prompter.form, **change)
        if (found := misfit()) < best:
            best, followed = found, [*followed, words]
        else:
            prompter.form = before
    return followed


def _likely_layouts(twin: GenerativeTwin, prompt: str, captions: Sequence[Exchange]) -> list[LlamaCppLayout | None]:
    """Those whose inputs come nearest to the server's in length, with padding and without. None is the twin's own."""
    if not isinstance(twin, FollowsLlamaCpp):
        return [None]
    counted = [(canvas, reply.prompt_tokens) for canvas, reply in captions if reply.prompt_tokens]

    def miss(layout: LlamaCppLayout | None) -> int:
        return sum(abs(_following(twin, layout).prompt_length(canvas, prompt) - count) for canvas, count in counted)

    is_llama_cpp = captions[0][1].from_llama_cpp
    if not is_llama_cpp and not miss(None):
        return [None]
    misses = {layout: miss(layout) for layout in twin.llama_cpp_layouts()}
    # Behind a gateway that hides what the server is, only the very length shows llama.cpp.
    least = min(misses.values()) if is_llama_cpp else 0
    nearest: list[LlamaCppLayout | None] = [layout for layout, missed in misses.items() if missed == least]
    return nearest[:2] or [None]


def strip_of(prober: Prober) -> np.ndarray:
    """A narrow image, on which padding and stretching differ by more than quantised weights do."""
    frame = prober.canvases[0]
    return frame[len(frame) // 6 :][: len(frame) // 8]


def _following(twin: GenerativeTwin, layout: LlamaCppLayout | None) -> GenerativeTwin:
    if isinstance(twin, FollowsLlamaCpp):
        twin.follow_layout(layout)
    return twin
