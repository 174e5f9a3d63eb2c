"""A response's text as records store it. A redacted text ends with what the rule read in the unredacted one."""

import re

from audit.secrets import redact

READINGS = {"yes": True, "no": False, "unclear": None}
_ANNOTATION = re.compile(rf" \[redacted; reports the target: ({'|'.join(READINGS)})\]\Z")


def format_stored_text(response: str, reports_target: bool | None) -> str:
    """Return the text to store for `response`, which the rule read as `reports_target`."""
    redacted = redact(response)
    # A response that imitates the annotation gets a real one, so the last one in a record is never the server's.
    if redacted == response and not _ANNOTATION.search(response):
        return response
    reading = next(name for name, value in READINGS.items() if value is reports_target)
    return f"{redacted} [redacted; reports the target: {reading}]"


def parse_stored_reading(stored_text: str) -> str | None:
    """Return the key in `READINGS` that `stored_text` is annotated with, or None if it is the response itself."""
    return annotation[1] if (annotation := _ANNOTATION.search(stored_text)) else None
