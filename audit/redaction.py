"""Finding secrets in text, in the encodings that servers echo. The time is linear in the length of the text."""

import base64
import html
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

HIDDEN = "***"
MIN_SECRET_LENGTH = 6
"""Redacting a shorter value, such as a tenant called 1, would garble every message."""
FRAGMENT_LENGTH = 8
"""Any run of this many bytes of a secret is redacted, because a server may truncate or wrap the secret."""
MIN_PREFIX_LENGTH = 4
"""A secret's prefix of this length is redacted at the end of the text, or before an ellipsis."""
MAX_ENCODING_DEPTH = 6

_ESCAPE = re.compile(
    rb"(?:%|\\x)(?P<hex>[0-9a-fA-F]{2})"
    rb"|\\(?P<octal>[0-3][0-7]{2})"
    rb"|(?P<utf16>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4})"
    rb"|\\U(?P<code_point>000[0-9a-fA-F]{5})"
    rb"|\\(?P<character>[nrt]|[^\w\s%&])"
    rb"|(?P<entity>&#?\w{1,32};)"
)
_CONTROL_CHARACTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_TRUNCATION = re.compile(rb"\.\.\.|\xe2\x80\xa6|\Z")


def redact_text(text: str, secrets: frozenset[str]) -> str:
    """Return `text` with `HIDDEN` in place of each of `secrets`, and of each encoding or fragment of one."""
    fragments, prefixes = _index_secrets(secrets)
    if not fragments:
        return text
    source, lengths = _encode_utf8(text), {len(fragment) for fragment in fragments}
    is_secret = bytearray(len(source))
    for layer, offsets in _decode_layers(source):
        for length in lengths:
            for start in range(len(layer) - length + 1):
                if layer[start : start + length] in fragments:
                    _mark_span(is_secret, offsets[start], offsets[start + length])
        for end in (match.start() for match in _TRUNCATION.finditer(layer)):
            for start in range(max(end - FRAGMENT_LENGTH, 0), end):
                if layer[start:end] in prefixes:
                    _mark_span(is_secret, offsets[start], offsets[end])
    if 1 not in is_secret:
        return text
    kept = (source[slice(*match.span())] for match in re.finditer(rb"(?:^|(?<=\x01)(?!\x01))\x00*", is_secret))
    # A fragment can end inside a multi-byte character, whose other bytes are dropped.
    return HIDDEN.join(piece.decode(errors="ignore") for piece in kept)


def _mark_span(mask: bytearray, start: int, end: int) -> None:
    mask[start:end] = b"\x01" * (end - start)


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@lru_cache(maxsize=8)
def _index_secrets(secrets: frozenset[str]) -> tuple[frozenset[bytes], frozenset[bytes]]:
    """Return the fragments and the short prefixes of every form of `secrets`."""
    # A secret may itself contain something like an escape, which is decoded along with the server's.
    forms = {layer for secret in secrets for form in _list_forms(secret) for layer, _ in _decode_layers(form)}
    forms = {form for form in forms if len(form) >= MIN_PREFIX_LENGTH}
    fragments = (
        form[start : start + FRAGMENT_LENGTH]
        for form in forms
        for start in range(max(len(form) - FRAGMENT_LENGTH, 0) + 1)
    )
    prefixes = (form[:length] for form in forms for length in range(MIN_PREFIX_LENGTH, FRAGMENT_LENGTH))
    return frozenset(fragments), frozenset(prefixes)


def _list_forms(secret: str) -> Iterator[bytes]:
    """Yield the secret, the credential after its scheme, a Basic credential's password, and each in base64."""
    words = secret.split()
    values = [secret, *words[-1:]]
    if len(words) == 2 and words[0].lower() == "basic":
        with suppress(ValueError):
            credential = base64.b64decode(words[1] + "==").decode(errors="replace")
            values += [credential, credential.partition(":")[2]]
    for value in (value for value in values if len(value) >= MIN_SECRET_LENGTH):
        yield (encoded := _encode_utf8(value))
        # Python writes U+0080 to U+00FF as \xNN.
        yield value.encode("latin-1", errors="replace")
        # One for each alignment within a longer base64 text, less the characters that depend on the bytes before.
        for padding, skipped in ((0, 0), (1, 2), (2, 3)):
            yield base64.b64encode(bytes(padding) + encoded)[skipped:].rstrip(b"=")


def _decode_layers(source: bytes) -> Iterator[tuple[bytes, list[int]]]:
    """Yield `source`, and then the result of each round of unescaping, with "+" as a space.

    Each comes with the offset in `source` of each of its bytes, and of its end.
    """
    layer, offsets = source, list(range(len(source) + 1))
    for _ in range(MAX_ENCODING_DEPTH + 1):
        yield layer.replace(b"+", b" "), offsets
        decoded, decoded_offsets, position = bytearray(), list[int](), 0
        for match in _ESCAPE.finditer(layer):
            if (value := _decode_escape(match)) != match[0]:
                decoded += layer[position : match.start()] + value
                decoded_offsets += offsets[position : match.start()] + [offsets[match.start()]] * len(value)
                position = match.end()
        if not position:
            return
        layer, offsets = bytes(decoded) + layer[position:], decoded_offsets + offsets[position:]


def _decode_escape(match: re.Match[bytes]) -> bytes:
    kind = str(match.lastgroup)
    value = match[kind]
    match kind:
        case "hex" | "octal":
            return bytes([int(value, 16 if kind == "hex" else 8)])
        case "utf16":
            return _encode_utf8(bytes.fromhex(value.decode().replace("\\u", "")).decode("utf-16-be", "surrogatepass"))
        case "code_point":
            return _encode_utf8(chr(int(value, 16)))
        case "entity":
            return _encode_utf8(html.unescape(value.decode()))
    return _CONTROL_CHARACTERS.get(value, value)
