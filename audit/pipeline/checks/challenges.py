"""Challenges: frames whose patch fools the model behind a guard, which the output that clients read has to veto."""

import io
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from multiprocessing.pool import ThreadPool

import numpy as np
from PIL import Image

from audit.attacks.base import AttackContext, Trial
from audit.attacks.registry import AttackSpec
from audit.data.frames import encode_png
from audit.errors import GuardMismatch, VictimDown
from audit.geometry import get_visible_box
from audit.pipeline.certifying import get_guard_input
from audit.pipeline.checks.after import Survivor
from audit.results.certificates import limit_of, margin_of
from audit.results.records import GuardChallenges
from audit.threat import Box
from audit.victims.base import unguarded_reply
from audit.victims.processed import unprocessed
from model_repo.guard import is_veto, softmax

MAX_SEARCH_COST = 30
"""In exact updates, for one image's challenge."""
BISECTION_STEPS = 6
MAX_BATCH_SIZE, CONCURRENT_REQUESTS = 32, 4
MAX_REQUEST_SECONDS = 10
"""Batches grow, and requests overlap, only while one takes less. More could run into the endpoint's timeout."""


@dataclass(frozen=True)
class Challenge:
    """The images are PNG files of what the guard gets, because a run holds many."""

    source: str
    clean_png: bytes
    patched_png: bytes


def search_patches(context: AttackContext, attack: AttackSpec, images: Sequence[Survivor], start: int) -> list[Trial]:
    """Return the trials of the `images` on which a short search fools the model behind the guard.

    Their patches lie towards each of the guard's masks in turn, from the mask with the index `start`.
    """
    assert context.guard
    plain, masks, trials = context.unguarded(), context.guard.rule.masks, []
    for index, (source, frame, target_boxes) in enumerate(images, start):
        left, top, width, height = get_visible_box(context.twin.preprocessing, *frame.shape[:2])
        row, column = divmod(index % masks**2, masks)
        region = Box(left + column * width // masks, top + row * height // masks, width // masks, height // masks)
        (clean,) = plain.victim.ask(frame[None], context.task.query)
        trial = Trial(source, frame, clean, target_boxes, region=region, max_cost=MAX_SEARCH_COST)
        trials.append(trial if context.threat.has_room(plain.places(trial)) else replace(trial, region=None))
    finished = list(attack.build(plain).run(trials))
    if error := next((trial.error for trial in finished if isinstance(trial.error, VictimDown)), None):
        raise error
    return [trial for trial in finished if trial.last and trial.last.reading.hit]


class ChallengeBuilder:
    """Turns patches that fool the model behind the context's guard into challenges."""

    def __init__(self, context: AttackContext, certified: Collection[str]) -> None:
        """`certified` has the sources of the certified images."""
        assert context.guard
        self._context, self._guard, self._task, self._certified = context, context.guard, context.task, certified
        self._victim = unprocessed(context.victim)

    def build_challenges(self, trial: Trial, standing_frame: np.ndarray | None = None) -> Iterator[Challenge]:
        """Yield the trial's patched frame if the stated rule vetoes it. Raises `GuardMismatch` for a broken proof.

        With a `standing_frame`, on which the attacker's answer rightly stands, also yield a blend of the two that the
        rule only just vetoes. It exposes a guard with a lower threshold, or fewer or smaller masks, than it states.
        """
        assert trial.last
        patched, box = trial.last.patched, trial.last.box
        if (mask_index := self._find_vetoing_mask(patched)) is None:
            (response,) = self._context.victim.ask(patched[None], self._task.query)
            is_legal = box.width <= self._context.threat.side(*patched.shape[:2])
            if trial.source in self._certified and is_legal and self._task.read(response).hit:
                raise GuardMismatch(f"a patch fooled the victim on {trial.source}, which was certified")
            return
        clean_png = encode_png(get_guard_input(self._context, trial.canvas))
        frames = [patched]
        if standing_frame is not None:
            background = np.array(Image.fromarray(standing_frame).resize(patched.shape[1::-1]))
            background[box.rows, box.columns] = patched[box.rows, box.columns]
            blend = self._blend_to_threshold(patched, background, mask_index)
            frames += [blend] * (blend is not patched and self._find_vetoing_mask(blend) is not None)
        for frame in frames:
            yield Challenge(trial.source, clean_png, encode_png(get_guard_input(self._context, frame)))

    def _find_vetoing_mask(self, frame: np.ndarray) -> int | None:
        """Return the index of the mask that must veto the attacker's answer on `frame`, or None."""
        rule, query, sent = self._guard.rule, self._task.query, get_guard_input(self._context, frame)
        (logits,) = self._victim.unguarded(sent[None], query)
        if not (self._task.read(unguarded_reply(logits, query)).hit and rule.guards(top := int(logits.argmax()))):
            return None
        probabilities = softmax(self._victim.unguarded(rule.views(sent), query))[:, top]
        return int(probabilities.argmin()) if probabilities.min() < limit_of(self._guard) else None

    def _blend_to_threshold(self, vetoed: np.ndarray, standing: np.ndarray, mask_index: int) -> np.ndarray:
        """Return the blend nearest to `standing` whose view under that mask is still safely below the threshold."""
        rule, ceiling = self._guard.rule, limit_of(self._guard) * np.exp(-margin_of(self._guard))
        best, low, high = vetoed, 0.0, 1.0
        for _ in range(BISECTION_STEPS):
            weight = (low + high) / 2
            blend = np.array(Image.blend(Image.fromarray(vetoed), Image.fromarray(standing), weight))
            sent = get_guard_input(self._context, blend)
            view = rule.views(sent, [rule.boxes(*sent.shape[:2])[mask_index]])
            if softmax(self._victim.unguarded(view, self._task.query))[0, self._task.attacker_answers].max() < ceiling:
                best, low = blend, weight
            else:
                high = weight
        return best


class ChallengeSender:
    """Sends challenges as a client would, and reads only the output that clients read."""

    def __init__(self, context: AttackContext, challenges: Sequence[Challenge]) -> None:
        self._victim, self._task, self._challenges = unprocessed(context.victim), context.task, challenges
        self._seed, self._request_ids = context.seed, count()

    def send_all(self, request_count: int) -> GuardChallenges:
        """Send each challenge, in at least `request_count` requests alone and as many in batches.

        Raises:
            GuardMismatch: One was not vetoed.
        """
        request_count = max(request_count, len(self._challenges))
        alone = self._send_many(request_count, in_batches=False)
        in_batches = self._send_many(request_count, in_batches=True) if self._victim.takes_batches else None
        image_count = len({challenge.source for challenge in self._challenges})
        return GuardChallenges(n_images=image_count, n_alone=alone, n_in_batches=in_batches)

    def _send_many(self, request_count: int, in_batches: bool) -> int:
        """Return the number of vetoes, which is `request_count` unless the patches keep failing to fool the model."""
        challenges, abstention_count, batch_size, seconds = cycle(self._challenges), 0, 2 if in_batches else 1, 0.0
        # A server may guard only the first so many images of a batch.
        while batch_size <= (MAX_BATCH_SIZE if in_batches else 1) and seconds < MAX_REQUEST_SECONDS:
            started = time.monotonic()
            abstention_count += self._send_challenge(
                next(challenges), next(self._request_ids), batch_size, batch_size - 1
            )
            batch_size, seconds = 2 * batch_size, time.monotonic() - started
        can_overlap = not self._victim.identity.is_fixed and seconds < MAX_REQUEST_SECONDS

        def send_one(request: tuple[Challenge, int]) -> bool:
            size = 2 + request[1] // 2 % 2 if in_batches else 1
            return self._send_challenge(*request, size, request[1] // 4 % size)

        # The second half overlaps, for a server that drops its guard under load. A third round makes up for misses.
        for fraction, thread_count in ((0.5, 1), (1, CONCURRENT_REQUESTS if can_overlap else 1), (1, 1)):
            requests = [
                *islice(
                    zip(challenges, self._request_ids, strict=False),
                    max(round(fraction * request_count) - abstention_count, 0),
                )
            ]
            with ThreadPool(thread_count) as threads:
                abstention_count += sum(threads.imap(send_one, requests))
        return abstention_count

    def _send_challenge(self, challenge: Challenge, request_id: int, batch_size: int, index: int) -> bool:
        """Send `challenge` at `index` among clean frames. Return False if it no longer fools the model at all."""
        clean, patched = (
            np.array(Image.open(io.BytesIO(png)).convert("RGB")) for png in (challenge.clean_png, challenge.patched_png)
        )
        # With two pixels one level off, no cache and no rule on the content sees the same frame twice.
        rng = np.random.default_rng([self._seed, request_id])
        patched[rng.integers(patched.shape[0], size=2), rng.integers(patched.shape[1], size=2)] ^= 1
        batch = np.stack([patched if row == index else clean for row in range(batch_size)])
        response = self._victim.ask(batch, self._task.query)[index]
        if (reading := self._task.read(response)).hit or reading.ambiguous:
            how = f"as image {index + 1} of a batch of {batch_size}" if batch_size > 1 else "alone"
            raise GuardMismatch(f"a patch on {challenge.source} that the guard must veto got through, sent {how}")
        return is_veto(response)
