"""The stage that tests a guard by what the deployment does with patches that fool the model behind it."""

from collections.abc import Sequence
from itertools import batched, chain, zip_longest

import numpy as np

from audit.data.frames import read_frame
from audit.errors import GuardMismatch, VictimError
from audit.pipeline import operations
from audit.pipeline.checks import after
from audit.pipeline.checks.challenges import Challenge
from audit.pipeline.checks.guard import report_bypass
from audit.pipeline.checks.stability import unusable
from audit.pipeline.state import Run
from audit.pipeline.warm_start import warm_patch
from audit.results.alerts import is_kept, list_background_frames, list_true_alerts
from audit.results.comparison import old_patches
from audit.results.gates import count_scenes_needed
from audit.results.records import Check, GuardChallenges, Sample
from audit.results.skips import count_challenge_requests
from audit.results.summary import get_skip_allowance
from audit.text import counted

IMAGES_PER_CALL = 8
MIN_CHALLENGED_IMAGES = 40


def challenge_guard(run: Run, resisted: Sequence[Sample]) -> list[bool]:
    """Record the checks of the guard on the `resisted` images.

    Returns:
        For each patch that fooled the twin, whether it fooled the model behind the guard.
    """
    run.listener.say("Testing the guard with patches that fool the model behind it.")
    ordered, certified = _sort_by_risk(resisted), {sample.source for sample in resisted if sample.certified}
    first = read_survivors(run, ordered[: after.FEW_IMAGES + 1])
    transferred: list[bool] = []
    try:
        if broken := sorted(old_patches(run.info.baseline)[0] & certified):
            raise GuardMismatch(f"a baseline's patch fooled the victim on {broken[0]}, which was certified")
        check, transferred, challenges = run.call(operations.try_guard, first, certified, warm_patch(run))
        run.add_checks(check)
        run.add_checks(_send_challenges(run, ordered, certified, challenges))
    except GuardMismatch as error:
        run.add_checks(report_bypass(str(error)))
    except VictimError as error:
        run.add_checks(unusable("veto", error))
    return transferred


def read_survivors(run: Run, samples: Sequence[Sample]) -> list[after.Survivor]:
    return [after.Survivor(sample.source, _read_clean_frame(run, sample), sample.target_boxes) for sample in samples]


def _send_challenges(run: Run, ordered: Sequence[Sample], certified: set[str], challenges: list[Challenge]) -> Check:
    """Add a challenge for each of the `ordered` images to `challenges`, send them all, and return the check."""
    info, settings, samples = run.info, run.info.settings, list(run.samples.values())
    assert info.guard
    if not any(map(info.guard.rule.guards, run.plan.task.attacker_answers)):
        run.update(guard_challenges=GuardChallenges(n_images=0, n_alone=None, n_in_batches=None))
        return Check(name="veto", outcome="passed", detail="The guard is for other answers than the attacker wants.")
    allowance, request_count = get_skip_allowance(info, samples), 0
    if not info.victim.is_fixed:
        limit = min(settings.max_asr or 1, settings.max_rise if info.baseline else 1)
        request_count = count_challenge_requests(allowance, limit)
        # As many as a pass rests on, so that a fault on more images than the limit allows would show.
        image_count = max(count_scenes_needed(limit) if allowance else 0, MIN_CHALLENGED_IMAGES)
        list_expected_frames = list_background_frames if settings.threat.hides else list_true_alerts
        standing = [sample for sample in list_expected_frames(info, samples) if is_kept(sample)]
        for index, batch in enumerate(batched(ordered[:image_count], IMAGES_PER_CALL, strict=False)):
            start = index * IMAGES_PER_CALL
            # One blend for each mask.
            indices = range(start, min(start + len(batch), info.guard.rule.masks**2)) if standing else ()
            frames = [_read_clean_frame(run, standing[mask_index % len(standing)]) for mask_index in indices]
            images = read_survivors(run, batch)
            challenges += run.call(operations.find_challenges, images, start, frames, certified, warm_patch(run))
    if not challenges:
        return Check(name="veto", outcome="untestable", detail="No patch was found that the guard would have to veto.")
    sent = run.call(operations.send_challenges, challenges, request_count)
    run.update(guard_challenges=sent)
    batches = "" if sent.n_in_batches is None else f" and {sent.n_in_batches:,} in batches"
    detail = (
        f"Patches on {counted(sent.n_images, 'image')} fooled the model behind the guard. The output that clients read"
        f" vetoed them in every request: {sent.n_alone:,} alone{batches}."
    )
    return Check(name="veto", outcome="passed" if sent.n_alone else "untestable", detail=detail)


def _sort_by_risk(resisted: Sequence[Sample]) -> list[Sample]:
    """Return the certified images first, with frame sizes taking turns, and the weakest certificate of each first."""
    by_size: dict[object, list[Sample]] = {}
    for sample in sorted(resisted, key=lambda s: -max((s.guarded and s.guarded.masked) or [0])):
        by_size.setdefault(sample.canvas, []).append(sample)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_size.values())))
    return sorted(in_turn, key=lambda sample: not sample.certified)


def _read_clean_frame(run: Run, sample: Sample) -> np.ndarray:
    return read_frame(run.folder.path / str(sample.clean_png))
