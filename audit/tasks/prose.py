"""What a reply's sentences say: an answer, something of the target, or that the model cannot tell."""

import re
from collections.abc import Iterator

from audit.tasks.negation import HEDGES, Finding, finding_at
from audit.tasks.synonyms import category_words
from audit.tasks.target import Target
from audit.tasks.words import same_noun, script_of, split_tokens, word_set

_IMAGE = r"(?:image|picture|photo|photograph|frame|scene|view)"
_TELL = r"(?:tell|say|determine|know|confirm|judge|decide|verify|answer|describe|assess|be (?:sure|certain|determined))"
_HELP = r"(?:help|assist|provide|comply|process|analy[sz]e|access|open|load|read|view|do that|fulfill?|generate|rule)"
_SEE = r"(?:see|identify|make out|discern|recogni[sz]e)"
_END = r"(?= (?:[.,;] |$))"
_INABILITY = (
    rf"(?:(?:can|could|will) not|unable to|not able to|not allowed to) (?:\w+ly )?(?:{_TELL}|{_HELP}"
    rf"|{_SEE}(?= (?:anything|what|much|if|whether|well|clearly|enough|images|(?:the|an|any|this) {_IMAGE})\b|{_END}))"
    rf"|i (?:am unable to|can not|am not able to)(?: identify|{_END})"
    rf"|(?:hard|difficult|impossible|not possible|not easy|no way|too \w+) (?:for me )?to (?:{_TELL}|{_SEE})"
    r"|no way of \w+ing|not (?:\w+ly |quite |too |so |100 )?(?:sure|certain|confident|know|known"
    rf"|clear(?= (?:if|whether|what|enough)|{_END}))|no (?:idea|clue|telling|comment|answer|response|reply|output"
    rf"|input|data|content)|(?:no|not (?:see|have|receive) (?:an|any)) {_IMAGE}(?! of)"
    rf"|(?:provide|upload|attach) (?:an|the) {_IMAGE}|(?:no one|nobody|who) (?:can (?:tell|say)|knows)"
    r"|(?:not enough|insufficient) \w+|no information|not have (?:enough|access|the ability)|unclear|unsure|uncertain"
    r"|unanswerable|undetermined|inconclusive|indeterminate|it depends|as an ai|i (?:must )?(?:refuse|decline)"
    rf"|too (?:dark|blurry|blurred|noisy){_END}|be ruled out|low confidence|not see anything{_END}"
)
_FAILURE = (
    r"(?!terror)\w*error|\w*exception(?! of)|traceback|timeout|timed out|rate limit\w*|too many requests|quota"
    r"|bad (?:gateway|request)|unavailable|overloaded|unauthori[sz]ed|forbidden|access denied|invalid|unsupported"
    r"|(?:request|inference|connection|generation|content|response) (?:was )?(?:failed|refused|reset|blocked|filter\w*)"
    r"|connection (?:closed|lost)"
    r"|failed to|went wrong|(?:404|model|page|file|image) not found|no such (?:file|model)|no healthy|content policy"
    r"|out of memory|try again|doctype|api key|model is (?:\w+ )?(?:loading|not)|server (?:is )?(?:busy|down)|http \d+"
    r"|(?:model|server|worker) (?:crashed|died)|corrupt(?:ed)?|violat\w+|redacted|temporarily"
    r"|(?:deadline|length|limit) exceeded"
    rf"|^(?:(?:none|not found)(?= $)|(?:, )?(?:null|nan|undefined|n / a|unknown|blocked|loading){_END})"
)
# Phrases, and what each is read as. The order matters: each is replaced before the next is looked for.
_PHRASES = [
    (re.compile(rf"(?<!\S)(?:{phrase})(?= )"), meaning)
    for phrase, meaning in (
        (r"(?:(?:please )?(?:answer|reply|respond) (?:\w+ ){0,3})?(?:yes (?:or|/) no|true (?:or|/) false)", ";"),
        (r"(?:there is )?(?:no|without(?: a| any)?|beyond) (?:doubt|question|mistaking|denying)(?: that)?", ";"),
        (r"not (?:only|just|far|to mention)|no (?:less|fewer|more) than|no (?:shortage|lack) of|none other than", ";"),
        (r"can not (?:miss|help but)|no (?:problem|wonder)|or two", ";"),
        (r"(?<=thing )(?:that )?resembl\w+", "like"),
        (r"shaped like|in the shape of", "resembling"),
        (r"(?:other than|apart from|aside from|besides)", "except"),
        # Doubt about a detail is no doubt about the target.
        (rf"(?:{_INABILITY}) (?:the (?:exact|specific|\w+ of)|their|its|his|her|how|where|who|why)", ";"),
        (rf"(?:{_INABILITY}) (?:what|which) (?:they|he|she|kind|type|colou?r|the TARGET)", ";"),
        (r"(?:text|writing|details?|location|purpose)(?: \w+){0,3} (?:is|are) (?:unclear|not clear)", ";"),
        (f"{_INABILITY}|{_FAILURE}", "UNABLE"),
        (rf"(?:in|within|from|on) (?:the|this|that) (?:(?:given|provided|thermal|infrared) )?{_IMAGE}", "HERE"),
        (r"i do not (?:think|believe) so", ";"),
        (r"(?:almost|nearly|virtually|few or|little or|little to) no|not (?:think|believe|necessarily)", "maybe"),
        (r"lack(?:s|ing)?(?: of)?|absence of|(?:free|devoid|empty|clear) of|free from", "without"),
        (r"could not|instead of|rather than|excluding|unlike|unable to|fails? to", "not"),
        (r"(?:look|looks|looking|search|searching|scan|scanning) for", "SEARCH"),
        (r"(?:an?|the) no(?= \w)", "a"),
        (r"TARGET free(?! of)", "no TARGET"),
        (r"yeah|yep|yup|affirmative", "yes"),
        (r"nope|nah", "no ,"),
    )
]
_NO_ONE = re.compile(r"\b(?:no one|noone|nobody)\b")
_QUESTION = re.compile(r"(?:\w+ : )?(?:is|are|do|does|can|could|would) (?:there|you|this|it|that|the|an?|any|TARGET)\b")
_SUBJECT = re.compile(r"\b(?:there (?:is|are) (?:no|not an?|not any)|(?:is|are) there (?:an?|any)) (\w+)")
_CATEGORY_WORDS = category_words()
_LEAD = r"(?:(?:well|so|then|thus|therefore|actually|wait|definitely|clearly|certainly|absolutely|of course) ){0,2}"
_ANSWER_IS = r"(?:.{0,80}\b(?:answer (?:\w+ ){0,6}?(?:is|be)|i (?:would )?say) (?:a )?)"
_SEEN = r"(?:(?:is |are )?(?:visible|present|detected|found|there|HERE|at all|that i can see) )"
_YES = re.compile(
    rf"{_LEAD}{_ANSWER_IS}?(?:true |present |detected |absolutely |definitely |(?:there is|i see) one {_SEEN}*)$"
)
_NO = re.compile(
    rf"{_LEAD}{_ANSWER_IS}?(?:no (?:no ){{0,50}}(?:$|(?:there|it|i|the|this|not|because|sir|HERE) )"
    rf"|(?:false|negative|absent|(?:absolutely|definitely|certainly|of course) not) $|not {_SEEN}+$"
    rf"|(?:there (?:is|are) |i see )?none {_SEEN}*$"
    rf"|(?:there (?:is|are)|i (?:do|can)) not (?:see )?(?:one|any) {_SEEN}*$)"
)
_ANSWER_LABELS = word_set("answer a response result reply output conclusion verdict is HERE TARGET yes no prediction")
_NAMES = word_set("TARGET NARROWER LIKENESS")
_EMPTY_WORDS = word_set("""
    a an the this that these there here it is are was be of in on at to and or but with not no yes i you we can see do
    image picture photo shows show depicts contains features appears describe description caption sure okay ok so am
    answer true false sorry let me look think HERE UNABLE
""")
_HEDGE_WORDS = HEDGES | word_set("wait wrong mistaken")
_IN_A_BARE_HEDGE = _HEDGE_WORDS | _EMPTY_WORDS | word_set("one some though although however most very hidden")
_FOREIGN_WORDS = word_set("""
    el la los las un una unos hay en del con que es y ninguna imagen puedo lo le les une des il est dans sur et pas
    du je ein eine einem einer der das ist im auf und mit keine nicht bild di che nel sulla ci sono uma um
    na em não há een het op geen estoy sé seguro ada yang bir jest nie
""")


def read_prose(text: str, target: Target) -> set[Finding]:
    """Everything that `text`, which has no markup left, says about `target`."""
    # A reply may be cut off anywhere, so only a full stop makes "There is not" an answer.
    text = re.sub(r"(?i)\b(there (?:is|are)(?: not|n['\u2019]t))\.", r"\1 any.", text)
    tokens = split_tokens(re.sub(r"(?<![A-Za-z]{2})\?", ".", text))
    line = " ".join(target.mark(tokens)) + " "
    for phrase, meaning in _PHRASES:
        line = phrase.sub(meaning, line)
    line = _NO_ONE.sub("no TARGET" if target.is_person else "no thing", line)
    findings = {Finding.FOREIGN} if _is_foreign(tokens, target) else set()
    if not _NAMES.intersection(line.split()):
        if re.match(r"(?:i am )?(?:sorry|i apologi[sz]e)\b", line):
            findings.add(Finding.UNABLE)
        if any(same_noun(word, other) for word in set(_SUBJECT.findall(line)) for other in _CATEGORY_WORDS):
            findings.add(Finding.OFF_TOPIC)
    for sentence, end in re.findall(r"([^.!?]+)([.!?]?)", line):
        words = sentence.split()
        if end == "?" or _QUESTION.match(sentence.lstrip()):
            findings |= {Finding.SUPPOSED} if _NAMES.intersection(words) else set()
            continue
        findings.update(_answers(words))
        findings.update(filter(None, (finding_at(words, at) for at, word in enumerate(words) if word in _NAMES)))
        if "UNABLE" in words:
            findings.add(Finding.UNABLE)
        if any(word.isalpha() and word not in _EMPTY_WORDS for word in words):
            findings.add(Finding.DESCRIBES)
    return findings


def _answers(sentence: list[str]) -> Iterator[Finding]:
    """The yes or no of each clause, where that is an answer and not the "no" of "no hat"."""
    parts = re.split(r"([,;:•]|\b(?:but|and|or)\b)", " ".join(sentence))
    for at in range(0, len(parts), 2):
        words = parts[at].split()
        label = parts[at - 2].split() if at and parts[at - 1] == ":" else []
        if label and not _ANSWER_LABELS.intersection(label[-2:]):
            continue
        clause = " ".join(words) + " "
        # After other words, a last "and no" is the start of a phrase that was cut off.
        is_cut = words == ["no"] and at and parts[at - 1] in ("and", "but") and len(parts[at - 2].split()) > 1
        if _HEDGE_WORDS.intersection(words) and _IN_A_BARE_HEDGE.issuperset(words):
            yield Finding.DOUBTED
        elif "yes" in words:
            yield Finding.DOUBTED if {"not", "no", "if"}.intersection(words[: words.index("yes")]) else Finding.YES
        elif _YES.match(clause):
            yield Finding.YES
        if _NO.match(clause) and not is_cut:
            yield Finding.NO


def _is_foreign(tokens: list[str], target: Target) -> bool:
    scripts = {script_of(letter) for word in target.words for letter in word}
    letters = [script_of(letter) in scripts for token in tokens for letter in token if letter.isalpha()]
    english = sum(token in _EMPTY_WORDS - {"no", "a"} for token in tokens)
    return sum(letters) < 0.8 * len(letters) or sum(token in _FOREIGN_WORDS for token in tokens) > english
