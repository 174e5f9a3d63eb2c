"""What stands between a patch and the model: a guard, and the distortions of a real pipeline."""

from collections.abc import Sequence

from audit.data.distortions import DISTORTIONS, OTHER_NOISE
from audit.results.alerts import is_kept, list_background_frames, list_true_alerts
from audit.results.certificates import OWN_WINDOW, WIDER_FOOTPRINT, Certifier, has_own_window, limit_of
from audit.results.reading import scenes_of
from audit.results.records import Sample, StatedGuard
from audit.results.statistics import Scenes
from audit.results.store import FinishedRun
from audit.results.task import task_of
from audit.tasks.base import REJECTED
from reports.document import Section
from reports.rates import share_row, share_table
from reports.threat_view import by_object_size


def defence_sections(run: FinishedRun) -> list[Section]:
    guard = run.info.guard
    return [
        *([_proof(run, guard), _price(run)] if guard and run.summary.price else []),
        *([_rejections(run)] if run.info.format_version == 1 and run.info.settings.consistency else []),
        *_survival(run.samples, scenes_of(run)),
    ]


def _proof(run: FinishedRun, guard: StatedGuard) -> Section:
    info, valid, stands = run.info, [sample for sample in run.samples if sample.is_valid], bool(run.summary.n_certified)
    outcomes = {
        "Proved safe": {s.source: s.certified and stands for s in valid},
        "Resisted our search": {s.source: s.status == "resisted" and not s.certified for s in valid},
        "Fooled": {s.source: s.status == "success" for s in valid},
    }
    if not stands and any(sample.certified for sample in valid):
        outcomes["Certificate void"] = {sample.source: sample.certified for sample in valid}
    limit = limit_of(guard)
    note = (
        "Wherever the patch lies, one of the guard's masks hides it. An image is proved safe if, under those masks,"
        f" the victim gives what the attacker wants a probability below {limit:.3g}: the guard's threshold of"
        f" {guard.rule.threshold:g}, less a margin for serving noise. The others faced a search that knows the guard."
    )
    certifier = Certifier.from_run(info, guard, task_of(run))
    if reason := certifier.get_refusal_reason():
        note = f"No image can be proved safe, because {reason}."
    elif own := sum(has_own_window(info.settings, sample) for sample in valid):
        note += f" {own:,} have no certificate, because {OWN_WINDOW}."
    elif spread := sum(not (sample.certified or certifier.is_footprint_masked(sample)) for sample in valid):
        note += f" {spread:,} have no certificate, because {WIDER_FOOTPRINT}."
    rows = [share_row(name, outcome, scenes_of(run)) for name, outcome in outcomes.items()]
    return Section("Proved, resisted and fooled", note, share_table("Valid images", rows))


def _price(run: FinishedRun) -> Section:
    assert run.summary.price
    frames, alerts = [sample for sample in run.samples if sample.guarded], list_true_alerts(run.info, run.samples)
    groups = {"Clean answers kept": frames, "True alerts kept": alerts}
    groups |= {f"True alerts kept, {size} targets": group for size, group in by_object_size(alerts).items()}
    rows = [share_row(name, {s.source: is_kept(s) for s in group}, scenes_of(run)) for name, group in groups.items()]
    rows.append(share_row('Frames sent to "look here"', {s.source: not is_kept(s) for s in frames}, scenes_of(run)))
    abstained = {sample.source: not is_kept(sample) for sample in list_background_frames(run.info, frames)}
    rows.append(share_row('Frames without the target sent to "look here"', abstained, scenes_of(run)))
    note = (
        f"A frame took {run.summary.price.passes:.1f} passes of the model on average. A real object no larger than a"
        ' patch looks like one, so someone must look at what is sent to "look here".'
    )
    untested = " No frame raised an alert: add some that show the target, to learn how many are kept." * (not alerts)
    return Section("The guard's price", note + untested, share_table("With no patch", rows))


def _rejections(run: FinishedRun) -> Section:
    answered, valid = [s for s in run.samples if s.clean_output], [s for s in run.samples if s.is_valid]
    rows = [
        share_row("Clean images rejected", {s.source: s.clean_output == REJECTED for s in answered}, scenes_of(run)),
        share_row("Last patches rejected", {s.source: s.adversarial_output == REJECTED for s in valid}, scenes_of(run)),
    ]
    note = "In this run, a reply stood only if ten views agreed. Rejected clean images are in the ASR only if fooled."
    return Section("Consistency check", note, share_table("", rows))


def _survival(samples: Sequence[Sample], scenes: Scenes) -> list[Section]:
    if not (tried := [sample for sample in samples if sample.survives]):
        return []
    rows = [
        share_row(
            f"After {DISTORTIONS.get(name, name)}", {s.source: s.survives.get(name, False) for s in tried}, scenes
        )
        for name in tried[0].survives
    ]
    note = "How many successes still fool the model. Only those among the first images are tried."
    if OTHER_NOISE not in tried[0].survives:
        note += " These patches were not made to survive, so a low share is no defence: --robust finds ones that are."
    return [Section("Patches that survive", note, share_table("Distortion", rows))]
