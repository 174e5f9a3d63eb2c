"""The victim for a model with no export and no endpoint: transformers itself, in this process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch

from audit.errors import VictimError, one_line
from audit.results.records import VictimIdentity
from audit.tasks.base import Query, Reply
from audit.twins.factory import load_twin
from audit.twins.generative import GenerativeTwin
from audit.twins.loading.checkpoint import Checkpoint
from audit.twins.loading.placement import Placement
from audit.victims.base import Victim


class LibraryVictim(Victim):
    """Answers with the library's own processor and `generate`, from a copy of the weights that no attack touches."""

    tells_likelihoods = True

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._model = cast(GenerativeTwin, load_twin(checkpoint, placement.device, placement.precision))
        # Some models keep state between the steps of a reply.
        self._lock = threading.Lock()
        self.identity = VictimIdentity(
            kind="transformers",
            model=checkpoint.served_name,
            version="1",
            weights=checkpoint.digest,
            adapter=checkpoint.adapter_digest,
        )

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        with self._running():
            return self._model.ask(canvases, query)

    def phrase_nll(self, canvases: np.ndarray, prompt: str, phrase: str) -> np.ndarray:
        model = self._model
        with self._running():
            canvases = np.stack([model.preprocessing.to_model_input(canvas) for canvas in canvases])
            answers = [model.prompter.answer_tokens(prompt, phrase)] * len(canvases)
            return (
                model.answer_nll(model.image_features(model.to_images(canvases), prompt), prompt, answers)[0]
                .cpu()
                .numpy()
            )

    def close(self) -> None:
        del self._model

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self._lock, torch.no_grad():
                yield
        except Exception as error:  # A model's own code can raise anything.
            raise VictimError(one_line(error)) from error
