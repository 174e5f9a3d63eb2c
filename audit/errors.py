"""Failures whose message is one line that a user can act on."""

from importlib.util import find_spec

from audit.secrets import redact


class AuditError(Exception):
    """The operation could not be completed. The message may quote a server, so it is redacted."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(AuditError):
    """An option, file or endpoint that the user named is wrong."""

    exit_code = 2


class ParityError(AuditError):
    """An export's graphs do not answer as PyTorch does."""


class VictimError(AuditError):
    """The victim gave no usable reply. It is never evidence that an image resisted."""


class GuardMismatch(VictimError):
    """The deployment does not do what its guard states, so no certificate holds for it."""


class VictimDown(VictimError):
    """The victim did not come back within the retries, so there is no point in asking about other images."""


class VictimChanged(VictimDown):
    """The victim no longer answers the probes as it did, so what it has just judged is void."""


def one_line(error: BaseException) -> str:
    """A library's error, cut to the line that names the cause."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def require_extra(module: str, extra: str, feature: str) -> None:
    if not find_spec(module):
        raise InputError(f"{feature} needs {module}. In the project's folder, run: pip install '.[{extra}]'")
