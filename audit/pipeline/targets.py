"""An audit of several targets: one run for each, on the same loaded models."""

from dataclasses import replace
from pathlib import Path

from audit.config.command import SETTINGS_FILE, settings_file
from audit.config.settings import Settings
from audit.errors import InputError
from audit.files import keep_result, write_atomically
from audit.pipeline.listener import Listener
from audit.pipeline.operations import Executor
from audit.pipeline.plan import Plan, make_plan
from audit.pipeline.run import run_audit
from audit.pipeline.study import is_done
from audit.results.advice import GUARD_FILE
from audit.results.reading import open_run
from audit.results.resume import StoredRun
from audit.results.store import REPORTS, SUMMARY, FinishedRun, RunFolder
from audit.results.targets import TargetsRecord, joint_summary, target_runs
from audit.victims.connections import Connections
from reports.writing import write_run_reports


def plan_targets(settings: Settings, folder: Path, connections: Connections) -> dict[str, Plan]:
    """Each target's plan. All are made before any is run, so that bad input costs nothing."""
    plans: dict[str, Plan] = {}
    for target, name in TargetsRecord.of(settings.targets).folders.items():
        plan = make_plan(settings.for_target(target).model_copy(update={"out": folder / name}), connections)
        # Finding the scenes reads every image, which once is enough.
        same = next((other.dataset for other in plans.values() if other.dataset == plan.dataset), plan.dataset)
        plans[target] = replace(plan, dataset=same, audit_settings=settings)
    rules = [plan.guard for plan in plans.values() if plan.guard and plan.guard.labels]
    if not rules:
        return plans
    # One guard for all, as a deployment would have.
    shared = replace(rules[0], labels=tuple(sorted({label for rule in rules for label in rule.labels or ()})))
    return {target: replace(plan, guard=shared) for target, plan in plans.items()}


def run_targets(
    settings: Settings, folder: Path, plans: dict[str, Plan], executor: Executor, listener: Listener
) -> dict[str, FinishedRun]:
    """Runs each target that the locked `folder` lacks, and writes one report of all."""
    if dropped := target_runs(folder).keys() - plans.keys():
        raise InputError(f"{folder} includes the target {min(dropped)!r}, which is left out now. Name a new --out.")
    waiting = [target for target, plan in plans.items() if not is_done(plan)]
    if (folder / SUMMARY).exists():
        # As for one target: a weekly job must not pass off last week's results as new.
        if not waiting or target_runs(folder).keys() != plans.keys():
            raise InputError(f"{folder} holds a finished run, which only a larger --limit extends. Name a new --out.")
        for target in waiting:
            _check_resumable(plans[target])
        keep_result(folder, [SUMMARY, SETTINGS_FILE, *REPORTS])
        (folder / SUMMARY).unlink()
    TargetsRecord.of(settings.targets).write(folder)
    write_atomically(folder / SETTINGS_FILE, settings_file(settings.with_absolute_paths()))

    runs = {}
    for number, (target, plan) in enumerate(plans.items(), 1):
        listener.say(f'Target {number} of {len(plans)}: "{target}"{"" if target in waiting else " is done"}.')
        runs[target] = run_audit(plan, executor, listener) if target in waiting else open_run(plan.out)
    for run in runs.values():
        # Each failed target's is the same: one guard for all.
        if run.folder.has(GUARD_FILE):
            write_atomically(folder / GUARD_FILE, (run.folder.path / GUARD_FILE).read_bytes())
    write_run_reports([*runs.values()], folder)
    write_atomically(folder / SUMMARY, joint_summary({target: run.summary for target, run in runs.items()}))
    return runs


def _check_resumable(plan: Plan) -> None:
    if stored := StoredRun.read(RunFolder(plan.out)):
        stored.check_resumable(plan.settings, plan.images, plan.dataset.scan.unusable)
