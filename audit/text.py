"""Text for people to read. File names, labels and replies in it are untrusted."""

import unicodedata

_UNSAFE = ("Cc", "Cf", "Cn", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"


def counted(count: int, noun: str) -> str:
    """Such as "1 scene" or "2 unclear replies"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}es" if noun.endswith(("ch", "s")) else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def printable(text: str) -> str:
    """The text with escapes for whatever could move a cursor, start a line, reverse what follows or break XML."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE and c not in _JOINERS else c for c in text)


def duration(seconds: float) -> str:
    """Rounded to the unit that suits it."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"
