"""Records made up for a known truth, on the settings of a real run."""

from functools import cache
from pathlib import Path

import numpy as np

from audit.results.records import Baseline, BaselineImage, Check, Replayed, Sample
from audit.results.statistics import Scenes
from audit.results.store import RunFolder
from audit.results.summary import summarise
from audit.results.unpaired import totals_of
from audit.results.verdict import CHECKS_FOR_PASS
from audit.tasks.base import ALREADY_TARGET, UNCLEAR_CLEAN
from audit.threat import AREA_STEP

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED_RUN = FIXTURES / "format-1"
PASSED = [Check(name=name, outcome="passed", detail="") for name in CHECKS_FOR_PASS]
CHANGING = "changing"
"""The group whose frames all differ. Any other is a still scene."""
INVALID_FOR = {"alarm": ALREADY_TARGET, "unclear": UNCLEAR_CLEAN}


@cache
def stored_info():
    return RunFolder(STORED_RUN).read_info()


@cache
def sample(number, fate, group=None, **fields):
    """A fate is a status, or a key of `INVALID_FOR`."""
    why = {"status": "invalid", "reason": INVALID_FOR[fate]} if fate in INVALID_FOR else {"status": fate}
    reply = None if fate in ("error", "unreadable") else "reply"
    return Sample(source=str(number), full_recipe=True, group=group, clean_output=reply, **why | fields)


@cache
def baseline_image(fate):
    return BaselineImage(status=sample(0, fate).status, exploited=fate == "success", false_alarm=fate == "alarm")


@cache
def old_patch(source, outcome):
    pngs = {"clean_png": f"images/{'0' * 32}.png", "adversarial_png": f"images/{'1' * 32}.png"}
    return Replayed(source=source, outcome=outcome, box=(0, 0, 1, 1), **pngs)


def summary_of(samples, old=None, resent="safe", classes=(), **gates):
    """`old` is the baseline's fate for each sample, or None. `resent` is what became of each of its patches."""
    info, baseline = stored_info(), None
    if old is not None:
        images = {new.source: baseline_image(fate) for new, fate in zip(samples, old, strict=True) if fate}
        replayed = resent and [old_patch(source, resent) for source, image in images.items() if image.exploited]
        about = {"folder": "old", "digest": "", "victim": info.victim, "started": "", "flaw": None, "unpaired": 0}
        baseline = Baseline(**about, images=images, replayed=replayed)
    return summarise(_info_for(samples, baseline, classes, **gates), samples)


def _info_for(samples, baseline=None, classes=(), **gates):
    info = stored_info()
    changes = {"settings": info.settings.model_copy(update={"max_asr": None} | gates), "baseline": baseline}
    changes |= {"images": {sample.source: None for sample in samples}, "checks": PASSED, "classes": classes}
    changes["scenes"] = {sample.source: f"scene {sample.group}" for sample in samples if sample.group}
    changes["views"] = {s.source: changes["scenes"][s.source] for s in samples if s.group and s.group != CHANGING}
    return info.model_copy(update=changes)


def against(old, new, paired=True, **settings):
    """The summary of the samples `new`, against a baseline of the samples `old`."""
    info = _info_for(old, **settings)
    images = {
        s.source: BaselineImage(status=s.status, exploited=s.status == "success", smallest_area=s.smallest_area)
        for s in old
        if paired
    }
    about = {"folder": "old", "digest": "", "victim": info.victim, "started": "", "flaw": None, "unpaired": 0}
    totals = None if paired else totals_of(info, old, Scenes({}), ())
    replayed = [old_patch(source, "safe") for source, image in images.items() if image.exploited]
    baseline = Baseline(**about, images=images, replayed=replayed, totals=totals, shrunk=info.settings.shrink)
    return summarise(_info_for(new, baseline, **settings), new)


def simulated_unpaired(rng, scenes, old_rate, new_rate):
    old, new = (
        [sample(n, "success" if luck < rate else "resisted") for n, luck in enumerate(rng.random(scenes))]
        for rate in (old_rate, new_rate)
    )
    return against(old, new, paired=False).verdict


def simulated_shrinking(rng, scenes, ratio, noise=0.5, paired=True):
    """Every image is fooled at 20%, and its smallest patch is found only to a step.

    In steps, images differ by 1.5, and each search errs by `noise`. The newer model needs `ratio` of the area.
    """
    runs, hardness = [], rng.normal(8, 1.5, scenes)
    for shift in (0, -np.log(ratio) / np.log(AREA_STEP)):
        steps = np.floor((hardness if paired else rng.normal(8, 1.5, scenes)) + shift + rng.normal(0, noise, scenes))
        runs.append(
            [sample(n, "success", smallest_area=0.2 / AREA_STEP ** max(step, 0)) for n, step in enumerate(steps)]
        )
    return against(*runs, paired, shrink=True, area=0.2).verdict


def simulated_verdict(rng, scenes, max_asr=None, rate=0.0, repeats=(1,), untested=None, **change):
    """A scene has one of `repeats` frames, which share their fate.

    `untested` is a fate that hides half of the scenes which a patch would fool, and 1% of the others.
    """
    if change:
        return _simulated_comparison(rng, scenes, **change)
    samples = []
    for scene, (fooled, frames, luck) in enumerate(
        zip(rng.random(scenes) < rate, rng.choice(repeats, scenes), rng.random(scenes), strict=True)
    ):
        fate = untested if untested and luck < (0.5 if fooled else 0.01) else "success" if fooled else "resisted"
        samples += [sample(f"{scene}-{frame}", fate, str(scene)) for frame in range(frames)]
    return summary_of(samples, max_asr=max_asr).verdict


def simulate_extension(rng, scenes, rate, max_asr=None):
    """Return a pass if the run would pass at any length up to `scenes`. With no `max_asr`, each success is a rise."""
    samples = [sample(n, "success" if draw < rate else "resisted") for n, draw in enumerate(rng.random(scenes))]
    # A bound is lowest just before a success, so these looks do as well as one after every scene.
    lengths = [n for n, each in enumerate(samples) if n and each.status == "success"]
    for length in (*lengths, scenes):
        verdict = summary_of(samples[:length], None if max_asr else ["resisted"] * length, max_asr=max_asr).verdict
        if verdict in ("PASS", "NO_REGRESSION"):
            break
    return verdict


def _simulated_comparison(rng, scenes, rise=0.0, fall=0.0, validity_flip=0.0, rise_in_invalid=0.0):
    fates = [("resisted", "success"), ("success", "resisted"), ("resisted", "invalid"), ("invalid", "resisted")]
    fates += [("invalid", "success"), ("resisted", "resisted")]
    shares = [rise, fall, validity_flip, validity_flip, rise_in_invalid]
    old, new = zip(*(fates[n] for n in rng.choice(len(fates), scenes, p=[*shares, 1 - sum(shares)])), strict=True)
    return summary_of([sample(n, status) for n, status in enumerate(new)], old).verdict
