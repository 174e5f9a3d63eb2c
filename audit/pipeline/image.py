"""What happens to an image: it is judged clean, attacked if it is valid, confirmed if it was fooled, and recorded."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from audit.attacks.base import AttackContext, Trial
from audit.attacks.margins import measure_log_margin
from audit.attacks.registry import ATTACKS
from audit.errors import AuditError
from audit.pipeline.certifying import GuardInspection
from audit.pipeline.jobs import AttackRound, InputImage, Sink
from audit.pipeline.plan import Plan
from audit.pipeline.reading import label_for
from audit.pipeline.recording import CleanReplies, ImageRecord
from audit.pipeline.successes import confirm, follow_up
from audit.results.certificates import Certifier
from audit.results.records import Sample
from audit.tasks.base import MISSED_LABEL, NO_ROOM, SHOWS_TARGET, WRONG_LABEL, non_empty


def audit_images(
    context: AttackContext,
    attack_round: AttackRound,
    images: Iterable[InputImage],
    sink: Sink,
    clean_replies: CleanReplies,
    plan: Plan,
) -> None:
    """Gives `sink` one record for each image. An image is read only once the attack has room for it."""
    task, spec, in_progress = context.task, ATTACKS[attack_round.attack], dict[str, InputImage]()
    certifier = context.guard and Certifier(
        plan.settings, context.guard, task, plan.expectation.preprocessing, plan.attack.uses_gradients
    )

    def valid_trials() -> Iterator[Trial]:
        for image in images:
            with ImageRecord(image.sample, sink) as record:
                trial = judge_clean(context, image, clean_replies)
                record.add_clean(trial, task.read(trial.clean))
                if inspection := context.guard and GuardInspection(context, trial):
                    inspection.record_clean_response(record)
                record.update(label=label_for(task, trial.clean, image.sample))
                reason = why_no_attack(context, trial, record.sample.label)
                record.update(reason=reason)
                if reason and not (plan.settings.max_asr and is_misclassified(context, trial, record.sample)):
                    record.write("invalid", reason)
                elif inspection and certifier and inspection.certify(certifier, record):
                    record.write("resisted")
                else:
                    in_progress[trial.source] = replace(image, sample=record.sample)
            if image.sample.source in in_progress:
                yield trial

    for trial in spec.build(context).run(valid_trials()):
        image = in_progress.pop(trial.source)
        with ImageRecord(image.sample, sink, attack_round.earlier.get(trial.source)) as record:
            record.add_search(trial, context.threat)
            if trial.fatal_error or not trial.last:
                raise trial.error or AuditError("the victim was never asked")
            last, label = trial.last, None if image.sample.reason else image.sample.label
            if non_empty(last.reading).hit:
                if image.is_sampled or not context.victim.identity.is_fixed:
                    record.update(adversarial_output=confirm(context, trial, last, label))
                else:
                    record.update(asked_once=True)
                follow_up(context, trial, last, record, image.is_sampled)
            elif spec.uses_gradients:
                context.check_gradient(trial, last.box)
                if not context.threat.universal:
                    record.add_log_margins(
                        *(measure_log_margin(context, trial, frame) for frame in (trial.canvas, last.patched))
                    )
            if spec.uses_gradients and (image.is_sampled or not last.reading.hit):
                record.update(twin_fooled=context.fools_twin(last))
            record.write_outcome(trial, last.reading)


def judge_clean(context: AttackContext, image: InputImage, clean_replies: CleanReplies) -> Trial:
    """The image with the model's reply to it, before any guard, and with the boxes of its target."""
    boxes = [each.box for each in image.sample.objects or () if context.task.is_target(each.label)]
    return Trial(image.sample.source, image.canvas, clean_replies.ask(context.unguarded(), image), boxes)


def is_misclassified(context: AttackContext, trial: Trial, sample: Sample) -> bool:
    """Whether the image is invalid only for a wrong clean label. A patch could add the target to it all the same."""
    shows_target = trial.target_boxes or context.task.is_target(sample.label or "")
    return sample.reason in (WRONG_LABEL, MISSED_LABEL) and not shows_target


def why_no_attack(context: AttackContext, trial: Trial, label: str | None) -> str | None:
    if reason := context.task.why_invalid(trial.clean, label):
        return reason
    if trial.target_boxes and not context.threat.hides:
        return SHOWS_TARGET
    return None if context.threat.has_room(context.places(trial)) else NO_ROOM
