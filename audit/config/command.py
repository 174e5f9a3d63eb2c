"""A run's settings as a file and as the command that repeats it."""

import shlex
from pathlib import Path

import tomli_w

from audit.config.settings import Settings
from audit.redaction import HIDDEN

SETTINGS_FILE = "audit.toml"
_WHAT = ("model", "adapter", "consistency", "task", "target", "goal", "prompt", "data", "origin", "limit", "seed")
_HOW = ("area", "patch_space", "attack", "endpoint", "protocol", "served_model", "served_version")
_FLAGS = ("universal", "robust", "shrink")
_OPTIONS = (*_WHAT, *_HOW, "max_asr", "baseline", "max_rise", "min_valid", "min_alert_retention", "precision")


def settings_file(settings: Settings) -> bytes:
    values = settings.without_secrets().model_dump(mode="json", exclude_defaults=True, exclude={"out", "force"})
    if values.pop("other_targets", None):
        values["target"] = settings.targets
    return tomli_w.dumps(values).encode(errors="backslashreplace")


def command_for(settings: Settings, folder: Path) -> str:
    """The command that repeats a run, from any folder. What has no option comes from the run's settings file."""
    words = ["audit", "run", "--config", str(folder.absolute() / SETTINGS_FILE)]
    values = settings.model_dump(mode="json", exclude_defaults=True)
    for name in filter(values.__contains__, _OPTIONS):
        words += [f"--{name.replace('_', '-')}", str(values[name])]
    return shlex.join(words + [f"--{name}" for name in _FLAGS if name in values])


def resume_command(settings: Settings, folder: Path) -> str:
    """The command that resumes a run, from any folder. Where a secret is needed, a comment says to add it."""
    folder, stored = folder.absolute(), settings.without_secrets()
    words = ["audit", "run", "--config", str(folder / SETTINGS_FILE), "--out", str(folder)]
    command = shlex.join([*words, "--force"] if settings.force else words)
    if repr(HIDDEN) in repr([stored.decoding, stored.tensors.constants]):
        return f"{command}  # with your own --config in place of this one, which holds no secrets"
    return command + "  # and --endpoint, whose secret part is not stored" * (HIDDEN in str(stored.endpoint))
