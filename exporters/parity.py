"""An export must answer as PyTorch does."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from audit.data.samples import DEMONSTRATION_CLASSES, probe_frames
from audit.errors import ParityError
from audit.tasks.base import Query
from audit.tasks.classification import TEMPLATES
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin
from audit.twins.generative import GenerativeTwin
from model_repo.manifest import Manifest
from model_repo.runtime import Runtime

TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}
"""The largest error in a logit, as a share of the logits' range."""

_PROMPT = "Describe the image"
_STEPS = 8


@dataclass(frozen=True)
class Reference:
    """PyTorch's answers, taken first so that the twin can be freed before the graphs are loaded."""

    canvases: np.ndarray
    query: Query
    logits: list[np.ndarray]
    tokens: list[list[int]] = field(default_factory=list)


@torch.no_grad()
def take_reference(twin: Twin) -> Reference:
    # Two different images of one size, not square, so that they make one batch.
    canvases = np.stack([twin.preprocessing.canvas(frame[:288, :384]) for frame in probe_frames()[:2]])
    if not isinstance(twin, GenerativeTwin):
        query = twin.class_query(DEMONSTRATION_CLASSES, TEMPLATES[:2]) if isinstance(twin, ContrastiveTwin) else Query()
        return Reference(canvases, query, [np.asarray(reply) for reply in twin.ask(canvases, query)])
    tokens = [twin.generate(canvas, _PROMPT, _STEPS) for canvas in canvases]
    features = twin.image_features(twin.to_images(canvases[:1]), _PROMPT)
    logits = twin.answer_logits(features, _PROMPT, twin.ids(tokens[0])[None])
    return Reference(canvases, Query(_PROMPT, _STEPS), list(logits.cpu().numpy()), tokens)


def check_parity(folder: Path, reference: Reference, precision: str, device: str = "cpu") -> float:
    """The largest relative error in a logit. Raises `ParityError` if that, or any decoded token, is off."""
    manifest = replace(Manifest.read(folder), device=device)
    runtime, tolerance = Runtime(folder, manifest), TOLERANCE[precision]
    if reference.tokens:
        try:
            _check_decoding(runtime, reference, tolerance)
            served = runtime.generator.answer_logits(reference.canvases[:1], _PROMPT, reference.tokens[0])
        except FloatingPointError as overflow:
            raise ParityError("The export's logits are not finite.") from overflow
    else:
        tokens = reference.query.class_tokens
        request = {"image": reference.canvases} | ({} if tokens is None else {"class_tokens": tokens})
        served = runtime.infer(request, "logits")
    expected = np.stack(reference.logits)
    error = float(np.abs(served - expected).max() / max(np.ptp(expected), 1))
    if not error <= tolerance:
        raise ParityError(f"The export's logits differ from PyTorch's by {error:.2g} of their range.")
    return error


def _check_decoding(runtime: Runtime, reference: Reference, tolerance: float) -> None:
    replies = runtime.generator.generate(reference.canvases, _PROMPT, _STEPS)
    for canvas, served, expected in zip(reference.canvases, replies, reference.tokens, strict=True):
        if served == expected:
            continue
        step = next(i for i, pair in enumerate(zip(served, expected, strict=False)) if pair[0] != pair[1])
        logits = runtime.generator.answer_logits(canvas[None], _PROMPT, expected[: step + 1])[0, -1]
        # Rounding may break a near tie either way.
        if logits.max() - logits[[served[step], expected[step]]].min() > tolerance * np.ptp(logits):
            text = runtime.generator.prompter.reply_text
            raise ParityError(f"The export decodes {text(served)!r} where PyTorch gives {text(expected)!r}.")
