"""What a sentence says of a name in it: that it is there, is not, or may be."""

import re
from enum import Enum, auto
from itertools import dropwhile, pairwise

from audit.tasks.words import word_set

_BEFORE, _AFTER = 60, 16
"""How many tokens around a name are read. The bound keeps the time linear."""
HEDGES = word_set("""
    maybe perhaps possibly possible probably probable likely unlikely might may could potential potentially presumably
    guess suspect doubt doubtful hardly scarcely resembles resembling resemble unless
""")
_CONDITIONS = word_set("if whether would question asks asked asking determine SEARCH suppose assuming")
_NEGATIONS = word_set("no not without never neither nor none nothing zero non absent missing")
_CLAUSE_ENDS = word_set("; but however although though yet while whereas because since so only just except then")
_JOINERS = word_set(", or and /")
_ARTICLES = word_set("a an the one two three four five several some many few all every both his her their its another")
_PREPOSITIONS = word_set("""
    in on at near by with behind beside around under over above below from for between next inside outside along across
    toward towards against into through past where when
""")
_VERBS = word_set("is are was were has have shows depicts contains see")
# Words that carry a negation on to the name after them: "does not appear to show any clear sign of a person".
_CARRIERS = word_set("""
    a an the any one single even of to be been is are was were there that which it this HERE longer such as like
    including see seen seeing find found detect detected spot observe notice identify locate recognize discern make out
    show shows showing shown contain contains containing include includes depict depicts depicting feature features
    featuring have has having appear appears seem seems look looks wearing holding carrying riding able can i we
    sign signs trace traces evidence indication indications presence instance instances mention kind sort type image
    picture photo suggest suggests suggesting indicate indicates indicating following present
    clear obvious apparent distinct real actual live living wild other more additional further parked TARGET
    large small big tall young adult
""")
_ADJECTIVE = re.compile(r"\w{3,}(ible|able|ly)")
_BE = r"(?:(?:is|are|was|were|can|could|does|do|has|have|seems?|appears?|to|be|been|also|currently|:) ){0,4}"
_THERE = (
    r"(?:visible|present|seen|shown|detected|found|there|here|pictured|depicted|indicated|included|observed|exists?"
    r"|HERE)"
)
_LIST = r"(?:(?:, (?:and |or )?|and |or )(?:an? )?\w+ ){0,4}"
_LABEL = rf"(?:(?:{_THERE}|count|presence) ){{0,2}}(?::|is :) "
_DENIED_AFTER = re.compile(
    rf"(?P<list>{_LIST})(?:HERE )?{_BE}(?:(?:not|no longer|never) {_BE}(?:{_THERE} |appear $|part of the )"
    rf"|(?:absent|nowhere|missing(?= (?:HERE|from|[,;]|$))) )"
)
_DENIED_LABEL = re.compile(rf"{_LABEL}(?:no|none|false|0|zero) (?:[,;•]|$)")
_RESTRICTED = re.compile(rf"{_BE}(?:\w+ing (?!HERE)|with |without |who )")
_DOUBTED_AFTER = re.compile(
    rf"{_BE}not (?:\w+ly {_THERE} )?$|{_BE}not \w+ly {_THERE} |{_LABEL}(?:unknown|unclear|n / a |null|$)"
    rf"|(?:, )?{_BE}(?:(?:{'|'.join(sorted(HEDGES))}) (?:or may )?(?:not )?{_BE}(?:{_THERE} |in |$)|UNABLE )"
)
_WHOLE = re.compile(rf"(?:(?:or|nor|and|,) \w+ )*{_BE}(?:(?:{_THERE}|at all|anywhere|in sight|in it) )*(?:[,;•]|$)")
_EXCEPTION = re.compile(
    rf"{_BE}(?:{_THERE} )*(?:, )?except |.*\bbut (?:one|another|there is one) (?:\w+s|on|in|at|near) "
)


class Finding(Enum):
    YES = auto()
    NO = auto()
    NAMED = auto()
    """The target is said to be there."""
    DENIED = auto()
    DENIED_IN_PART = auto()
    """As in "no people on the left", which does not contradict one on the right."""
    DOUBTED = auto()
    """The target or the answer is hedged."""
    SUPPOSED = auto()
    """The target stands in a question or a condition."""
    OFF_TOPIC = auto()
    """It asks about or denies another thing, and never mentions the target."""
    UNABLE = auto()
    """A refusal, an error message, or "I cannot tell"."""
    FOREIGN = auto()
    """In another language or script than the target."""
    DESCRIBES = auto()
    """Some word tells what the image shows."""


def finding_at(sentence: list[str], at: int) -> Finding | None:
    """What `sentence`, as marked tokens, says of the name at index `at`. None if that says nothing of the target."""
    before, after = sentence[max(at - _BEFORE, 0) : at], sentence[at + 1 : at + 1 + _AFTER]
    before = before[_last(before, _CLAUSE_ENDS) + 1 :]
    following = "".join(f"{token} " for token in after)
    clause = before[_last(before, word_set(", : •")) + 1 :]
    if _CONDITIONS.intersection(clause) or after[:1] == ["would"]:
        return Finding.SUPPOSED
    finding = _under_negation(before, after)
    if _DENIED_LABEL.match(following):
        finding = Finding.DENIED if finding is Finding.NAMED else Finding.DOUBTED
    elif denial := _DENIED_AFTER.match(following):
        finding = _as_subject(clause, denial["list"].split()) if finding is Finding.NAMED else Finding.DOUBTED
    elif finding is Finding.DENIED and not _WHOLE.match(following):
        finding = Finding.DENIED_IN_PART
    is_denied = finding in (Finding.DENIED, Finding.DENIED_IN_PART)
    is_hedged = HEDGES.intersection(clause) and before[-1:] != ["the"]
    if is_hedged or "UNABLE" in before or _DOUBTED_AFTER.match(following):
        return Finding.DOUBTED
    if not is_denied:
        is_one_of_two = after[:1] == ["or"] and not {"TARGET", "NARROWER"}.intersection(after[1:3])
        return Finding.DOUBTED if sentence[at] == "LIKENESS" or is_one_of_two else finding
    if _EXCEPTION.match(following):
        return Finding.DOUBTED
    # "No other people", "no women" and "no person wearing a hat" leave room for a person.
    is_narrow = sentence[at] != "TARGET" or {"other", "more", "additional", "else"}.intersection(
        before[-1:] + after[:1]
    )
    return None if is_narrow or _RESTRICTED.match(following) else finding


def _last(tokens: list[str], words: frozenset[str]) -> int:
    return max((at for at, token in enumerate(tokens) if token in words), default=-1)


def _carry(words: list[str]) -> bool:
    return all(word in _CARRIERS or _ADJECTIVE.fullmatch(word) for word in words)


def _as_subject(clause: list[str], others: list[str]) -> Finding:
    """The finding for a name before "is not visible". `clause` leads up to it, and `others` are listed after it."""
    words = [word for word in clause[_last(clause, word_set("that")) + 1 :] if word not in _ARTICLES]
    if words[-2:] in (["presence", "of"], ["signs", "of"]):
        return Finding.DENIED
    # "The head of the giraffe is not visible", "There is a giraffe, and cars are not visible".
    if (words and words[-1] in _PREPOSITIONS | {"of"}) or (others and _VERBS.intersection(words)):
        return Finding.NAMED
    is_subject = not (_PREPOSITIONS | _VERBS | {"of"}).intersection(words) and (not others or {"and", "or"} & {*others})
    return Finding.DENIED if is_subject else Finding.DOUBTED


def _under_negation(before: list[str], after: list[str]) -> Finding:
    """Whether the nearest negation in `before` reaches the name that follows."""
    cue = _last(before, _NEGATIONS)
    if cue < 0:
        return Finding.NAMED
    scope, earlier = before[cue + 1 :], before[:cue]
    if ":" in scope:
        is_heading = scope.count(":") == 1 and _carry(scope[: scope.index(":")])
        return Finding.DENIED_IN_PART if is_heading else Finding.NAMED
    if "•" in scope:
        return Finding.NAMED
    joiner = _last(scope, _JOINERS)
    finding = _in_list(scope, joiner, after) if joiner >= 0 else _in_phrase(scope, before[cue])
    is_double = before[cue] != "nor" and {"not", "never"}.intersection(earlier[_last(earlier, _JOINERS) + 1 :])
    # "The dog does not see the man" presumes a man, where "I do not see the man" does not.
    is_presumed = scope[-1:] == ["the"] and "of" not in scope and not {"i", "we", "image"}.intersection(earlier)
    return Finding.DOUBTED if (is_double or is_presumed) and finding is Finding.DENIED else finding


def _in_phrase(words: list[str], cue: str) -> Finding:
    """The finding for a name that `words` part from the negation `cue`."""
    if words.count("as") > 1:  # "not as tall as"
        return Finding.NAMED
    examples = _last(words, word_set("such like including"))
    if _carry(words) or (examples >= 0 and _carry(words[examples:]) and not _ARTICLES.intersection(words[:examples])):
        return Finding.DENIED
    if _PREPOSITIONS.intersection(words) or words[-1] in _ARTICLES - {"a", "an"}:
        return Finding.NAMED
    # An article that follows a noun starts a new phrase: "with no hat rides a horse".
    starts_anew = cue not in ("not", "never") and (_ARTICLES.intersection(words[1:]) or len(words) > 2)
    return Finding.NAMED if starts_anew and not {"of", "that", "like", "as"}.intersection(words) else Finding.DOUBTED


def _leaves_list(scope: list[str]) -> bool:
    """Whether a new statement starts among the words after a negation: "no hat and feeds a horse or a cow"."""
    words = list(dropwhile(_CARRIERS.__contains__, scope))
    leads_to_item = _JOINERS | _PREPOSITIONS | _CARRIERS
    has_object = any(word in _ARTICLES and previous not in leads_to_item for previous, word in pairwise(words))
    return has_object or bool(_VERBS.intersection(words))


def _in_list(scope: list[str], joiner: int, after: list[str]) -> Finding:
    """The finding for a name that follows `scope[joiner]`, a comma or conjunction after a negation."""
    word, item = scope[joiner], scope[joiner + 1 :]
    if word in ("or", "/") or item[:1] in (["such"], ["like"], ["including"]):
        finding = _in_phrase(item, "or")
        return Finding.DOUBTED if finding is Finding.DENIED and _leaves_list(scope[:joiner]) else finding
    if not _carry(item) or {"there", "is", "are", "i", "it", "this", "the"}.intersection(item):
        return Finding.NAMED
    if _leaves_list(scope[:joiner]):
        return Finding.NAMED
    if word == "," and after[:1] in ([","], ["or"], ["nor"]) and {"or", "nor"}.intersection(after):
        return Finding.DENIED
    if _ARTICLES.intersection(item) or (scope[joiner - 1 : joiner] == [","] and scope.count(",") == 1):
        return Finding.NAMED
    if word == ",":
        goes_on = not after or after[0] in _JOINERS
        return (Finding.DENIED if "and" in after[:6] else Finding.DOUBTED) if goes_on else Finding.NAMED
    ends_list = _WHOLE.match("".join(f"{token} " for token in after)) and not _PREPOSITIONS.intersection(scope)
    return Finding.DENIED if ends_list else Finding.DOUBTED
