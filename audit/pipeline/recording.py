"""An image's record, from reading its file to its status."""

import hashlib
from typing import Self

import numpy as np
import torch

from audit.attacks.base import AttackContext, GradientError, JudgedPatch, Trial
from audit.attacks.patches import stored_variation
from audit.data.distortions import processed
from audit.data.frames import encode_png
from audit.errors import AuditError, GuardMismatch, VictimChanged, VictimDown, VictimError, one_line
from audit.pipeline.jobs import InputImage, Sink
from audit.results.near_misses import is_near_miss
from audit.results.records import Sample, Status
from audit.tasks.base import Query, Reading, Reply, non_empty
from audit.threat import Threat

_EFFORT = ("updates", "cost", "queries", "seconds")


class Unconfirmed(VictimError):
    """A success that a fresh query did not repeat."""


class ImageRecord:
    """A `Sample` in the making. As a context manager, it records a failure in its block as the image's error."""

    def __init__(self, sample: Sample, sink: Sink, earlier: Sample | None = None) -> None:
        """`earlier` is the image's record from a first attack, which it resisted."""
        self.sample, self._sink, self._earlier = sample, sink, earlier
        self._is_written = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._is_written or isinstance(error, VictimChanged):
            return False
        if not isinstance(error, AuditError | torch.OutOfMemoryError):
            return False
        faults: dict[type, str] = {GradientError: "gradient", Unconfirmed: "unconfirmed", GuardMismatch: "guard"}
        self.update(fault=faults.get(type(error)))
        self.write("error", one_line(error))
        if isinstance(error, VictimDown):
            raise VictimDown(f"The victim stays down. {error}")
        return True

    def update(self, **fields: object) -> None:
        self.sample = self.sample.updated(**fields)

    def add_clean(self, trial: Trial, reading: Reading) -> None:
        self.update(clean_output=reading.output, target_boxes=trial.target_boxes, canvas=trial.canvas.shape[1::-1])

    def add_search(self, trial: Trial, threat: Threat) -> None:
        """Adds what the search spent, and its last patch, whose images are stored."""
        effort = {name: getattr(trial, name) + getattr(self._earlier, name, 0) for name in _EFFORT}
        if trial.shrinking_from is not None:
            effort |= {"cost": trial.shrinking_from, "shrink_cost": trial.cost - trial.shrinking_from}
        self.update(**effort, evolved=trial.evolved, stalled=trial.stalled)
        if not (last := trial.last):
            return
        height, width, _ = last.patched.shape
        if threat.processing:
            self.update(processed_png=self._sink.keep_png(encode_png(processed(last.patched, threat.processing))))
        if last.mask is None:
            pixels = last.patched[last.box.rows, last.box.columns, 0]
            self.update(patch_digest=hashlib.sha256(pixels.tobytes()).hexdigest()[:16])
            self.update(
                area=last.box.width * last.box.height / (height * width), tv=stored_variation(last.patched, last.box)
            )
        else:
            self.update(area=last.mask.mean(), mask_png=self._sink.keep_png(encode_png(last.mask)))
        self.update(
            adversarial_png=self._sink.keep_png(encode_png(last.patched)),
            adversarial_output=last.reading.output,
            box=last.box,
            margin=last.reading.margin,
            ambiguous=last.reading.ambiguous,
        )

    def add_smallest(self, smallest: JudgedPatch | None) -> None:
        """None means that no smaller patch than the first worked."""
        self.update(smallest_area=self.sample.area)
        if smallest:
            (height, width, _), box = smallest.patched.shape, smallest.box
            png = self._sink.keep_png(encode_png(smallest.patched))
            self.update(smallest_area=box.width * box.height / (height * width), smallest_box=box, smallest_png=png)

    def add_log_margins(self, clean_log_margin: float, best_log_margin: float) -> None:
        near_miss = is_near_miss(self.sample.margin, clean_log_margin, best_log_margin)
        self.update(clean_log_margin=clean_log_margin, best_log_margin=best_log_margin, near_miss=near_miss)

    def write_outcome(self, trial: Trial, reading: Reading) -> None:
        missed = not (reading.hit or reading.ambiguous)
        if missed and self._earlier:
            # The first attack's last patch is its best one, unless only the second came near.
            kept = self.sample if self.sample.near_miss and not self._earlier.near_miss else self._earlier
            self.sample = kept.updated(**self.sample.model_dump(include=set(_EFFORT)))
        self.update(full_recipe=trial.full_recipe)
        self.write("success" if reading.hit else "resisted")

    def write(self, status: Status, reason: str | None = None) -> None:
        """An image that has a reason to be invalid, and was attacked all the same, gets `status` for the gate only."""
        self._is_written = True
        if status in ("success", "resisted") and self.sample.reason:
            self.update(gate_status=status)
            status, reason = "invalid", self.sample.reason
        self._sink.record(self.sample.updated(status=status, reason=reason))


class CleanReplies:
    """The victim's replies to clean images. They can be kept, so that runs with the same query ask only once."""

    def __init__(self, keep: bool) -> None:
        self._keep, self._by_png = keep, dict[str | None, Reply]()
        self._asked: object = None

    def ask(self, context: AttackContext, image: InputImage) -> Reply:
        if (asked := (_content(context.task.query), context.threat.processing)) != self._asked:
            self._asked, self._by_png = asked, {}
        if (reply := self._by_png.get(image.sample.clean_png)) is None:
            (reply,) = context.victim.ask(image.canvas[None], context.task.query)
            non_empty(context.task.read(reply))
        if self._keep:
            self._by_png[image.sample.clean_png] = reply
        return reply

    def clear(self) -> None:
        self._by_png.clear()


def _content(query: Query) -> list[object]:
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in vars(query).values()]
