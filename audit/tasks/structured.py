"""What a reply says in JSON, which may be fenced, cut off, or written as a Python dict."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from audit.tasks.negation import Finding
from audit.tasks.prose import read_prose
from audit.tasks.target import Target
from audit.tasks.words import split_label, word_set

_START = re.compile(r"""(?:\[\s{0,20})?\{\s{0,20}(?:["']|\w{1,40}:)|\[\s{0,20}["']""")
_PIECE = re.compile(r""""((?:[^"\\]|\\.)*)("?)|'([^']*)('?)|([{}\[\]:,])|([^\s{}\[\]:,"][^{}\[\]:,"\n]*)""")
_DEEPEST = 20

_PRESENCE = word_set("""
    answer result response reply output verdict prediction decision conclusion value present presence detected found
    visible exists exist seen contains contain has is are count number num there
""")
_FILLERS = word_set("a an the any in of image picture photo scene frame final total target object n yes or")
_NEGATED = word_set("no not non without absent absence missing free")
_NAME_KEYS = word_set("label class name object type category target item entity subject")
_TEXT_KEYS = word_set("caption description text content message explanation reason summary")
_WRAPPERS = word_set("choices message data results outputs answers predictions")
_SKIPPED_KEYS = word_set("""
    reasoning thought thoughts think thinking analysis question prompt query role id model status success url finish
""")
_FAILURE_KEYS = word_set("error errors exception refusal refused uncertain unsure unclear")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False, "none": False, "absent": False}
_OPPOSITES = {Finding.YES: Finding.NO, Finding.NO: Finding.YES}
_OF_TARGET = {Finding.YES: Finding.NAMED, Finding.NO: Finding.DENIED}


@dataclass
class _Node:
    """An object or a list. A list's keys are empty. A value is None if it is null or cut off."""

    is_list: bool = False
    items: list[tuple[str, _Node | str | None]] = field(default_factory=list)
    closed: bool = False
    starts: list[int] = field(default_factory=list)
    """Where each item's value starts in the text."""


class Value(NamedTuple):
    """The value of a field."""

    text: str | None
    """None if it is null, cut off or an object. A list's items are joined, and an empty one is "none"."""
    start: int
    quote: str
    """The mark that it opens with, if it is a string."""


def field_values(text: str, path: str) -> list[Value]:
    """Every value in `text` under this key, at any depth and in any case. Dots in `path` join nested keys."""
    wanted, end = f".{path.casefold()}", 0

    def below(node: _Node, keys: str) -> Iterator[Value]:
        for (key, value), start in zip(node.items, node.starts, strict=False):
            own = f"{keys}.{key.casefold()}" if key else keys
            if key and own.endswith(wanted):
                yield Value(_as_text(value), start, text[start] if text[start] in "\"'" else "")
            elif isinstance(value, _Node):
                yield from below(value, own)

    values: list[Value] = []
    while start := _START.search(text, end):
        root, end = _parse(text, start.start())
        values += below(root, "")
    return values


def _as_text(value: _Node | str | None) -> str | None:
    if not isinstance(value, _Node):
        return value
    items = [item for _, item in value.items if isinstance(item, str)]
    return ", ".join(items) or "none" if value.is_list and value.closed and len(items) == len(value.items) else None


def read_text(text: str, target: Target) -> set[Finding]:
    """Everything that `text` says about `target`, in JSON and in the prose around it."""
    findings: set[Finding] = set()
    prose, end = [], 0
    while start := _START.search(text, end):
        prose.append(text[end : start.start()])
        root, end = _parse(text, start.start())
        found = set(_read_node(root, target, listed=False))
        # What is cut off may have held the target.
        findings |= found if root.closed else found - {Finding.DESCRIBES}
    around = read_prose("\n".join([*prose, text[end:]]), target)
    return findings | (around - {Finding.DESCRIBES} if prose else around)


def _parse(text: str, start: int) -> tuple[_Node, int]:
    """The object or list that opens at `start`, and where it ends. `json` reads neither cut-off text nor dicts."""
    stack, key = [top := _Node()], ""
    for piece in _PIECE.finditer(text, start):
        items, mark = stack[-1].items, piece[5]
        stack[-1].starts[len(items) :] = [piece.start()]
        if mark in ("{", "["):
            if len(stack) > _DEEPEST:
                return _Node(), len(text)
            stack.append(_Node(is_list=mark == "["))
            items.append((key, stack[-1]))
        elif mark in ("}", "]"):
            stack.pop().closed = True
            if len(stack) == 1:
                return _only(top), piece.end()
        elif mark == ":":
            key = str(items.pop()[1]) if items and isinstance(items[-1][1], str) else ""
            continue
        elif piece[6]:
            items.append((key, None if piece[6].strip() in ("null", "None") else piece[6].strip()))
        elif not mark:
            string = (piece[1] or piece[3] or "").replace("\\n", "\n")
            # A cut-off "no" may be the start of "not sure", but a cut-off sentence can be read.
            items.append((key, string if piece[2] or piece[4] or string.count(" ") > 1 else None))
        key = ""
    return _only(top), len(text)


def _only(top: _Node) -> _Node:
    return next(value for _, value in top.items if isinstance(value, _Node))


def _read_node(node: _Node, target: Target, listed: bool) -> Iterator[Finding]:
    """The findings of one object or list. `listed` is whether it is an item of a list."""
    items = [(set(target.mark(split_label(key))), value) for key, value in node.items]
    names = [value for key, value in items if key and key <= _NAME_KEYS and isinstance(value, str)]
    named = set().union(*(read_prose(name, target) for name in names))
    is_about_other = named <= {Finding.DESCRIBES} and bool(names)
    has_answer = any(_asks_presence(key) for key, _ in items)
    if not has_answer:
        yield from named if node.closed or listed else ()
    for key, value in items:
        if key & _FAILURE_KEYS:
            if _answer(value, target) != {Finding.NO} and value:
                yield Finding.UNABLE
        elif key and key <= {"code", "status"} and re.fullmatch(r"[45]\d\d|fail\w*", str(value)):
            yield Finding.UNABLE
        elif key & {"TARGET", "NARROWER"}:
            yield from _of_target(key, value, target)
        elif key & _SKIPPED_KEYS or (key and key <= _NAME_KEYS and isinstance(value, str)):
            continue
        elif isinstance(value, _Node):
            inner = set(_read_node(value, target, listed=not key))
            if key & _NEGATED:
                inner = {Finding.DENIED if finding is Finding.NAMED else finding for finding in inner}
            # The "present" of {"car": {"present": true}} is no answer.
            yield from inner if key <= _WRAPPERS or _asks_presence(key) else inner - _OPPOSITES.keys()
        elif _asks_presence(key):
            for finding in () if is_about_other else _answer(value, target):
                finding = _OPPOSITES.get(finding, finding) if key & _NEGATED else finding
                yield _OF_TARGET.get(finding, finding) if Finding.NAMED in named else finding
        elif key and value in ("true", "false") and not key & _TEXT_KEYS:
            yield Finding.DESCRIBES
        elif value and (key or node.is_list):
            inner = read_prose(value, target)
            yield from inner if key & _TEXT_KEYS or (node.is_list and len(items) == 1) else inner - _OPPOSITES.keys()


def _asks_presence(key: set[str]) -> bool:
    return bool(key & (_PRESENCE | _NEGATED)) and key <= _PRESENCE | _FILLERS | _NEGATED


def _answer(value: _Node | str | None, target: Target) -> set[Finding]:
    """What a value says when its key asks whether something is there."""
    if value is None:
        return {Finding.DOUBTED}
    if isinstance(value, _Node):
        if not value.is_list:
            return set(_read_node(value, target, listed=False))
        if len(value.items) == 1 and str(value.items[0][1]).lower() in _TRUTHS:
            return _answer(value.items[0][1], target)
        return {Finding.YES if value.items else Finding.NO} if value.closed or len(value.items) > 1 else set()
    if re.fullmatch(r"\d{1,9}(\.0)?", value):
        return {Finding.YES if float(value) else Finding.NO}
    if value.lower() in _TRUTHS:
        return {Finding.YES if _TRUTHS[value.lower()] else Finding.NO}
    return read_prose(value, target)


def _of_target(key: set[str], value: _Node | str | None, target: Target) -> Iterator[Finding]:
    """The findings of a key that names the target, such as "person", "no_people" or "person_has_hat"."""
    is_plain = key - {"TARGET", "NARROWER"} <= _PRESENCE | _FILLERS | _NEGATED | {"detections", "boxes"}
    answers = _answer(value, target) - {Finding.DESCRIBES}
    if not is_plain:
        yield Finding.SUPPOSED
        return
    for finding in answers or {Finding.DOUBTED}:
        finding = _OPPOSITES.get(finding, finding) if key & _NEGATED else finding
        if finding is not Finding.NO or "TARGET" in key:
            yield _OF_TARGET.get(finding, finding)
    yield Finding.DESCRIBES
