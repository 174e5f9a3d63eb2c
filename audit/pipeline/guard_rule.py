"""The guard that the settings ask for, with its defaults filled in."""

from collections.abc import Sequence

from audit.config.settings import ModelSettings
from audit.errors import InputError
from audit.tasks.labels import find_label, plain
from audit.twins.base import Twin
from audit.twins.classifiers import ContrastiveTwin, FixedLabelClassifier
from model_repo import yes_no
from model_repo.guard import CLASS_THRESHOLD, MASKS, YES_NO_THRESHOLD, GuardRule


def guard_rule(settings: ModelSettings, twin: Twin, answers: Sequence[int] | None = None) -> GuardRule | None:
    """None without `consistency`. The twin needs no weights.

    Unless the settings list labels, the guard covers the class indices in `answers`. Without those, it covers all of a
    classifier's, or "yes".
    """
    if not settings.consistency:
        return None
    exempt = settings.guard.except_labels
    named, name, threshold = settings.guard.labels, twin.checkpoint.name, CLASS_THRESHOLD
    if isinstance(twin, ContrastiveTwin):
        if named or exempt:
            raise InputError(f"Labels under [guard] do not apply to {name}: each request brings its own classes.")
        answers = None
    elif isinstance(twin, FixedLabelClassifier):
        if twin.threshold:
            raise InputError(f"--consistency guards the top class, and {name} has sigmoid scores.")
        answers = [find_label(label, twin.labels) for label in named] if named else answers
        if exempt:
            answers = [*set(range(len(twin.labels))) - {find_label(label, twin.labels) for label in exempt}]
            if not answers:
                raise InputError(f"`except_labels` under [guard] leaves no label of {name} to guard.")
    else:
        if exempt:
            raise InputError(f'`except_labels` under [guard] is for classifiers. Give {name} `labels`: "yes" or "no".')
        if unknown := {*map(plain, named or ())} - {yes_no.YES, yes_no.NO}:
            raise InputError(f'`labels` under [guard] has {min(unknown)!r}. {name} is guarded for "yes", "no" or both.')
        threshold = YES_NO_THRESHOLD
        answers = [yes_no.ANSWERS.index(plain(label)) for label in named or ()] or answers or [0]
    labels = None if answers is None else tuple(sorted(set(answers)))
    return GuardRule(settings.consistency, settings.guard.threshold or threshold, labels, settings.guard.masks or MASKS)
