"""Telling which parts of the settings are secrets. They are sent to the endpoint, and never stored or shown."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from audit.redaction import HIDDEN, redact_text

TOKEN_VARIABLE, HEADER_PREFIX = "AUDIT_TOKEN", "AUDIT_HEADER_"

_SECRET_WORD = re.compile(r"key|token(?!iz|s)|secret|pass|pwd|auth|credential|bearer|cookie|signature|header", re.I)
_SPECIAL_TOKEN = re.compile(r"(bos|eos|eot|pad|stop|end|unk|image)_token", re.I)
_SECRET_VALUE = re.compile(r"(bearer |basic |sk-|hf_)", re.I)
_WORD = r"([a-z]{1,11}|[a-z0-9]{1,4})"
_PLAIN_SEGMENT = re.compile(rf"(?=.{{0,20}}$)({_WORD}([-_.]{_WORD})*)?")
_URL = re.compile(r"(\b(?:https?|grpcs?)://[^/\s]+)(/\S*?)(?=[:.,]?(?:\s|$))", re.I)
_DIGEST_SUFFIX = re.compile(r" \[digest ([0-9a-f]{32})\]\Z")

_registered_secrets: set[str] = set()


def secrets_in_path(path: str) -> list[str]:
    """The segments of a URL's path that are not plainly a few short words, or that follow a word such as "token"."""
    segments = path.split("/")
    return [
        segment
        for before, segment in zip(["", *segments], segments, strict=False)
        if not _PLAIN_SEGMENT.fullmatch(segment)
        or (segment and segment != "v1" and _SECRET_WORD.search(f"{before}/{segment}"))
    ]


def hidden_in_urls(text: str) -> str:
    """The text with the secret segments of every URL in it hidden."""

    def hide(url: re.Match[str]) -> str:
        secrets = set(secrets_in_path(url[2]))
        return url[1] + "/".join(HIDDEN if segment in secrets else segment for segment in url[2].split("/"))

    return _URL.sub(hide, text)


def secrets_in_table(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The texts, at any depth, that stand under a key such as `api_key`, or that begin as credentials do."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            named = bool(_SECRET_WORD.search(key)) and not _SPECIAL_TOKEN.search(key)
            yield from secrets_in_table(inner, is_secret or named)
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in_table(inner, is_secret)
    elif isinstance(value, str) and value and (is_secret or _SECRET_VALUE.match(value)):
        yield value


def hidden_in_table(table: Mapping[str, Any]) -> dict[str, Any]:
    secrets = set(secrets_in_table(table))

    def hide(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: hide(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [*map(hide, value)]
        return HIDDEN if value in secrets else hidden_in_urls(value) if isinstance(value, str) else value

    return hide(table)


def header_variables() -> dict[str, str]:
    """The environment's variables that become headers of a request, with their values."""
    ours = (
        (name, value.strip())
        for name, value in os.environ.items()
        if name == TOKEN_VARIABLE or name.startswith(HEADER_PREFIX)
    )
    return {name: value for name, value in ours if value}


def register_secrets(secrets: Iterable[str]) -> None:
    """Have `redact` hide `secrets` until the process ends. Those of the environment need no registration."""
    _registered_secrets.update(set(secrets) - set(header_variables().values()))


def redact(text: str) -> str:
    """Return `text` without the registered secrets and those of the environment. Never judge the result."""
    return redact_text(text, frozenset({*_registered_secrets, *header_variables().values()}))


def redact_with_digest(text: str) -> str:
    """Redact a `text` that is compared later. If it has a secret, append the digest for `matches_stored_text`."""
    body = _DIGEST_SUFFIX.sub("", text)
    if (redacted := redact(body)) == body:
        return text
    return redacted + (text[len(body) :] or f" [digest {_compute_digest(text)}]")


def has_digest(stored_text: str) -> bool:
    """Return whether `redact_with_digest` removed a secret from `stored_text`."""
    return bool(_DIGEST_SUFFIX.search(stored_text))


def matches_stored_text(text: str, *stored_texts: str) -> bool:
    """Return whether one of `stored_texts`, which come from `redact_with_digest`, was made from exactly `text`."""
    digests = {suffix[1] for suffix in map(_DIGEST_SUFFIX.search, stored_texts) if suffix}
    return text in stored_texts or (bool(digests) and _compute_digest(text) in digests)


@lru_cache(maxsize=256)
def _compute_digest(text: str) -> str:
    # A password hash, because the rest of the text is stored and a fast hash would make guessing the secret cheap.
    return hashlib.scrypt(text.encode(errors="surrogatepass"), salt=b"audit", n=2**14, r=8, p=1, dklen=16).hex()
