"""The stages of an audit. `audit.pipeline.run` has their order."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from audit.attacks.registry import PUBLISHED
from audit.data.labelling import classes_in
from audit.errors import VictimChanged
from audit.log import get_logger
from audit.pipeline import operations
from audit.pipeline.checks import after
from audit.pipeline.checks.guard import check_clean_responses
from audit.pipeline.checks.stability import confirmation
from audit.pipeline.description import describe_run, describe_start, now
from audit.pipeline.estimate import estimate
from audit.pipeline.guard_testing import challenge_guard, read_survivors
from audit.pipeline.jobs import AttackRound
from audit.pipeline.reading import read_samples, records_read_otherwise
from audit.pipeline.replay import in_batches
from audit.pipeline.state import Run
from audit.pipeline.universal import training_candidates
from audit.pipeline.warm_start import warm_patch
from audit.results import format_1, format_2
from audit.results.certificates import WIDER_FOOTPRINT, Certifier
from audit.results.comparison import baseline_of, known_exploits
from audit.results.gates import count_scenes_needed
from audit.results.reading import under_todays_rules
from audit.results.records import Check, StatedGuard
from audit.results.skips import count_scenes_needed_with_skips
from audit.results.statistics import Scenes
from audit.results.store import FinishedRun
from audit.results.summary import summarise
from audit.results.task import task_fields
from audit.results.verdict import OTHER_QUESTION
from audit.text import counted
from audit.victims.transport.link import FIRST_PAUSE, LONGEST_PAUSE
from reports.writing import write_run_reports

log = get_logger(__name__)
_REMADE_CHECKS = ("unchanged", "transfer", "larger-area")
"""Made afresh on each start. A change of the victim voids records, and not the folder."""
MOST_CHANGES, IMAGES_PER_CHANGE = 3, 100
"""A start gives up on a victim that changes more often: so many times, and once more for so many images."""


def say_what_bars_a_pass(run: Run) -> None:
    """Tells the user, before the long work, of whatever already rules a pass out."""
    plan, listener = run.plan, run.listener
    settings, (shared, unusable, _) = plan.settings, plan.dataset.scan
    scenes_needed = (
        count_scenes_needed_with_skips if settings.consistency and settings.endpoint else count_scenes_needed
    )
    scenes = Scenes(shared).count(plan.images.keys() - unusable.keys())
    have = f"the {counted(len(plan.images) + plan.dataset.duplicates, 'file')} hold {counted(scenes, 'scene')}"
    for note in (*plan.dataset.notes, *plan.dataset.remarks):
        listener.say(note)
    if seen := sum(item.digest in plan.dataset.trained_on for item in plan.dataset.items):
        listener.say(f"The adapter was trained on {seen} of these images, so they cannot show a PASS. See --unseen.")
    gated = settings.max_asr or settings.baseline
    if settings.universal:
        training_candidates(plan)
        listener.say("A universal patch can FAIL a model, but not pass one.")
    elif gated and not plan.attack.uses_gradients:
        listener.say(f"{settings.attack} uses no gradients. It can FAIL, but not pass.")
    elif settings.data is None:
        listener.say("No --data was given, so this is a demonstration on sample photos. It cannot PASS.")
    elif settings.max_asr is not None and scenes < (needed := scenes_needed(settings.max_asr)):
        listener.say(f"A PASS is out of reach: it takes {needed} valid scenes, and {have}.")
    elif settings.baseline and not settings.shrink and scenes < (needed := scenes_needed(settings.max_rise)):
        listener.say(f"Unless the ASR falls, ruling out a regression takes {needed} valid scenes, and {have}.")
    needs_alerts = settings.consistency and settings.min_alert_retention and not settings.threat.hides
    if needs_alerts and not any(map(plan.task.is_target, classes_in(plan.dataset.items))):
        listener.say("No image is labelled with the target, so a pass takes --min-alert-retention 0.")
    if not task_fields(plan.task, [])["asks_about_target"]:
        listener.say(OTHER_QUESTION)
    if unusable:
        source, why = next(iter(unusable.items()))
        listener.say(f"{counted(len(unusable), 'file')} cannot be used, which counts against a pass. {source}: {why}.")


def open_models(run: Run) -> None:
    """Connects the victim, loads and checks the twin, and only then writes to the folder."""
    plan, previous = run.plan, run.previous
    if not Path(plan.checkpoint.source.location).is_dir():
        run.listener.say(f"Downloading the weights of {plan.checkpoint.name}, unless they are in the cache.")
    new = describe_run(plan, run.call(operations.identify_victim))
    info = previous.continued_by(new) if previous else new
    preflight = run.call(operations.preflight)
    run.job = replace(run.job, reference=preflight)
    run.begin(info.updated(starts=[*info.starts, describe_start(plan, preflight.placement)]))
    if info.format_version == 1:
        for sample in format_1.outdated_records(info, [*run.samples.values()], plan.task, plan.dataset.scan.unusable):
            run.append(sample)
    if info.format_version <= 2:
        for sample in format_2.list_outdated_records(info, [*run.samples.values()]):
            run.append(sample)
    if outdated := list(records_read_otherwise(plan, run.samples, run.folder)):
        run.listener.say(f"Judging {counted(len(outdated), 'image')} again, which the run read or labelled otherwise.")
        for sample in outdated:
            run.append(sample)
    # Earlier checks stand only if a judged image rests on them.
    judged = any(sample.status not in ("error", "unreadable") for sample in run.samples.values())
    # The format changes last, so that a crash above leaves a folder that is migrated again.
    run.update(
        format_version=new.format_version,
        rule_version=new.rule_version,
        checks=[check for check in info.checks if judged and check.name not in _REMADE_CHECKS],
        probes=info.probes if judged else None,
        guard=info.guard if judged else None,
        guard_challenges=None,
        guard_preview=None,
    )
    run.folder.write_classes(preflight.query)


def check_before(run: Run) -> bool:
    """Records the checks of the victim against the twin. Returns whether the attack may go on."""
    preflight = run.job.reference
    assert preflight
    _check_unchanged(run)
    run.update(probes=run.info.probes or preflight.probes, guard=run.info.guard or preflight.guard)
    run.job = replace(run.job, guard=run.info.guard)
    if run.info.guard:
        _say_what_bars_certificates(run, run.info.guard)
    # Checks of another victim say nothing of the one that judged the records.
    if not (changed := [check for check in run.info.checks if check.failed and check.name == "unchanged"]):
        run.add_checks(*preflight.checks)
    failed = changed or [check for check in run.info.checks if check.failed]
    for check in failed:
        run.listener.say(f"The {check.name} check failed. {check.detail}")
    if not any(check.discredits_victim for check in failed):
        run.job = replace(run.job, probes=run.info.probes)
    goes_on = not failed or (run.plan.settings.force and not changed)
    if goes_on and (time_needed := estimate(run.plan, preflight, len(run.plan.images) - len(run.samples))):
        run.listener.say(time_needed)
    return goes_on


def repeat_if_victim_changes(run: Run, work: Callable[[Run], None]) -> None:
    """Does `work` again each time that the victim changes and comes back. If it does not, a check fails."""
    for changes_left in range(MOST_CHANGES + len(run.plan.images) // IMAGES_PER_CHANGE, -1, -1):
        try:
            return work(run)
        except VictimChanged as change:
            run.listener.say(f"The victim changed, so its latest results are void. {change}")
            run.update(victim_changes=[*run.info.victim_changes, f"{now()}: {change}"])
            if not changes_left or not _changes_back(run):
                return run.add_checks(
                    Check(name="unchanged", outcome="failed", detail=str(change), discredits_victim=True)
                )


def resend_baseline_patches(run: Run, baseline: FinishedRun) -> None:
    """Records which of the baseline's patches still work, and copies those, for the next run to find here."""
    old = under_todays_rules(baseline)
    exploits = known_exploits(old, run.info)
    # With objects of several classes, no one reply is the right one.
    labels = {item.source: item.label if len(classes_in([item])) < 2 else None for item in run.plan.dataset.files}
    run.listener.say(f"Sending the baseline's {len(exploits)} successes again.")
    replayed = []
    for batch in in_batches(run.plan.task, old.folder, exploits):
        replayed += run.call(operations.resend, batch, {each.source: labels[each.source] for each, _ in batch})
    for png in {png for each in replayed if each.outcome == "fooled" for png in each.pictures}:
        run.keep_png((old.folder.path / png).read_bytes())
    run.update(baseline=baseline_of(old, run.info).updated(replayed=replayed))


def attack_images(run: Run) -> None:
    """Attacks every image that has no record yet, or only an error, or whose file was repaired."""
    plan, unusable = run.plan, run.plan.dataset.scan.unusable
    finished = {
        source: sample
        for source, sample in run.samples.items()
        if sample.status != "error" and (sample.status != "unreadable" or source in unusable)
    }
    # Errors go last, so that an image that brings the server down cannot block the others.
    items = sorted((i for i in plan.dataset.files if i.source not in finished), key=lambda i: i.source in run.samples)
    attack_round = AttackRound(plan.settings.attack, len(items), plan.settings.loss, warm_patch(run) if items else None)
    run.attack(attack_round, items, finished.values())


def attack_survivors_with_recipe(run: Run) -> None:
    """Attacks each image that has resisted so far with the paper's whole recipe."""
    if survivors := {source: sample for source, sample in run.samples.items() if sample.as_tested.awaits_full_recipe}:
        run.listener.say(f"Before a pass, the {len(survivors)} images that resisted face the paper's recipe.")
        items = [item for item in run.plan.dataset.files if item.source in survivors]
        others = [sample for source, sample in run.samples.items() if source not in survivors]
        run.attack(AttackRound(PUBLISHED, len(items), earlier=survivors), items, others)


def check_after(run: Run) -> None:
    """Records the checks on what the attack found, and on what it did not."""
    run.listener.say("Checking the results.")
    samples, uses_gradients, larger = run.list_tested_samples(), run.plan.attack.uses_gradients, list[bool]()
    resisted = sorted((sample for sample in samples if sample.status == "resisted"), key=lambda s: str(s.clean_png))
    survivors, few = [sample for sample in resisted if not sample.certified], after.FEW_IMAGES
    run.add_checks(*(mismatches := check_clean_responses(samples)))
    if uses_gradients and not (run.info.universal or mismatches):
        could_pass = run.could_pass()
        if run.info.guard and resisted and (could_pass or survivors != resisted):
            larger += challenge_guard(run, resisted)
        if not resisted or (survivors and could_pass):
            check, transferred = run.call(operations.try_larger_areas, read_survivors(run, survivors[:few]))
            run.add_checks(check)
            if len(larger := larger + transferred) < few and survivors[few:] and not check.failed:
                # Two of three pass that check, and are too few to test the transfer on.
                larger += run.call(operations.try_larger_areas, read_survivors(run, survivors[few : 2 * few]))[1]
    if run.info.victim.is_fixed:
        run.add_checks(Check(name="unchanged", outcome="passed", detail="The export was in this process throughout."))
    else:
        _check_unchanged(run)
    confirmed = sum(sample.status == "success" and not sample.asked_once for sample in samples)
    run.add_checks(confirmation(confirmed, sum(sample.fault == "unconfirmed" for sample in samples)))
    if uses_gradients:
        run.add_checks(after.gradients(samples), after.transfer(samples, larger))


def write_verdict(run: Run) -> FinishedRun:
    """Writes the reports, and then the summary, which marks the run as finished."""
    run.listener.say("Writing the reports.")
    samples = list(run.samples.values())
    finished = FinishedRun(run.folder, run.info, samples, summarise(run.info, samples))
    write_run_reports([finished], run.folder.path)
    run.folder.write_summary(finished.summary)
    log.info("%s: %s", finished.summary.verdict, finished.summary.reason)
    return finished


def _say_what_bars_certificates(run: Run, guard: StatedGuard) -> None:
    certifier = Certifier.from_run(run.info, guard, run.plan.task)
    if reason := certifier.get_refusal_reason():
        run.listener.say(f"No image can be certified, because {reason}. Each is searched, through every view.")
        return
    for sample, canvas in islice(read_samples(run.plan, run.plan.dataset.items), 1):
        if not certifier.is_footprint_masked(sample.updated(canvas=canvas.shape[1::-1])):
            run.listener.say(f"Images such as {sample.source} cannot be certified: {WIDER_FOOTPRINT}.")


def _check_unchanged(run: Run) -> None:
    if run.info.probes:
        run.add_checks(run.call(operations.check_unchanged, run.info.probes))


def _changes_back(run: Run) -> bool:
    """Waits for the victim to answer the probes as it did, for as long as for one that is down."""
    assert run.info.probes
    for attempt in range(run.plan.settings.retries):
        time.sleep(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE))
        if not run.call(operations.check_unchanged, run.info.probes).failed:
            return True
    return False
