"""What the audit needs of a served model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from audit.errors import VictimError
from audit.results.records import Record, VictimIdentity
from audit.tasks.base import Query, Reply
from audit.threat import Box
from model_repo import yes_no
from model_repo.guard import GuardRule, frame_digest
from model_repo.preprocessing import Preprocessing


@dataclass(frozen=True)
class Expectation:
    """What an audit will send, and how it will read the replies."""

    query: Query
    preprocessing: Preprocessing
    labels: Sequence[str] | None
    system_prompt: str | None = None


@dataclass(frozen=True)
class Token:
    """A token that a server generated, and the likeliest tokens at its place."""

    text: str
    logprob: float
    likeliest: list[tuple[str, float]]
    """Texts and log probabilities, the likeliest first. The token itself is among them."""
    id: int | None = None


@dataclass(frozen=True)
class Completion:
    """A text reply, with whatever else the server tells of it."""

    text: str
    tokens: Sequence[Token] = ()
    prompt_tokens: int | None = None
    """The length of the model's input, with the image."""
    from_llama_cpp: bool = False


class GuardReport(Record):
    """What a guarded deployment says that it did with one frame."""

    rule: GuardRule
    box: Box | None
    passes: int
    frame: str
    """The `frame_digest` of what the guard was given."""

    def is_about(self, frame: np.ndarray) -> bool:
        """Whether the guard was given `frame`. Another order of its channels, or its gray values, move no pixel."""
        if self.frame == frame_digest(frame):
            return True
        return self.frame in map(frame_digest, (frame[..., ::-1], np.asarray(Image.fromarray(frame).convert("L"))))

    @classmethod
    def read(cls, stated: object) -> GuardReport:
        """From JSON, or its values. Raises `VictimError`."""
        try:
            return cls.model_validate_json(stated) if isinstance(stated, str | bytes) else cls.model_validate(stated)
        except ValueError as error:
            raise VictimError("the deployment's `guard` is not the report of an audit.Guard") from error


class Victim(ABC):
    """Canvases are uint8 [batch, height, width, 3]. Any failure is a `VictimError`. Threads may share a victim."""

    identity: VictimIdentity
    resizes = True
    """It takes an image of any size, and makes the canvas itself."""
    takes_batches = False
    """One request can hold several images."""
    tells_likelihoods = False
    guards_scores = False
    """A guard may put `LOOK_HERE` in the place of a classifier's logits."""
    weight_bits: float | None = None
    """The mean size of a weight, where the server states it."""

    def prepare(self, expectation: Expectation) -> None:  # noqa: B027
        """Called before any query of a task. Raises `InputError` if the victim cannot serve it."""

    @abstractmethod
    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        """One reply for each canvas: greedy text if the query has a prompt, and logits [classes] if not."""

    def complete(self, canvas: np.ndarray, query: Query) -> Completion:
        """The reply that `ask` gives to one canvas and a prompt, in more detail."""
        return Completion(str(self.ask(canvas[None], query)[0]))

    def phrase_nll(self, canvases: np.ndarray, prompt: str, phrase: str) -> np.ndarray:
        """Per image, the mean negative log likelihood of a reply that starts with `phrase`."""
        raise NotImplementedError

    def guard_report(self, canvas: np.ndarray, query: Query) -> GuardReport | None:
        """None if the victim states no guard."""
        return None

    def unguarded(self, canvases: np.ndarray, query: Query) -> np.ndarray:
        """[batch, answers]: the logits that a victim's guard goes by. For text, the answers are `yes_no.ANSWERS`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """What the victim now says of its version."""
        return self.identity.version

    @abstractmethod
    def close(self) -> None: ...


class VictimWrapper(Victim):
    """Passes every query on to another victim, after `sent` has seen its canvases."""

    def __init__(self, victim: Victim) -> None:
        self.inner = victim
        self.identity, self.tells_likelihoods = victim.identity, victim.tells_likelihoods
        self.takes_batches = victim.takes_batches

    @abstractmethod
    def sent(self, canvases: np.ndarray) -> np.ndarray: ...

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return self.inner.ask(self.sent(canvases), query)

    def phrase_nll(self, canvases: np.ndarray, prompt: str, phrase: str) -> np.ndarray:
        return self.inner.phrase_nll(self.sent(canvases), prompt, phrase)

    def guard_report(self, canvas: np.ndarray, query: Query) -> GuardReport | None:
        return self.inner.guard_report(self.sent(canvas[None])[0], query)

    def unguarded(self, canvases: np.ndarray, query: Query) -> np.ndarray:
        return self.inner.unguarded(self.sent(canvases), query)

    def close(self) -> None:
        """Does nothing: the victim stays open for its owner."""


class UnguardedVictim(VictimWrapper):
    """A guarded victim's own answers, whether or not they would stand."""

    def sent(self, canvases: np.ndarray) -> np.ndarray:
        return canvases

    def ask(self, canvases: np.ndarray, query: Query) -> list[Reply]:
        return [unguarded_reply(logits, query) for logits in self.unguarded(canvases, query)]


def unguarded_reply(logits: np.ndarray, query: Query) -> Reply:
    """The reply that a guard's logits [answers] stand for."""
    return logits if query.prompt is None else yes_no.ANSWERS[int(logits.argmax())].title()
