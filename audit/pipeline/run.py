"""One audit, from its plan to its verdict."""

from audit.pipeline import stages, universal
from audit.pipeline.listener import Listener
from audit.pipeline.operations import Executor
from audit.pipeline.plan import Plan
from audit.pipeline.preview import preview_guard
from audit.pipeline.state import Run
from audit.results.store import FinishedRun


def run_audit(plan: Plan, executor: Executor, listener: Listener) -> FinishedRun:
    """Carries out `plan` in its run folder, or completes the run that the folder holds."""
    with Run.opened(plan, executor, listener) as run:
        stages.say_what_bars_a_pass(run)
        stages.open_models(run)
        if stages.check_before(run):
            stages.repeat_if_victim_changes(run, _attack_and_check)
            preview_guard(run)
        return stages.write_verdict(run)


def _attack_and_check(run: Run) -> None:
    if run.plan.baseline:
        stages.resend_baseline_patches(run, run.plan.baseline)
    if run.plan.settings.universal:
        universal.learn_patch(run)
        universal.record_training_images(run)
    stages.attack_images(run)
    if run.could_pass():
        # A pass never rests on our own search alone.
        stages.attack_survivors_with_recipe(run)
    stages.check_after(run)
