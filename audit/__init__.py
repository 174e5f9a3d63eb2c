"""Audit a served infrared vision-language model with small grayscale patches. See `audit.api`."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from model_repo.guard import LOOK_HERE, Guard  # noqa: F401

# These libraries read their switches on import.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_GUARD = {"Guard": "model_repo.guard", "LOOK_HERE": "model_repo.guard", "ChatGuard": "audit.chat_guard"}


def __getattr__(name: str) -> Any:
    # On demand, because `audit --help` has no use for numpy.
    if name not in _GUARD:
        raise AttributeError(f"module 'audit' has no attribute {name!r}")
    return resolve_name(f"{_GUARD[name]}:{name}")
