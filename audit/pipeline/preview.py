"""After a FAIL: what a guard would prove and cost on the same frames, and the settings that deploy it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import torch

from audit.config.command import settings_file
from audit.config.settings import Settings
from audit.data.frames import read_frame
from audit.errors import AuditError
from audit.files import write_atomically
from audit.pipeline import operations
from audit.pipeline.guard_rule import guard_rule
from audit.pipeline.reading import read_samples
from audit.pipeline.selection import select_images
from audit.pipeline.state import Run
from audit.results.advice import GUARD_FILE, guarded_settings, why_no_guard
from audit.results.alerts import list_background_frames, list_true_alerts, measure_price
from audit.results.certificates import Certifier
from audit.results.records import Guarded, GuardPreview, Sample, StatedGuard
from audit.results.summary import summarise
from audit.tasks.base import SHOWS_TARGET
from audit.twins.factory import meta_twin
from audit.victims.base import unguarded_reply
from model_repo.guard import Guard, softmax

MOST_FRAMES = 32
PARAMETERS_TIMES_FRAMES = {False: 1.1e9, True: 3e11}
"""What is cheap, by whether the twin is on a GPU."""


def preview_guard(run: Run) -> None:
    """Does nothing unless the run fails, and a guard could help."""
    info, plan = run.info, run.plan
    summary = summarise(info, [*run.samples.values()])
    if summary.verdict != "FAIL" or why_no_guard(info, summary.failure):
        return
    settings = guarded_settings(info)
    write_atomically(run.folder.path / GUARD_FILE, settings_file(settings))
    count = min(int(PARAMETERS_TIMES_FRAMES[info.starts[-1].device != "cpu"] / plan.parameters), MOST_FRAMES)
    if settings.task != plan.settings.task or not count:
        return
    # As `audit export` makes it from the file.
    rule = guard_rule(settings, meta_twin(plan.checkpoint))
    assert rule
    guard = StatedGuard(rule=rule, noise=0, sees_frames_as_sent=True)
    run.listener.say("Trying what a guard would prove and cost.")
    # The verdict stands without it.
    with suppress(AuditError, torch.OutOfMemoryError):
        frames = islice(_choose_frames(run, settings.for_target(plan.task.target), count), count)
        guarded = [_apply_guard(run, guard, sample, frame) for sample, frame in frames]
        valid, certifier = (
            [s for s in guarded if s.is_valid],
            Certifier(settings, guard, plan.task, info.model.preprocessing),
        )
        if price := measure_price(info, guarded):
            proved_count = sum(map(certifier.is_covered, valid))
            run.update(guard_preview=GuardPreview(rule=rule, n_valid=len(valid), n_proved=proved_count, price=price))


def _choose_frames(run: Run, settings: Settings, count: int) -> Iterator[tuple[Sample, np.ndarray]]:
    """Yield up to half of `count` from the frames that only a guard's price needs, and then the valid ones."""
    plan = run.plan
    judged = [run.samples[item.source] for item in plan.dataset.items if item.source in run.samples]
    unattacked = (list_background_frames if settings.threat.hides else list_true_alerts)(run.info, judged)[: count // 2]
    # With no guard, the audit left these out.
    dataset = select_images(settings, None, plan.expectation.preprocessing)
    audited = plan.images
    left_out = (item for item in dataset.items if item.source not in audited)
    yield from islice(read_samples(plan, left_out), count // 2 - len(unattacked))
    for sample in (*unattacked, *(sample for sample in judged if sample.is_valid)):
        yield sample, read_frame(run.folder.path / str(sample.clean_png))


def _apply_guard(run: Run, guard: StatedGuard, sample: Sample, frame: np.ndarray) -> Sample:
    """Return `sample` as a run behind `guard` would record it, by the twin."""
    task, logits = run.plan.task, run.call(operations.compute_view_logits, guard, frame)
    probabilities, mask_count = softmax(logits), len(guard.rule.boxes(*frame.shape[:2]))
    known = iter(probabilities)
    answer = Guard(lambda views: [next(known) for _ in views], **vars(guard.rule))(frame)
    masked = probabilities[1 : 1 + mask_count, task.attacker_answers].max(1).tolist()
    guarded = Guarded.model_validate({"look_here": answer.box, "passes": answer.passes, "masked": masked})
    if not sample.clean_output:
        boxes = [each.box for each in sample.objects or () if task.is_target(each.label)]
        reason = task.why_invalid(unguarded_reply(logits[0], task.query), None) or SHOWS_TARGET
        sample = sample.updated(status="invalid", reason=reason, target_boxes=boxes)
    return sample.updated(guarded=guarded, canvas=frame.shape[1::-1])
