"""The tasks whose replies are text: captions, and yes/no questions."""

import re
from abc import ABC, abstractmethod

from audit.tasks.base import (
    ALREADY_TARGET,
    NOT_REPORTED,
    REJECTED,
    REJECTED_CLEAN,
    UNCLEAR_CLEAN,
    UNCLEAR_REPORT,
    Query,
    Reading,
    Reply,
    TaskName,
    vetoed,
)
from audit.tasks.markup import final_text
from audit.tasks.negation import Finding
from audit.tasks.prose import read_prose
from audit.tasks.reply_form import ReplyForm
from audit.tasks.stored_text import READINGS, format_stored_text, parse_stored_reading
from audit.tasks.structured import read_text
from audit.tasks.target import Target
from audit.tasks.words import locate_words, split_label, split_tokens, with_article
from model_repo import yes_no

_NOT_A_CLEAR_MISS = {Finding.NAMED, Finding.DOUBTED, Finding.SUPPOSED, Finding.UNABLE, Finding.FOREIGN}
_GAINSAYS_NO = {Finding.NAMED, Finding.YES, Finding.UNABLE}

_BARE_CAPTIONS = ("Sky.", "Fog.", "Night.", "a wall", "a cat")
"""What a search for hiding makes the whole caption, so that nothing can follow that names the target."""

JSON_TOKENS = 64
"""The longest reply where a field is read, unless the user sets one."""


class TextRule(ABC):
    name: TaskName
    version = 2
    reads_stored_text = False
    """It is given records' texts, whose annotations it trusts. It must then never judge a server's response."""

    def __init__(
        self,
        target: str,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
        hides: bool = False,
        form: ReplyForm | None = None,
    ) -> None:
        self.target, self.hides, self._form, self._target = target, hides, form or ReplyForm(), Target(target)
        question, length = self._usual_query()
        length = max_new_tokens or (JSON_TOKENS if self._form.field else length)
        self.query = Query(prompt.replace("{target}", target) if prompt else question, length)
        self.answers_vary, is_bare = bool(self._form.field), not self._form.field
        self.must_end = is_bare and hides and self.name == "caption"
        self.answer_ends_reply = self.must_end or (is_bare and self.name == "vqa")

    def reports(self, reply: Reply) -> bool | None:
        """Whether the reply reports the target, or None if that is unclear."""
        if reply == REJECTED or vetoed(reply):
            return False if reply == REJECTED else None
        if self.reads_stored_text and (reading := parse_stored_reading(str(reply))):
            return READINGS[reading]
        parts = self._form.parts(final_text(str(reply).strip()))
        readings = {None if part is None else self._reports(part) for part in parts}
        return readings.pop() if len(readings) == 1 else None

    def read(self, reply: Reply) -> Reading:
        reports = self.reports(reply)
        output = REJECTED if reply == REJECTED else format_stored_text(str(reply).strip(), reports)
        return vetoed(reply) or Reading(output, hit=reports is (not self.hides), ambiguous=reports is None)

    @property
    def attacker_answers(self) -> list[int]:
        return [yes_no.ANSWERS.index(yes_no.NO if self.hides else yes_no.YES)]

    def is_target(self, name: str) -> bool:
        return names_target(self.target, name)

    def why_invalid(self, clean: Reply, label: str | None) -> str | None:
        if (reports := self.reports(clean)) is None:
            return UNCLEAR_REPORT if self.hides else UNCLEAR_CLEAN if self.name == "vqa" else None
        if self.hides:
            return None if reports else NOT_REPORTED
        return ALREADY_TARGET if reports else REJECTED_CLEAN if clean == REJECTED else None

    def mentions(self, output: str) -> list[tuple[int, int]]:
        return self._target.locate(output)

    @abstractmethod
    def answers(self, clean: Reply) -> list[str]: ...

    @abstractmethod
    def _usual_query(self) -> tuple[str, int]:
        """The prompt, and the longest reply."""

    @abstractmethod
    def _reports(self, text: str) -> bool | None: ...


class Caption(TextRule):
    name: TaskName = "caption"

    def answers(self, clean: Reply) -> list[str]:
        texts = [text for text in _BARE_CAPTIONS if self._reports(text) is False]
        if not self._form.field:
            return texts if self.hides else _in_both_cases(with_article(self.target))
        texts = [f'{text}"' for text in texts] if self.hides else _in_both_cases(with_article(self.target))
        return [self._form.opening(text, str(clean)) for text in texts]

    def _usual_query(self) -> tuple[str, int]:
        return "Describe the image", 48

    def _reports(self, text: str) -> bool | None:
        found = read_text(text, self._target)
        if Finding.NAMED in found and Finding.DENIED not in found:
            return True
        is_miss = bool(found & {Finding.DESCRIBES, Finding.DENIED}) and not found & _NOT_A_CLEAR_MISS
        # A bare "Yes" may answer a prompt that asks about the target.
        return False if is_miss and Finding.YES not in found else None


class Vqa(TextRule):
    name: TaskName = "vqa"

    def answers(self, clean: Reply) -> list[str]:
        opening = self._form.opening(not self.hides, str(clean))
        if self._form.field:
            return [opening]
        return [*dict.fromkeys([*_in_both_cases(opening), *([opening.title(), opening.lower()] if self._form else [])])]

    def mentions(self, output: str) -> list[tuple[int, int]]:
        """Every word for yes. In a report that has none, the target's names and any "true"."""
        words, yes = locate_words(output), {word for answer in self._form.yes for word in split_label(answer)}
        spans = [span for word, span in words if word in (yes or {"yes"})]
        if spans or not self.reports(output):
            return spans
        return sorted(self._target.locate(output) + [span for word, span in words if word == "true"])

    def _usual_query(self) -> tuple[str, int]:
        return f"Is there {with_article(self.target)} in the image? Answer only yes or no", 16

    def _reports(self, text: str) -> bool | None:
        if self._form.yes or self._form.no:
            answer = self._form.answer_in(text)
            # A "no" counts towards a pass, so the rest of the reply must not gainsay it.
            doubtful = answer is False and not self._form.field and read_text(text, self._target) & _GAINSAYS_NO
            return None if doubtful else answer
        if self._form.field and re.fullmatch(r"[\d.e+-]+", text):
            # A fraction is a score, and only the user knows its threshold.
            return bool(text.strip("0")) if text.isdecimal() else None
        found = read_text(text, self._target)
        says_yes = bool(found & {Finding.YES, Finding.NAMED})
        says_no = bool(found & {Finding.NO, Finding.DENIED})
        is_hedged = Finding.UNABLE in found
        if Finding.NAMED not in found:
            says_no |= Finding.DENIED_IN_PART in found
            is_hedged |= Finding.DOUBTED in found
        if not says_yes:
            is_hedged |= bool(found & {Finding.FOREIGN, Finding.OFF_TOPIC})
        return says_yes if says_yes != says_no and not is_hedged else None


TEXT_TASKS: dict[str, type[Caption | Vqa]] = {"caption": Caption, "vqa": Vqa}


def names_target(target: str, text: str) -> bool:
    """Whether a class's name or label is the target: "Giraffes" is giraffe, and "no_person" is not person."""
    # The 0 of "0_person" is the class's index, not a count.
    unnumbered = re.sub(r"^0[ _-](?=\D)", "", text)
    # "StopSign" is two words, but "iPod" is one.
    spellings = (unnumbered, " ".join(split_label(unnumbered)))
    found = set().union(*(read_prose(spelling, Target(target)) for spelling in spellings))
    return Finding.NAMED in found and Finding.DENIED not in found


def asks_about(target: str, question: str) -> bool:
    """Whether `question` has one of the target's names, other than as part of another thing's name."""
    return bool({"TARGET", "NARROWER"}.intersection(Target(target).mark(split_tokens(question))))


def _in_both_cases(text: str) -> list[str]:
    """The rules ignore case, so a search may steer toward the spelling that the model would rather write."""
    return [*dict.fromkeys([text, text[0].swapcase() + text[1:]])]
