"""A victim behind what happens to a frame before the server gets it: processing, and a client's resize."""

import numpy as np

from audit.data.distortions import processed
from audit.threat import Processing
from audit.victims.base import Victim, VictimWrapper
from model_repo.preprocessing import Preprocessing


class ProcessedVictim(VictimWrapper):
    def __init__(self, victim: Victim, processing: Processing) -> None:
        super().__init__(victim)
        self._processing = processing

    def sent(self, canvases: np.ndarray) -> np.ndarray:
        return np.stack([processed(canvas, self._processing) for canvas in canvases])


class ResizingClient(VictimWrapper):
    """The client of a server that takes only the model's input."""

    def __init__(self, victim: Victim, preprocessing: Preprocessing) -> None:
        super().__init__(victim)
        self._preprocessing = preprocessing

    def sent(self, canvases: np.ndarray) -> np.ndarray:
        return np.stack([self._preprocessing.to_model_input(canvas) for canvas in canvases])


def accept_frames(victim: Victim, preprocessing: Preprocessing) -> Victim:
    """Return `victim`, which is prepared, as one that takes frames of any size."""
    return victim if victim.resizes else ResizingClient(victim, preprocessing)


def behind(processing: Processing | None, victim: Victim) -> Victim:
    """The victim, with every canvas processed before it is sent."""
    return ProcessedVictim(victim, processing) if processing else victim


def unprocessed(victim: Victim) -> Victim:
    return victim.inner if isinstance(victim, ProcessedVictim) else victim
