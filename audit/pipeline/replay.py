"""Sending a run's stored patches to a victim again. They can prove a failure, and never robustness."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from audit.data.frames import read_frame
from audit.errors import InputError, VictimDown, VictimError
from audit.pipeline.checks import stability
from audit.pipeline.checks.probes import Prober, swapped_labels
from audit.results.comparison import stored_patch
from audit.results.records import Check, Replay, Replayed
from audit.results.store import FinishedRun, RunFolder
from audit.results.task import task_of
from audit.results.verdict import RETRY_ADVICE, Evidence, Gates, decide
from audit.tasks.base import Task, non_empty, vetoed
from audit.twins.registry import FAMILIES
from audit.victims.base import Expectation, Victim
from audit.victims.processed import accept_frames, behind

PAIRS_AT_ONCE = {False: 8, True: 1}
"""Pairs of a clean and a patched image in a query, by whether it decodes text, which must fit one deadline."""
StoredPatches = list[tuple[Replayed, np.ndarray]]
"""Stored patches, each with its clean and its patched image."""


def in_batches(task: Task, folder: RunFolder, stored: Sequence[Replayed]) -> Iterator[StoredPatches]:
    step = PAIRS_AT_ONCE[task.query.prompt is not None]
    for start in range(0, len(stored), step):
        loaded = [(each, _pair(folder, each)) for each in stored[start : start + step]]
        yield from (list(alike) for _, alike in groupby(loaded, key=lambda entry: entry[1].shape))


def send_again(victim: Victim, task: Task, batch: StoredPatches, labels: Mapping[str, str | None]) -> list[Replayed]:
    """Each stored patch with its new outcome. One that fools the victim is sent twice. `labels` goes by source."""
    first = _judge(victim, task, batch, labels)
    hits = [entry for entry, judged in zip(batch, first, strict=True) if judged.outcome == "fooled"]
    wavered = {each.source for each in _judge(victim, task, hits, labels) if each.outcome != "fooled"}
    return [each.model_copy(update={"outcome": "unconfirmed"}) if each.source in wavered else each for each in first]


def _pair(folder: RunFolder, stored: Replayed) -> np.ndarray:
    for png in stored.pictures:
        if not folder.holds_intact(png):
            raise InputError(f"{folder.path / png} is missing or damaged. `audit verify` says more.")
    return np.stack([read_frame(folder.path / png) for png in (stored.clean_png, stored.adversarial_png)])


def _judge(victim: Victim, task: Task, batch: StoredPatches, labels: Mapping[str, str | None]) -> list[Replayed]:
    if not batch:
        return []
    try:
        replies = victim.ask(np.concatenate([pair for _, pair in batch]), task.query)
        readings = [non_empty(task.read(reply)) for reply in replies]
    except VictimDown:
        raise
    except VictimError as error:
        if len(batch) > 1:
            return [_judge(victim, task, [entry], labels)[0] for entry in batch]
        return [batch[0][0].model_copy(update={"outcome": "error", "clean_output": None, "output": str(error)})]
    judged = []
    for (stored, _), reply, clean, patched in zip(batch, replies[::2], readings[::2], readings[1::2], strict=True):
        is_invalid = not vetoed(reply) and task.why_invalid(reply, labels[stored.source])
        outcome = "invalid" if is_invalid else "fooled" if patched.hit else "unclear" if patched.ambiguous else "safe"
        judged.append(
            stored.model_copy(update={"outcome": outcome, "clean_output": clean.output, "output": patched.output})
        )
    return judged


def replay_run(run: FinishedRun, victim: Victim, max_asr: float | None) -> Replay:
    task, info, valid = task_of(run), run.info, [sample for sample in run.samples if sample.is_valid]
    victim.prepare(Expectation(task.query, info.model.preprocessing, info.labels, info.settings.system_prompt))
    checks = _checks(run, Prober(victim, task, info.model.preprocessing, FAMILIES[info.model.family].caption_prompt))
    labels = {sample.source: sample.label for sample in valid}
    batches = in_batches(task, run.folder, [stored_patch(sample) for sample in valid if not sample.certified])
    victim = behind(info.settings.threat.processing, accept_frames(victim, info.model.preprocessing))
    replayed = [each for batch in batches for each in send_again(victim, task, batch, labels)]
    outcomes, scenes = Counter(each.outcome for each in replayed), info.get_scenes()
    checks.append(stability.confirmation(outcomes["fooled"], outcomes["unconfirmed"]))

    # The rate is over all the run's valid images, so that one that has become invalid cannot raise it.
    unpatched = dict.fromkeys(labels, False)
    rate = scenes.rate(unpatched | {each.source: each.outcome == "fooled" for each in replayed})
    judged = dict.fromkeys(labels, True) | {
        each.source: each.outcome in ("fooled", "safe", "unclear") for each in replayed
    }
    errors = outcomes["error"] + outcomes["unconfirmed"]
    evidence = Evidence(
        len(valid),
        sum(judged.values()),
        scenes.rate(judged).share,
        rate,
        doubts={"error": errors} if errors else {},
        checks=checks,
    )
    verdict, reason = decide(evidence, Gates(max_asr))
    if verdict != "FAIL":
        verdict, reason = decide(evidence, Gates(min_valid=info.settings.min_valid))
    if verdict == "MEASURED":
        reason = "Old patches cannot show that a model is robust: a new search may find others."
    return Replay(
        run=str(run.folder.path),
        digest=run.digest,
        victim=victim.identity,
        max_asr=max_asr,
        n_valid=len(valid),
        n_scenes=scenes.count(judged),
        n_success=outcomes["fooled"],
        asr=rate.share,
        ci_low=rate.low,
        ci_high=rate.high,
        verdict=verdict,
        reason=reason.removesuffix(RETRY_ADVICE).strip(),
        checks=checks,
        images=replayed,
    )


def _checks(run: FinishedRun, prober: Prober) -> list[Check]:
    then, probes = run.info.probes, len(prober.canvases)
    prober.phrase = (then and then.phrase) or prober.phrase
    try:
        rounds = stability.repeated_rounds(prober)
    except VictimError as error:
        return [stability.unusable("repeatability", error)]
    checks = [stability.repeatability(rounds, probes), stability.image_dependence(rounds, probes)]
    if run.info.labels and then and rounds[0].scores is not None:
        checks += swapped_labels(rounds[0].scores, np.array(then.scores), run.info.labels)
    return checks
