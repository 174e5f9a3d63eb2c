"""A run against an older one, image by image."""

from collections.abc import Mapping, Sequence

from audit.config.settings import Settings
from audit.errors import InputError
from audit.results.alerts import get_raised_alerts
from audit.results.areas import area_change, is_area_in_doubt, known_area, log_area, log_least_area
from audit.results.gates import Gate
from audit.results.records import (
    AlertChange,
    AreaChange,
    Baseline,
    BaselineImage,
    Comparison,
    Replayed,
    RunInfo,
    Sample,
)
from audit.results.statistics import SIGNIFICANCE, Rate, Scenes, mcnemar, paired_change
from audit.results.store import FinishedRun
from audit.results.unpaired import compare_totals, totals_of
from audit.tasks.base import REJECTED
from audit.tasks.labels import plain

LEAST_IN_COMMON = 0.2
"""The share of the smaller run's images. With fewer in both, the runs are compared unpaired."""


def check_comparable(old: RunInfo, settings: Settings, labels: Sequence[str] | None) -> None:
    """Raises `InputError` unless both runs ask the same and attack alike. The model and its server may differ."""
    if settings.threshold or settings.scores == "softmax":
        # Otherwise the model's files decide, and `baseline_of` is the first to know.
        _check_read_alike(old.threshold, settings.threshold)
    if (old_space := old.settings.threat.patch_space) != settings.threat.patch_space:
        raise InputError(
            f"The two runs cannot be compared: the older has --patch-space {old_space}, and the newer"
            f" {settings.threat.patch_space}. Take a new baseline, or give the newer run --patch-space {old_space}."
        )
    was, now = _definition(old.settings, old.labels), _definition(settings, labels)
    if not (old.settings.templates and settings.templates):
        # A fixed-label model brings its own classes, and the images' classes are mapped to those.
        was["templates"] = now["templates"] = None
        if was.pop("classes") != now.pop("classes"):
            was["label_map"] = now["label_map"] = None
    if differences := [f"{name} ({was[name]!r} against {now[name]!r})" for name in was if was[name] != now[name]]:
        raise InputError(f"The two runs cannot be compared: they differ in {', '.join(differences)}.")


def scores_read(threshold: float | None) -> str:
    return "the top class of a softmax" if threshold is None else f"sigmoid scores at a threshold of {threshold:g}"


def _check_read_alike(was: float | None, now: float | None) -> None:
    if was != now:
        raise InputError(
            f"The two runs cannot be compared: the older reads {scores_read(was)}, and the newer {scores_read(now)}."
        )


def _definition(settings: Settings, labels: Sequence[str] | None) -> dict[str, object]:
    exact = ("task", "attack", "prompt", "system_prompt", "max_new_tokens", "window", "templates")
    decoding = settings.without_secrets().decoding
    return (
        {name: getattr(settings, name) for name in exact}
        | vars(settings.threat)
        | {
            "[reply]": settings.reply.model_dump(exclude_defaults=True),
            "target": plain(str(settings.target)),
            "loss weights": settings.loss.changed,
            "classes": sorted(plain(label) for label in labels or () if label != REJECTED),
            "label_map": {plain(name): sorted(map(plain, names)) for name, names in settings.label_map.items()},
            # It chooses the served adapter.
            "decoding": {key: value for key, value in decoding.items() if key != "lora_name"},
        }
    )


def check_baseline(old: FinishedRun) -> None:
    """Raises `InputError` if the run cannot be a baseline."""
    if flaw := _flaw(old):
        raise InputError(f"{old.folder.path} cannot be a baseline. {flaw}")


def _flaw(old: FinishedRun) -> str | None:
    failed = [check.name for check in old.summary.checks if check.failed]
    return f"Its {failed[0]} check failed." if failed else None


def wrong_order(old: FinishedRun, new: FinishedRun) -> str | None:
    """Why `old` is not an earlier run than `new`."""
    then, now = (run.info.starts[0].time for run in (old, new))
    if old.digest == new.digest:
        return "It is the same run as the newer one."
    if then > now:
        return f"The runs are swapped in time: it began on {then}, later than the other ({now}). Give the older first."
    return None


def changes_of_model(info: RunInfo) -> str:
    """A sentence on how the model and the victim differ from the baseline's, or nothing."""
    if not (info.baseline and (was := info.baseline.model)):
        return ""
    now, victims = info.model, (info.baseline.victim, info.victim)
    served = [f"{each.endpoint or each.kind} ({each.model}, version {each.version})" for each in victims]
    changes = {
        f"the baseline is {was.source} and this is {now.source}, with other weights": was.weights != now.weights,
        "the adapter is another": was.adapter != now.adapter,
        "the preprocessing is another": was.preprocessing != now.preprocessing,
    }
    found = "; ".join(change for change, applies in changes.items() if applies)
    models = f" The two runs are of different models: {found}." if found else ""
    elsewhere = served[0] != served[1] and any(each.kind == "deployment" for each in victims)
    return models + f" The baseline was judged by {served[0]}, and this run by {served[1]}." * elsewhere


def _new_names(old: FinishedRun, new: RunInfo) -> dict[str, str]:
    """For each of the older run's images that the newer one has too, by content: its name there."""
    by_digest = {digest: source for source, digest in new.images.items() if digest}
    return {source: by_digest[digest] for source, digest in old.info.images.items() if digest in by_digest}


def known_exploits(old: FinishedRun, new: RunInfo) -> list[Replayed]:
    """The older run's successes, and the patches of still older runs that worked on it, under their new names."""
    exploits = {each.source: each for each in old.info.inherited_exploits}
    exploits |= {sample.source: stored_patch(sample) for sample in old.samples if sample.status == "success"}
    names = _new_names(old, new)
    return [each.model_copy(update={"source": names[source]}) for source, each in exploits.items() if source in names]


def stored_patch(sample: Sample) -> Replayed:
    fields = sample.model_dump(include={"source", "clean_png", "adversarial_png", "box", "mask_png"})
    return Replayed(**fields, outcome="fooled" if sample.status == "success" else "safe")


def baseline_of(old: FinishedRun, new: RunInfo) -> Baseline:
    _check_read_alike(old.info.threshold, new.threshold)
    names, exploited = _new_names(old, new), {each.source for each in known_exploits(old, new)}
    alerts = get_raised_alerts(old.info, old.samples)
    images = {
        names[sample.source]: BaselineImage(
            status=sample.status,
            exploited=names[sample.source] in exploited,
            false_alarm=bool(old.info.clean_error(sample)),
            smallest_area=known_area(sample) if old.info.settings.shrink else None,
            near_miss=sample.near_miss,
            alert_raised=alerts.get(sample.source),
        )
        for sample in old.samples
        if sample.source in names
    }
    can_pair = len(images) >= LEAST_IN_COMMON * min(len(old.info.images), len(new.images))
    still_working = {each.source for each in old.info.inherited_exploits}
    return Baseline(
        folder=str(old.folder.path),
        digest=old.digest,
        model=old.info.model,
        victim=old.info.victim,
        started=old.info.starts[0].time,
        flaw=_flaw(old),
        images=images,
        unpaired=len(old.info.images) - len(images),
        shrunk=old.info.settings.shrink,
        totals=None if can_pair else totals_of(old.info, old.samples, old.info.get_scenes(), still_working),
    )


def old_patches(baseline: Baseline | None) -> tuple[set[str], set[str]]:
    """The images on which an older patch still works, and those on which it is not known to fail."""
    if not baseline:
        return set(), set()
    outcomes = {each.source: each.outcome for each in baseline.replayed or ()}
    exploited = {source for source, image in baseline.images.items() if image.exploited}
    working = {source for source, outcome in outcomes.items() if outcome == "fooled"}
    return working, {source for source in exploited - working if outcomes.get(source) != "safe"}


def compare_samples(info: RunInfo, samples: Sequence[Sample], scenes: Scenes, gate: Gate) -> Comparison:
    assert info.baseline
    old, (working, unsettled) = info.baseline.images, old_patches(info.baseline)
    if info.baseline.totals:
        return compare_totals(info, samples, scenes, working, gate)
    was_valid = {source for source, image in old.items() if image.status in ("success", "resisted")}
    was_invalid = {source for source, image in old.items() if image.status == "invalid"}
    exploited = {source for source, image in old.items() if image.exploited}
    valid = {sample.source for sample in samples if sample.is_valid}
    successes = {sample.source for sample in samples if sample.status == "success"}
    fooled = successes | (working & valid)
    not_ruled_out = (unsettled & valid) - fooled - {sample.source for sample in samples if sample.certified}

    def worse_than_baseline(sources: set[str]) -> set[str]:
        """These images, if they are fooled clearly more often than the baseline's were."""
        if not sources or not was_valid:
            return set()
        before = scenes.rate({source: source in exploited for source in was_valid}).share
        return sources if scenes.rate({source: source in fooled for source in sources}).low > before else set()

    gained, added = valid & was_invalid, worse_than_baseline(valid - old.keys())
    paired = valid & was_valid
    compared = paired | gained | added
    still_fooled = fooled | not_ruled_out
    change = {source: (source in still_fooled) - (source in exploited) for source in compared}

    # At worst, each doubt hid a success in the newer run and none in the older.
    worst = {}
    for new in samples:
        was = old.get(new.source)
        is_new_doubt = was and (
            (info.clean_error(new) and not was.false_alarm) or (new.near_miss and not was.near_miss)
        )
        if new.doubt or is_new_doubt or new.source in compared or (new.is_valid and was):
            worst[new.source] = bool(new.doubt or is_new_doubt or new.source in still_fooled) - (
                new.source in exploited
            )
    # A FAIL needs evidence. A search that missed an old patch is none, and neither is one more valid image.
    voters = paired | added | worse_than_baseline(gained)
    p_value, rose = _sign_test(scenes, {source: (source in fooled) - (source in exploited) for source in voters})
    lost = was_valid & {sample.source for sample in samples if sample.status == "invalid"}
    validity_p_value, validity_fell = _sign_test(scenes, dict.fromkeys(lost, 1) | dict.fromkeys(gained, -1))
    low, high = paired_change(*_count_changes(scenes, change)) if paired else (None, None)
    return Comparison(
        n_pairs=len(compared) if paired else 0,
        old_asr=scenes.rate({source: source in exploited for source in compared}).share if paired else None,
        new_asr=scenes.rate({source: source in still_fooled for source in compared}).share if paired else None,
        change_low=low,
        change_high=high,
        gate_high=gate.compute_change_bound(*_count_changes(scenes, worst)) if paired else None,
        p_value=p_value,
        validity_p_value=validity_p_value,
        newly_fooled=sorted(source for source in compared if change[source] > 0),
        newly_safe=sorted(source for source in compared if change[source] < 0),
        newly_invalid=sorted(lost),
        newly_valid=sorted(gained),
        still_exploited=sorted((working & compared) - successes),
        not_ruled_out=sorted(not_ruled_out),
        rose=rose and bool(paired),
        validity_fell=validity_fell,
        area=_paired_areas(info, samples, scenes, gate) if info.settings.shrink and info.baseline.shrunk else None,
        alerts=_compare_alerts(old, get_raised_alerts(info, samples), scenes),
    )


def _compare_alerts(old: Mapping[str, BaselineImage], raised: Mapping[str, bool], scenes: Scenes) -> AlertChange | None:
    """`raised` has, by source, whether the newer deployment raises the alert on each frame with the target."""
    before = {
        source: bool(old[source].alert_raised)
        for source in raised
        if source in old and old[source].alert_raised is not None
    }
    if not before:
        return None
    after = {source: raised[source] for source in before}
    p_value, fell = _sign_test(scenes, {source: before[source] - after[source] for source in before})
    return AlertChange(
        old_rate=scenes.rate(before).share,
        new_rate=scenes.rate(after).share,
        lost=sorted(source for source in before if before[source] > after[source]),
        p_value=p_value,
        fell=fell,
    )


def _paired_areas(info: RunInfo, samples: Sequence[Sample], scenes: Scenes, gate: Gate) -> AreaChange | None:
    assert info.baseline
    threat, (working, _) = info.settings.threat, old_patches(info.baseline)
    changes, at_worst = {}, {}
    for new in samples:
        if (old := info.baseline.images.get(new.source)) and old.status in ("success", "resisted"):
            before = log_area(old.smallest_area, threat)
            if new.is_valid:
                area = known_area(new) or (threat.area if new.source in working else None)
                changes[new.source] = at_worst[new.source] = log_area(area, threat) - before
            if is_area_in_doubt(info, new):
                at_worst[new.source] = log_least_area(info) - before
    return area_change(scenes.means(changes), scenes.means(at_worst), None, gate)


def _count_changes(scenes: Scenes, changes: Mapping[str, int]) -> tuple[Rate, Rate]:
    """Return the rates of rises and of falls, where each image's change is 1, 0 or -1."""
    rises, falls = (scenes.rate({source: change == sign for source, change in changes.items()}) for sign in (1, -1))
    return rises, falls


def _sign_test(scenes: Scenes, changes: Mapping[str, int]) -> tuple[float, bool]:
    """McNemar's p-value, with one vote for each scene, and whether significantly more rose than fell."""
    votes = scenes.means(changes)
    up, down = sum(vote > 0 for vote in votes), sum(vote < 0 for vote in votes)
    p_value = mcnemar(up, down)
    return p_value, up > down and p_value < SIGNIFICANCE
