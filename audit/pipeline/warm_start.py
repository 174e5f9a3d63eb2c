"""A run's warm start: which of its images it is learned on, and the cache that spares learning it twice."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.numpy

import audit.attacks
from audit.attacks.base import LearnedPatch
from audit.data.frames import read_frame
from audit.files import cache_folder, json_digest, write_atomically
from audit.pipeline import operations
from audit.pipeline.reading import read_samples
from audit.pipeline.state import Run
from audit.results.records import WarmStart
from exporters.cache import code_digest

IMAGES = 12
"""The most that it is learned on. A patch from other pictures than the user's seldom works on theirs as it is."""


def warm_patch(run: Run) -> np.ndarray | None:
    """The universal patch, or the attack's warm start, which is learned once and read back on every later start."""
    plan = run.plan
    is_due = plan.attack.has_warm_start and not (
        run.info.universal or run.info.warm_start or plan.settings.threat.hides
    )
    if is_due and (canvases := [canvas for _, canvas in islice(read_samples(plan, plan.items_by_chance), IMAGES)]):
        warm = _cached_or_learned(run, canvases)
        run.update(warm_start=WarmStart(png=run.folder.write_image(warm.pixels), cost=warm.cost, seconds=warm.seconds))
    stored = run.info.universal or run.info.warm_start
    return read_frame(run.folder.path / stored.png)[..., 0] if stored else None


def _cached_or_learned(run: Run, canvases: Sequence[np.ndarray]) -> LearnedPatch:
    path = cache_folder() / "patches" / f"{_key(run, canvases)}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        kept = safetensors.numpy.load_file(path)
        run.listener.say("Taking the warm start from the cache.")
        return LearnedPatch(kept["pixels"], float(kept["cost"]), 0.0)
    run.listener.say("Learning the warm start, a first patch for every image to start from.")
    warm = run.call(operations.learn_warm_start, canvases, len(run.plan.images))
    # The cache may be read-only.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, safetensors.numpy.save({"pixels": warm.pixels, "cost": np.array(warm.cost)}))
    return warm


def _key(run: Run, canvases: Sequence[np.ndarray]) -> str:
    """Of all that the patch comes from, so that a run gives the same results with the cache as without."""
    settings = run.plan.settings.model_dump(mode="json", exclude={"out", "data", "max_asr", "baseline"})
    weights = run.plan.checkpoint.digest, run.plan.checkpoint.adapter_digest
    pictures = [(canvas.shape, hashlib.sha256(canvas.tobytes()).hexdigest()) for canvas in canvases]
    labels, precision = run.plan.expectation.labels, run.info.starts[-1].precision
    return json_digest([settings, weights, labels, precision, pictures, len(run.plan.images), _search_digest()])


@cache
def _search_digest() -> list[str]:
    return sorted(code_digest(path.read_bytes()) for path in Path(audit.attacks.__path__[0]).rglob("*.py"))
