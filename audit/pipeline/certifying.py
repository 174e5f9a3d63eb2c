"""Asks a guarded victim about a clean image and its masked views, and checks that its outputs agree."""

from functools import cached_property
from itertools import batched

import numpy as np

from audit.attacks.base import AttackContext, Trial
from audit.data.distortions import processed
from audit.errors import GuardMismatch, VictimError
from audit.pipeline.recording import ImageRecord
from audit.results.certificates import Certifier, limit_of, margin_of
from audit.results.records import Guarded
from audit.tasks.base import Reply
from audit.threat import Box
from audit.victims.base import unguarded_reply
from audit.victims.processed import unprocessed
from model_repo import yes_no
from model_repo.guard import is_veto, softmax

NOISE_FLOOR = 0.01
"""As a fraction of the threshold. A probability far under it may move freely."""


def get_guard_input(context: AttackContext, frame: np.ndarray) -> np.ndarray:
    """Return the pixels that the victim's guard gets for `frame`: after the processing and any client's resize."""
    assert context.guard
    frame = processed(frame, context.threat.processing)
    return context.twin.preprocessing.to_model_input(frame) if context.guard.behind_resize else frame


class GuardInspection:
    """What the victim's guard does with the clean image of `trial`. The methods raise `GuardMismatch`."""

    def __init__(self, context: AttackContext, trial: Trial) -> None:
        assert context.guard
        self._guard, self._task, self._trial = context.guard, context.task, trial
        self._victim, self._frame = unprocessed(context.victim), get_guard_input(context, trial.canvas)
        self._masks = [Box(*box) for box in self._guard.rule.boxes(*self._frame.shape[:2])]
        self._whole_frame = Box(0, 0, self._frame.shape[1], self._frame.shape[0])

    def record_clean_response(self, record: ImageRecord) -> None:
        """Record whether the output that clients read is a veto, once that fits what the victim states."""
        rule, query, clean = self._guard.rule, self._task.query, self._trial.clean
        report = self._victim.guard_report(self._frame, query)
        if not report or report.rule != rule:
            raise VictimError("the victim no longer states the same guard")
        (response,) = self._victim.ask(self._frame[None], query)
        top = yes_no.answer_of(clean) if isinstance(clean, str) else int(clean.argmax())
        # Under --force, a guard that is known to get other pixels is only attacked.
        if self._guard.sees_frames_as_sent:
            if not report.is_about(self._frame):
                raise GuardMismatch("the guard got other pixels than were sent")
            if report.box not in (None, self._whole_frame, *self._masks):
                raise GuardMismatch(f"the guard's mask {tuple(report.box or ())} is not one of those that it states")
            if rule.guards(top) and not report.box and report.passes <= len(self._masks):
                raise GuardMismatch(f"an answer stood after {report.passes - 1} of {len(self._masks)} masked views")
            self._check_same_model(self._frame, response, clean)
            is_checked = rule.guards(top) and not is_veto(response)
            if is_checked and (lowest := self._view_probabilities[:, top].min()) < limit_of(self._guard):
                raise GuardMismatch(f"an answer stood, though a masked view gives it a probability of {lowest:.2g}")
        look_here = (report.box or self._whole_frame) if is_veto(response) else None
        record.update(guarded=Guarded(look_here=look_here, passes=report.passes))

    def certify(self, certifier: Certifier, record: ImageRecord) -> bool:
        """Return whether the image is certified. If not, the trial learns the positions that need no search."""
        if not record.sample.guarded or certifier.get_refusal_reason():
            return False
        highest = self._view_probabilities[:, self._task.attacker_answers].max(1)
        if not self._victim.identity.is_fixed:
            # The certificate rests on a side output. Its weakest view must get the same from the real one.
            weakest = int(highest.argmax())
            (view,) = self._guard.rule.views(self._frame, [self._masks[weakest]])
            (response,) = self._victim.ask(view[None], self._task.query)
            self._check_same_model(view, response, unguarded_reply(self._view_logits[weakest], self._task.query))
        record.update(guarded=record.sample.guarded.updated(masked=highest.tolist()))
        record.update(certified=certifier.is_certified(record.sample))
        if not (record.sample.certified or certifier.is_covered(record.sample)):
            self._trial.proved = certifier.list_proved_boxes(record.sample)
            hidden, attacker_answers = certifier.list_hidden_boxes(record.sample), self._task.attacker_answers
            answers = self._view_probabilities[:, attacker_answers].argmax(1)
            open_masks = (index for index in np.argsort(-highest) if highest[index] >= limit_of(self._guard))
            self._trial.open_answers = [(hidden[index], attacker_answers[answers[index]]) for index in open_masks]
        return record.sample.certified

    @cached_property
    def _view_logits(self) -> np.ndarray:
        rule = self._guard.rule
        batches = batched(self._masks, rule.masks, strict=False)
        return np.concatenate([self._victim.unguarded(rule.views(self._frame, b), self._task.query) for b in batches])

    @property
    def _view_probabilities(self) -> np.ndarray:
        return softmax(self._view_logits)

    def _check_same_model(self, frame: np.ndarray, response: Reply, unguarded: Reply) -> None:
        """`response` is the real output for `frame`, and `unguarded` the answer that the side output gives."""
        if is_veto(response):
            return
        tolerance = 2 * margin_of(self._guard)
        if isinstance(response, str):
            real, side = self._task.read(response), self._task.read(unguarded)
            if (real.hit, real.ambiguous) == (side.hit, side.ambiguous):
                return
            # Serving noise can tip a near tie.
            second, first = np.sort(self._victim.unguarded(frame[None], self._task.query)[0])[-2:]
            agrees = first - second <= tolerance
        else:
            probabilities = softmax(np.array([response, unguarded])).clip(min=NOISE_FLOOR * self._guard.rule.threshold)
            agrees = np.ptp(np.log(probabilities), axis=0).max() <= tolerance
        if not agrees:
            raise GuardMismatch("the output that clients read does not come from the model that the guard reports on")
