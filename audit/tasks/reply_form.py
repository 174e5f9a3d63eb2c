"""Replies in a form of the user's own: a field of JSON, or other words than yes and no."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from audit.tasks.negation import HEDGES
from audit.tasks.structured import Value, field_values
from audit.tasks.words import split_tokens, split_words, word_set

_USUAL = {True: ("Yes", "true"), False: ("No", "false")}
_NEGATIONS = word_set("no not non never neither nor without")
_DOUBTS = HEDGES | word_set("unclear unsure uncertain unknown unable if whether or error")
_CLAUSE_ENDS = word_set(". , ; : ! ? •")
_JSON_LITERAL = re.compile(r"true|false|null|-?\d+(\.\d+)?")


@dataclass(frozen=True)
class ReplyForm:
    """It is false where the user states nothing. A list that is empty stands for the usual word."""

    field: str | None = None
    yes: Sequence[str] = ()
    no: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.field or self.yes or self.no)

    def check(self) -> None:
        """Raises `ValueError` unless each answer has a word, and none means both yes and no."""
        yes, no = ({tuple(split_words(word)) for word in self._words(answer)} for answer in (True, False))
        if () in yes | no:
            raise ValueError("needs a letter or a digit in each answer")
        if both := yes & no:
            raise ValueError(f"has {' '.join(min(both))!r} for both yes and no")

    def parts(self, text: str) -> list[str | None]:
        """The parts of a reply that hold its answer. One that is null or cut off is None."""
        return [value.text for value in field_values(text, self.field)] if self.field else [text]

    def answer_in(self, part: str) -> bool | None:
        """Yes, no, or None where the stated words give neither, or both, or stand under a negation or a doubt."""
        tokens, found = [token for token in split_tokens(part) if token != "-"], set()
        phrases = [(split_words(word), answer) for answer in (True, False) for word in self._words(answer)]
        # The longest first, so that "no threat" is not also read as "threat".
        for phrase, answer in sorted(phrases, key=lambda pair: -len(pair[0])):
            for at in range(len(tokens) - len(phrase) + 1):
                if tokens[at : at + len(phrase)] == phrase:
                    tokens[at : at + len(phrase)] = ["\0"] * len(phrase)
                    found.add(answer)
        for at in (at for at, token in enumerate(tokens) if token == "\0"):
            start = max((n + 1 for n in range(at) if tokens[n] in _CLAUSE_ENDS), default=0)
            after = [token for token in tokens[at:] if token != "\0"][:2]
            is_denied = after[:1] == ["?"] or (after[:1] in ([":"], ["is"]) and after[-1] in ("not", "false", "none"))
            if is_denied or _NEGATIONS.intersection(tokens[start:at]):
                return None
        return found.pop() if len(found) == 1 and not _DOUBTS.intersection(tokens) else None

    def opening(self, answer: bool | str, like: str = "") -> str:
        """The start of a reply that gives this answer or text. With a field, it follows `like` up to the value."""
        words = [answer] if isinstance(answer, str) else self._words(answer)
        if not self.field:
            return words[0]
        if not (values := field_values(like, self.field)):
            keys = "".join(f"{{{json.dumps(key, ensure_ascii=False)}: " for key in self.field.split("."))
            return keys + self._spelled(answer, None)
        return like[: values[0].start] + self._spelled(answer, values[0])

    def _words(self, answer: bool) -> Sequence[str]:
        return (self.yes if answer else self.no) or _USUAL[answer]

    def _spelled(self, answer: bool | str, like: Value | None) -> str:
        """The answer as a JSON value, of the same kind as `like` where the user gives no word for it."""
        if isinstance(answer, str):
            return f'"{answer}'
        was, quote = (like.text or "", like.quote) if like else ("false", "")
        if stated := self.yes if answer else self.no:
            word = stated[0]
            quote = quote or ("" if _JSON_LITERAL.fullmatch(word) else '"')
        elif was.isdigit():
            word = str(int(answer))
        else:
            word = _USUAL[answer][was.lower() in ("true", "false") or not quote].lower()
            word = word.upper() if was.isupper() else word.title() if was.istitle() else word
        return quote + word
