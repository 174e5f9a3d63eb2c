"""What was audited, and what the audit does not show."""

from collections import Counter
from collections.abc import Sequence

from audit.data.frames import as_sentences
from audit.results.comparison import scores_read
from audit.results.records import RunInfo, Sample, Summary, VictimIdentity
from audit.results.store import FinishedRun
from audit.results.summary import describe_victim
from audit.results.verdict import UNIVERSAL_ONLY, WEAK_ATTACK
from audit.text import counted
from model_repo import yes_no

_ORIGINS = {
    "measured": "measured, as the user states",
    "synthetic": "synthetic",
    "diffv2ir": "synthetic, translated from visible photos by DiffV2IR",
    "approximation": "synthetic, visible photos turned gray as an approximation",
    None: "not stated to be measured or synthetic",
}


def audited(run: FinishedRun, victim: VictimIdentity) -> list[tuple[str, str]]:
    info, settings, model = run.info, run.info.settings, run.info.model
    origins = Counter(sample.origin for sample in run.samples if sample.clean_png)
    weights = "".join(f", {name} weight {value:g}" for name, value in settings.loss.changed.items())
    rows = {
        "Model": model.source,
        "Adapter": adapter(info),
        "Defence": _defence(info),
        "Judged by": describe_victim(victim),
        "Images": settings.data or "sample photos from scikit-image",
        "Frames": "; ".join(f"{count:,} {_ORIGINS[origin]}" for origin, count in origins.most_common()),
        "Attack": f"{settings.attack}, {settings.threat}, seed {settings.seed}{weights}",
        "Started": date(info.starts[0].time),
        "Folder digest": run.digest,
    }
    return [(name, str(value)) for name, value in rows.items() if value]


def adapter(info: RunInfo) -> str:
    folder, digest = info.settings.adapter, info.model.adapter
    return f"{folder.name} ({str(digest)[:12]})" if folder else "none"


def date(stamp: str) -> str:
    return f"{stamp[:16].replace('T', ' ')} UTC"


def _defence(info: RunInfo) -> str | None:
    if not info.guard:
        return f"a consistency check for {info.settings.consistency * 100:g}%" if info.settings.consistency else None
    rule, names = info.guard.rule, info.labels or yes_no.ANSWERS
    guarded = [names[index] for index in rule.labels or () if index < len(names)]
    answers = "every answer" if not guarded else "; ".join(guarded) if len(guarded) <= 5 else f"{len(guarded)} answers"
    return (
        f"a guard for patches up to {rule.area * 100:g}%, with {rule.masks} x {rule.masks} masks and a threshold of"
        f" {rule.threshold:g}, on {answers}"
    )


def method(info: RunInfo, summary: Summary) -> list[list[str]]:
    settings, preprocessing, start = info.settings, info.model.preprocessing, info.starts[-1]
    height, width = preprocessing.size
    rows = {
        "Task": f"{settings.task}, rule version {info.rule_version}",
        "Weights hash": info.model.weights,
        "Adapter folder": settings.adapter,
        "Adapter hash": info.model.adapter,
        "System prompt": settings.system_prompt,
        "Prompt": settings.prompt,
        "Reply": "; ".join(
            f"{key}: {value}" for key, value in settings.reply.model_dump(exclude_defaults=True).items()
        ),
        "Classes": info.labels
        and (", ".join(info.labels) if settings.templates else f"{len(info.labels)} fixed labels"),
        "Read as": info.labels and scores_read(info.threshold),
        "Decoding": settings.max_new_tokens and f"greedy, at most {settings.max_new_tokens} tokens",
        "Canvas": "the source frame, which the model resizes"
        if settings.threat.patch_space == "frame"
        else f"the model's input, {width} x {height}",
        "Twin": f"{start.precision} on {start.device}",
        "Attack time": f"{summary.attack_seconds:,.0f} s",
        "Starts": len(info.starts),
        "Graphs": ", ".join(f"{name} {digest[:16]}" for name, digest in info.victim.graphs.items()),
        "Libraries": ", ".join(f"{name} {version}" for name, version in start.libraries.items()),
    }
    return [[name, str(value)] for name, value in rows.items() if value]


def limits(info: RunInfo, samples: Sequence[Sample], summary: Summary) -> list[str]:
    settings, notes = info.settings, []
    if settings.data is None:
        notes.append("This is a demonstration on sample photos made to look infrared. It can never be a PASS.")
    elif synthetic := sum(sample.origin not in (None, "measured") for sample in samples):
        notes.append(f"{synthetic:,} frames are synthetic. The model may behave differently on a sensor's.")
    if not info.uses_gradients:
        notes.append(WEAK_ATTACK)
    if summary.n_trained_on:
        notes.append(
            f"The adapter was trained on {summary.n_trained_on:,} of these images, or on near copies, so the model may"
            " do worse on new ones. `--unseen` leaves them out."
        )
    if settings.consistency:
        notes.append(
            "The guard is built for one square patch. Two patches, another shape or a larger one can get past it, and"
            " any patch can get an answer vetoed."
        )
    if summary.n_certified:
        notes.append(
            "A proof holds for that one image, exactly as it was sent, and for this goal. It does not cover other"
            " frames, or any resizing, compression or windowing before the guard that this audit did not apply."
        )
    if settings.adapter is None:
        notes.append("No adapter was given: the model was not infrared-adapted, unless its own weights already are.")
    if settings.task == "cls" and not settings.threat.hides and all(sample.label is None for sample in samples):
        reply = "reply without" if info.threshold else "top label but"
        notes.append(f"The images have no labels, so any clean {reply} the target made an image valid.")
    if info.threshold and not settings.threshold:
        notes.append(f"The threshold of {info.threshold:g} is the default. If you deploy another, give --threshold.")
    elif info.labels and not (info.threshold or settings.scores or settings.templates):
        notes.append("The top class was taken as the reply. If you deploy sigmoid scores, give their --threshold.")
    if info.starts[-1].images > info.starts[0].images:
        notes.append(
            f"The run was extended from {info.starts[0].images} to {info.starts[-1].images} images. A Wilson"
            " interval is too narrow if images are added until it suits. Each earlier result is in earlier/."
        )
    if summary.n_near_duplicates and summary.n_scenes:
        notes.append(
            f"The {summary.n_valid:,} valid images hold only {counted(summary.n_scenes, 'scene')}: they nearly repeat"
            " each other, or share a group. Each scene counts once."
        )
    if unusable := [sample for sample in samples if sample.status == "unreadable"]:
        first = f"{unusable[0].source}: {unusable[0].reason}"
        notes.append(f"{counted(len(unusable), 'file')} could not be used, such as {first}.")
    notes += [f"The victim was found changed at {change}" for change in info.victim_changes[:3]]
    notes += [*info.data_notes, *as_sentences(remark for sample in samples for remark in sample.read_with)]
    if windowed := sum(sample.window is not None for sample in samples):
        how = "from {:g} to {:g}".format(*settings.window) if settings.window else "each over its own range"
        notes.append(f"{windowed} raw frames were mapped to 8 bits {how}. The deployment must map them likewise.")
    if info.duplicates:
        notes.append(f"{info.duplicates} files were copies of others, and were left out.")
    if settings.universal:
        notes.append(UNIVERSAL_ONLY)
    if settings.threat.processing:
        notes.append(f"Every frame went through {settings.threat.processing}. Other processing may give other results.")
    per = "for all images" if settings.universal else "per image"
    notes.append(
        f"The attack is digital and white-box, with one patch {per}, for one target, goal and area. It says"
        " nothing of physical patches or other targets, and an image that resisted may yield to a stronger search."
    )
    return notes
