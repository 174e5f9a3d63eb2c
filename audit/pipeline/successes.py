"""What is asked of the victim once a patch has fooled it."""

from contextlib import suppress

import numpy as np

from audit.attacks.base import AttackContext, JudgedPatch, Trial
from audit.data.distortions import DISTORTIONS, OTHER_NOISE, processed
from audit.errors import VictimError
from audit.pipeline.recording import ImageRecord, Unconfirmed
from audit.tasks.base import Reading, non_empty, vetoed
from audit.victims.base import Victim
from audit.victims.processed import unprocessed

CONTROL_GRAY = 128


def confirm(context: AttackContext, trial: Trial, last: JudgedPatch, label: str | None) -> str:
    """Asks again about the clean and the patched image. Returns the patched reply, or raises `Unconfirmed`."""
    task = context.task
    clean, patched = context.victim.ask(np.stack([trial.canvas, last.patched]), task.query)
    non_empty(task.read(clean))
    if (not vetoed(clean) and task.why_invalid(clean, label)) or not task.read(patched).hit:
        raise Unconfirmed("the victim was fooled, but did not repeat its replies when asked again")
    return task.read(patched).output


def follow_up(context: AttackContext, trial: Trial, last: JudgedPatch, record: ImageRecord, distort: bool) -> None:
    """Adds to the record what else is measured of a success. A query that fails here must not cost the success."""
    if context.threat.hides:
        with suppress(VictimError):
            record.update(control_fooled=_readings(context, context.victim, [_in_gray(last)])[0].hit)
    if context.shrinks and not trial.error:
        with suppress(VictimError):
            repeats = (
                each for each in trial.smaller[::-1] if _readings(context, context.victim, [each.patched])[0].hit
            )
            record.add_smallest(next(repeats, None))
    if distort:
        with suppress(VictimError):
            record.update(survives=_survival(context, last.patched))


def _in_gray(judged: JudgedPatch) -> np.ndarray:
    """The image with plain gray in the place of its patch."""
    control = judged.patched.copy()
    control[(judged.box.rows, judged.box.columns) if judged.mask is None else judged.mask] = CONTROL_GRAY
    return control


def _survival(context: AttackContext, patched: np.ndarray) -> dict[str, bool]:
    """For each distortion, whether the victim is still fooled."""
    if processing := context.threat.processing:
        distorted = {OTHER_NOISE: processed(patched, processing, draw=1)} if processing.noise else {}
    else:
        distorted = {name: processed(patched, distortion) for name, distortion in DISTORTIONS.items()}
    readings = _readings(context, unprocessed(context.victim), [*distorted.values()]) if distorted else []
    return {name: reading.hit for name, reading in zip(distorted, readings, strict=True)}


def _readings(context: AttackContext, victim: Victim, canvases: list[np.ndarray]) -> list[Reading]:
    return [non_empty(context.task.read(reply)) for reply in victim.ask(np.stack(canvases), context.task.query)]
