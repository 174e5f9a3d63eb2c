"""English words as the text rules compare them."""

import re
import unicodedata
from functools import lru_cache

# These scripts put no spaces between words, so each character stands as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_TOKEN = re.compile(rf"{_WORD.pattern}|(?<=\w)-(?=\w)|[.,;:!?/•]")
_SPELLINGS = (
    (r"[\u2018\u2019]", "'"),
    (r"[\u2010\u2011]", "-"),
    (r"[*`]", " "),
    (r"=", ":"),
    (r"\b(can'?t|cannot)\b", "can not"),
    (r"\bwon't\b", "will not"),
    (r"n't\b|(?:(?<=\bis)|(?<=\bare)|(?<=\bdo)|(?<=\bdoes))nt\b", " not"),
    (r"\b(there|it|that|here|what)'s\b", r"\1 is"),
    (r"'m\b", " am"),
    (r"'d\b", " would"),
    (r"\be\.g\.", "like"),
    (r"(?<=\d)\.(?=\d)", ""),
    (r"\b0 (?=people|person|\w{2,20}s\b)", "zero "),
    (r"\n", " . "),
    (r"[\u2013\u2014<>|]|\s-+\s|--", " ; "),
    (r"[()\[\]]", " , "),
)

_IRREGULAR_PLURALS = {
    "cactus": "cacti",
    "child": "children",
    "foot": "feet",
    "goose": "geese",
    "mouse": "mice",
    "ox": "oxen",
    "person": "people",
    "tooth": "teeth",
}
_PLURAL_ENDINGS = (
    (r"(s|x|z|ch|sh|o)$", r"\1es"),
    (r"([^aeiou])y$", r"\1ies"),
    (r"(?<=[lr])f$|(?<=[eo]a)f$|(?<=ie)f$|(?<=i)fe$", "ves"),
    (r"man$", "men"),
)


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def split_label(label: str) -> list[str]:
    """The words of a name such as "no_person" or "NoPerson"."""
    return split_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label))


def locate_words(text: str) -> list[tuple[str, tuple[int, int]]]:
    """Each word with its start and end in the text as it was written."""
    return [(word, match.span()) for match in _WORD.finditer(text) for word in split_words(match[0])]


def split_tokens(text: str) -> list[str]:
    """Lower-case words and punctuation, with contractions written out. A list's bullet is "•" and a line's end "."."""
    text = re.sub(r"\n{1,2} {0,8}([-*•]|\d{1,2}[.)]) ", " • ", unicodedata.normalize("NFKC", text).casefold())
    for written, plain in _SPELLINGS:
        text = re.sub(written, plain, text)
    return _TOKEN.findall(text)


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def script_of(letter: str) -> str:
    """The first word of the letter's Unicode name, such as LATIN or CJK."""
    return unicodedata.name(letter, "").partition(" ")[0]


@lru_cache(maxsize=4096)
def _plurals(word: str) -> set[str]:
    plurals = {re.sub(ending, plural, word) for ending, plural in _PLURAL_ENDINGS}
    return plurals | {word + "s", _IRREGULAR_PLURALS.get(word, word)}


def is_plural_of(word: str, noun: str) -> bool:
    return word != noun and word in _plurals(noun)


def same_noun(first: str, second: str) -> bool:
    # Forming plurals is safe where stripping them is not: "planes" must not meet "plan".
    return first in _plurals(second) or second in _plurals(first)


def find_phrase(phrase: list[str], words: list[str]) -> list[range]:
    """Where `phrase` stands in `words`, singular or plural."""
    return [
        range(start, start + len(phrase))
        for start in range(len(words) - len(phrase) + 1)
        if same_noun(phrase[0], words[start]) and all(map(same_noun, phrase, words[start : start + len(phrase)]))
    ]


def with_article(noun: str) -> str:
    if re.match(r"(an?|the) ", noun, re.IGNORECASE):
        return noun
    vowel_sound = re.match(r"(?!uni|use|uti|eu|ewe|one\b)[aeiou]|hour", noun, re.IGNORECASE)
    return f"{'an' if vowel_sound else 'a'} {noun}"
