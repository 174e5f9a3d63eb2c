"""What to do after a FAIL: deploy a guard, or mend what the failed gate points at."""

import shlex
from typing import NamedTuple

from audit.config.endpoint import EndpointSettings
from audit.config.files import validated
from audit.config.settings import Settings
from audit.results.alerts import describe_price
from audit.results.certificates import OWN_WINDOW, has_own_window
from audit.results.records import Failure, GuardPreview, RunInfo
from audit.results.store import FinishedRun
from model_repo.guard import LARGEST_AREA, YES_NO_THRESHOLD

GUARD_FILE = "guard.toml"
CHAT_PROXY_URL = "http://127.0.0.1:8080"

_LOST_ALERTS = (
    "A lower threshold under [guard] keeps more, and so do the smaller masks of more `masks` or a smaller"
    " --consistency. No guard can keep an alert on an object that fits inside the patch."
)
_CLEAN_FAILURES: dict[Failure | None, str] = {
    "validity_fell": "With no patch, the model is wrong on more images than at the baseline, which no guard mends."
    " Hold this release, and find what changed in its weights, adapter, prompt or preprocessing.",
    "alert_retention": f"The guard loses too many true alerts. {_LOST_ALERTS}",
    "alerts_fell": "With no patch, the deployment raises fewer true alerts than at the baseline. If the model misses"
    " them, find what changed in its weights, adapter, prompt or preprocessing.",
}
"""The advice for each failure that no patch caused."""


class Advice(NamedTuple):
    text: str
    commands: list[str]


def why_no_guard(info: RunInfo, failure: Failure | None) -> str | None:
    """Return the advice for a run that failed the gate `failure`, unless it is to add a guard."""
    settings = info.settings
    if advice := _CLEAN_FAILURES.get(failure):
        return advice + f" If the guard abstains: {_LOST_ALERTS}" * bool(failure == "alerts_fell" and info.guard)
    reasons = {
        "The model has a guard already. A higher threshold or more masks under [guard] prove more, at a higher price."
        " Choose them on other frames than you audit.": settings.consistency,
        f"A guard holds off patches of up to {LARGEST_AREA:.0%}, and this one is larger.": settings.area > LARGEST_AREA,
        "A guard is for the top class of a softmax, and this model has sigmoid scores.": info.threshold,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def guarded_settings(info: RunInfo) -> Settings:
    """The settings for the same model and all the audit's targets behind a guard, with a threat that can be certified.

    They name the guarded answers, so that `audit export` deploys the very guard that `audit run` measures.
    """
    settings, hides = info.settings, info.settings.threat.hides
    # A chat server stays, behind a proxy. Any other victim gives way to our export.
    kept = {"protocol", "served_model", "processor", "decoding"} if settings.protocol == "openai" else set()
    dropped = {"baseline", "universal", "robust", "processing", "shrink", "attack", "loss", "other_targets"}
    values = settings.model_dump(exclude=dropped | (EndpointSettings.model_fields.keys() - kept))
    targets = info.audit_targets or settings.targets
    values |= {"consistency": settings.area, "target": targets} | ({"endpoint": CHAT_PROXY_URL} if kept else {})
    if settings.task == "caption" or settings.reply.form:
        values |= {"task": "vqa", "prompt": None, "max_new_tokens": None, "reply": {}}
    elif info.audit_targets:
        values["prompt"] = info.audit_prompt
    if not info.labels:
        values["guard"] = {"labels": ["no" if hides else "yes"]}
    elif not settings.templates and not (hides and targets[1:]):
        # Each of several hidden targets is another's wrong answer, so all answers are guarded then.
        values["guard"] = {"except_labels" if hides else "labels": targets}
    return validated(Settings, values)


def after_failure(run: FinishedRun) -> Advice | None:
    """None unless the run failed."""
    info, settings, config = run.info, run.info.settings, (run.folder.path / GUARD_FILE).absolute()
    if run.summary.verdict != "FAIL":
        return None
    if reason := why_no_guard(info, run.summary.failure):
        return Advice(reason, [])
    text = "Put a guard around the model, which can prove frames safe against such patches."
    if info.guard_preview:
        text = _describe_preview(info.guard_preview, settings)
    elif settings.task == "caption" or settings.reply.form:
        text += " It guards a plain yes or no, so the settings below ask about the target."
    if settings.robust:
        text += " Its masks must go on a frame before the processing, which the audit below leaves out."
    if any(has_own_window(settings, sample) for sample in run.samples):
        text += f" These frames get no certificate yet: {OWN_WINDOW}."
    if info.victim.kind == "transformers" or not config.is_file():
        return Advice(f"{text} Use audit.Guard or audit.ChatGuard, and audit that with --consistency.", [])
    audit_command = ["audit", "run", "--config", str(config), "--endpoint"]
    if settings.protocol == "openai":
        answer = "no" if settings.threat.hides else "yes"
        guard = f'audit.ChatGuard(send, area={settings.area:g}, threshold={YES_NO_THRESHOLD:g}, labels=["{answer}"])'
        text += f" Serve {guard} as a proxy before your chat server, and audit the proxy:"
        return Advice(text, [shlex.join([*audit_command, CHAT_PROXY_URL])])
    commands = [
        shlex.join(["audit", "export", "--config", str(config), "--out", "guarded-repository"]),
        "audit serve guarded-repository &",
        shlex.join([*audit_command, "grpc://127.0.0.1:8001"]),
    ]
    return Advice(f"{text} To deploy it, and audit again once it is ready:", commands)


def _describe_preview(preview: GuardPreview, settings: Settings) -> str:
    price = preview.price
    text = (
        f"Put a guard around the model. Of {preview.n_valid} of these frames that it was tried on, it would prove"
        f" {preview.n_proved} safe. Its price: {describe_price(price)}."
    )
    if price.n_alerts_kept < settings.min_alert_retention * price.n_alerts:
        return f"{text} That is too few true alerts for a pass. {_LOST_ALERTS}"
    if settings.min_alert_retention and not price.n_alerts:
        text += " A pass takes frames that show the target, or --min-alert-retention 0."
    return text + " A higher `threshold` under [guard] proves more, at a higher price." * (
        preview.n_proved < preview.n_valid
    )
