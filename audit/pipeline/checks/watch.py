"""Probing a deployment again while a run asks it, so that a change is noticed even if it is undone."""

import threading
import time

import numpy as np

from audit.errors import VictimChanged
from audit.pipeline.checks.probes import Prober
from audit.pipeline.checks.stability import unchanged
from audit.pipeline.jobs import Sink
from audit.results.records import ProbeReplies, Sample
from audit.victims.base import Victim, VictimWrapper

QUERIES_BETWEEN_PROBES, SECONDS_BETWEEN_PROBES = 32, 300


class WatchedVictim(VictimWrapper):
    """A `victim` that `prober` also asks. From the first probe that fails, every query raises `VictimChanged`."""

    def __init__(self, victim: Victim, prober: Prober, then: ProbeReplies) -> None:
        super().__init__(victim)
        self._prober, self._then = prober, then
        self._lock, self._queries, self._probed_at = threading.Lock(), 0, time.monotonic()
        self._change: str | None = None
        self.probes_passed = 0

    def probe(self) -> None:
        """Probes now, unless nothing was asked since the last probe."""
        with self._lock:
            self._probe_if(self._queries > 0)

    def sent(self, canvases: np.ndarray) -> np.ndarray:
        with self._lock:
            overdue = time.monotonic() - self._probed_at > SECONDS_BETWEEN_PROBES
            self._probe_if(overdue or self._queries >= QUERIES_BETWEEN_PROBES)
            self._queries += 1
        return canvases

    def _probe_if(self, due: bool) -> None:
        if due and not self._change:
            check = unchanged(self._prober, self._then)
            self._change = check.detail if check.failed else None
            self._queries, self._probed_at = 0, time.monotonic()
            self.probes_passed += not check.failed
        if self._change:
            raise VictimChanged(self._change)


class WatchedSink:
    """Passes records on, and can void those that no probe has followed."""

    def __init__(self, sink: Sink, victim: WatchedVictim) -> None:
        self._sink, self._victim, self.keep_png = sink, victim, sink.keep_png
        self._probes_passed, self._recent = 0, list[Sample]()

    def record(self, sample: Sample) -> None:
        # A pass rests on the images that resist, and a probe costs little beside their search.
        if sample.box and sample.as_tested.status == "resisted":
            self._victim.probe()
        self._unprobed().append(sample)
        self._sink.record(sample)

    def void(self) -> None:
        changes = {"status": "error", "fault": "changed", "reason": "the victim changed at about this time"}
        for sample in self._unprobed():
            self._sink.record(sample.model_copy(update=changes))

    def _unprobed(self) -> list[Sample]:
        if self._probes_passed != self._victim.probes_passed:
            self._probes_passed, self._recent = self._victim.probes_passed, []
        return self._recent
