"""Where a text names the target, and where the target's word is only part of another thing's name."""

import re

from audit.tasks.synonyms import compound_names, names_for
from audit.tasks.words import (
    find_phrase,
    is_plural_of,
    locate_words,
    same_noun,
    split_tokens,
    split_words,
    with_article,
    word_set,
)

# After any name, these nouns make it another thing: a "bus station" is no bus.
_HEADS = word_set("""
    station terminal depot shelter garage dealership showroom factory shop store museum lot lane path pathway walkway
    route trail bridge tunnel underpass platform yard zone area enclosure exhibit habitat pen cage kennel house farm
    rack ramp dock hangar feeder food bowl bed collar leash carrier trailer seat key ticket schedule driver owner keeper
    paper box cutter sauce lover rental repair symbol signage detection detector crosswalk sidewalk
""")
# Heads that are verbs or things of their own elsewhere, so that they count only after these names.
_PAIRS = {
    "adult baby": "elephant giraffe zebra bear cow sheep goat horse bird duck cat dog deer monkey animal lamb calf seal"
    " rhino hippo lion tiger panda gorilla penguin pig chick chicken rabbit bunny fox owl turtle dolphin whale kangaroo"
    " camel squirrel swan goose stroller carriage bottle crib monitor blue carrot spinach corn shower clothes blanket",
    "bicycle bike": "stand helmet pump lock sign",
    "bird": "bath nest",
    "boy girl": "band",
    "bus tram taxi": "stop stand line sign",
    "car": "park wash",
    "cat dog": "park tree flap door treat show",
    "child kid": "safety lock goat",
    "couple": "of more",
    "crowd": "control barrier",
    "guy": "wire rope line",
    "human": "made built",
    "lady": "bug beetle",
    "man": "made hole cave",
    "orange": "juice cat shirt jacket vest cone flower light color sky wall",
    "passenger": "train bus jet plane airplane aircraft car vehicle van ship boat ferry side door window",
    "pedestrian": "crossing sign signal light street mall",
    "train tram": "track line crossing stop set",
    "truck": "stop",
    "zebra": "crossing crosswalk",
}
_PAIRED_HEADS = {name: word_set(heads) for names, heads in _PAIRS.items() for name in names.split()}
# After the other names of people, a head is a verb: "a woman shops".
_MODIFYING_PEOPLE = word_set("baby child kid human passenger pedestrian tourist")
_VERB_HEADS = word_set("stop stand park wash sign signal show line treat nest lock pump")
_LIKENESSES = word_set("statue sculpture figurine toy costume mask print pattern logo sticker shaped like sized themed")
_DETERMINERS = word_set("a an the this that his her their its some two")
_OTHER_NAMES = [
    name.split()
    for name in ("dvd player", "cd player", "record player", "sea horse", "ski lift", "cable car", "train car")
]
_PRONOUNS = word_set("someone somebody anyone anybody everyone everybody individuals")


class Target:
    """The names of one target: its plurals, synonyms and narrower names."""

    def __init__(self, target: str) -> None:
        self.words = split_words(with_article(target))[1:]
        self._names, self._narrower = names_for(self.words)
        # A name may have punctuation in it: "St. Bernard".
        self._names.append([token for token in split_tokens(with_article(target))[1:] if token != "-"])
        self.is_person = ["person"] in self._names
        self._other_things = [name for name in compound_names() + _OTHER_NAMES if name not in self._names]

    def locate(self, text: str) -> list[tuple[int, int]]:
        """The start and end of every name in `text`, whatever is said of it."""
        located = locate_words(text)
        spans = self._spans([word for word, _ in located])
        return sorted((located[span[0]][1][0], located[span[-1]][1][1]) for span in spans)

    def mark(self, tokens: list[str]) -> list[str]:
        """`tokens` without hyphens, and with each name replaced by what it stands for.

        That is TARGET, NARROWER ("woman" for person), LIKENESS ("giraffe statue", "hot dog") or "thing" ("bus stop").
        """
        words = [token for token in tokens if token != "-"]
        hyphened = [after == "-" for token, after in zip(tokens, [*tokens[1:], ""], strict=False) if token != "-"]
        others = {at: span for name in self._other_things for span in find_phrase(name, words) for at in span}
        marked = list(words)
        for span, mark in sorted(self._spans(words).items(), key=lambda item: len(item[0])):
            other = others.get(span[0], range(0))
            if len(other) > len(span) and span[-1] in other:
                mark = "LIKENESS"
            else:
                mark = self._as_modifier(words, span, hyphened[span[-1]]) or mark
            marked[span.start : span.stop] = [mark] + [""] * (len(span) - 1)
        return [word for word in marked if word]

    def _spans(self, words: list[str]) -> dict[range, str]:
        spans = {span: "NARROWER" for name in self._narrower for span in find_phrase(name, words)}
        spans |= {span: "TARGET" for name in self._names if name for span in find_phrase(name, words)}
        pronouns = _PRONOUNS if self.is_person else ()
        return spans | {range(at, at + 1): "TARGET" for at, word in enumerate(words) if word in pronouns}

    def _as_modifier(self, words: list[str], span: range, hyphened: bool) -> str | None:
        """The mark of a name that only modifies the next word, or None if it stands for itself."""
        name, before = words[span[-1]], words[max(span.start - 3, 0) : span.start]
        head, after = [*words[span.stop : span.stop + 2], "", ""][:2]
        if head == "parking" and after in _HEADS:
            return "thing"
        if name in _PRONOUNS or any(is_plural_of(name, known[-1]) for known in self._names + self._narrower if known):
            return None
        if (head in _LIKENESSES or head[:-1] in _LIKENESSES) and (hyphened or not head.startswith("like")):
            return "LIKENESS"
        heads = _PAIRED_HEADS.get(name, frozenset())
        if not self.is_person or name in _MODIFYING_PEOPLE:
            heads |= _HEADS
        if not any(same_noun(head, known) for known in heads):
            return "LIKENESS" if hyphened and re.fullmatch(r"\w+(ed|er|ly)|size|proof", head) else None
        # The head may be a verb: "a bus stops", "a pedestrian crossing the road".
        if head.endswith(("s", "ing")) and not hyphened:
            if after in _DETERMINERS or (head.endswith("ing") and after in ("street", "road", "over", "through")):
                return None
            if head[:-1] in heads and before[-1:] in (["a"], ["an"]):
                return None
            if head[:-1] in _VERB_HEADS:
                return None if {"a", "an", "one", "the"} & set(before) else "LIKENESS"
        return "thing"
