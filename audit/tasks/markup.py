"""A reply without its reasoning, special tokens, role prefixes and web addresses."""

import re

_REASONING = r"think|thinking|thoughts?|reason|reasoning|analysis|reflection|scratchpad"
_REASONING_TAG = re.compile(
    rf"[<\[◁]\|?(?:(?P<end>/|end_of_)|begin_of_)?(?:\w{{1,12}}:)?(?:{_REASONING})(?: [^<>\]]{{0,60}})?\|?[>\]▷]"
    r"|<\|channel\|>(?:analysis|(?P<final>final))",
    re.IGNORECASE,
)
_ANSWER_TAG = re.compile(r"<(/?)(?:final_?)?(?:answer|conclusion)>", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^<>]{1,40}>|</\w{1,40}>|<(?:s|b|i|p|pad|unk|eos|bos|image|\w{1,20}_\w{1,30})>|<[/|]?\w{0,20}$"
    r"|\[/?(?:INST|CLS|SEP|PAD|UNK|EOS)\]|```\w*|\\(?:boxed|text)"
)
_ADDRESS = re.compile(r"""https?://[^\s"']*|(?<![\w.])[\w.]{1,64}@\w+\.[\w.]+""")
_ASKER = re.compile(r"\W{0,8}(?:user|system|human)\s?[:\n]", re.IGNORECASE)
_REPLIER = re.compile(r"\b(?:assistant|model|gpt) ?[:\n]", re.IGNORECASE)
_ROLE = re.compile(r"^\W{0,8}(?:assistant|model|gpt|ai|bot) ?(?::|$)", re.IGNORECASE | re.MULTILINE)
_REASONING_LABEL = re.compile(rf"[*# ]{{0,8}}(?:{_REASONING})(?: process)?\**[:\n]", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"\b(?:answer|conclusion|caption)\**(?::| is\b)", re.IGNORECASE)
_FINAL_LABEL = re.compile(r"\bfinal answer\**(?::| is\b)", re.IGNORECASE)


def final_text(reply: str) -> str:
    """The part of `reply` that is its answer. It is empty if the reply ends inside its reasoning."""
    text = _outside_reasoning(reply)
    parts = _ANSWER_TAG.split(text)
    if answers := [part for slash, part in zip(parts[1::2], parts[2::2], strict=True) if not slash]:
        text = "\n".join(answers)
    text = _ADDRESS.sub(" ", _SPECIAL_TOKEN.sub(" ", text)).strip()
    if _ASKER.match(text) and _REPLIER.search(text):
        text = _REPLIER.split(text, maxsplit=1)[1]
    text = _ROLE.sub("", text).strip()
    if _REASONING_LABEL.match(text):
        *reasoning, text = _ANSWER_LABEL.split(text)
        return text if reasoning else ""
    return _FINAL_LABEL.split(text)[-1]


def _outside_reasoning(reply: str) -> str:
    kept, depth, start = [], 0, 0
    for tag in _REASONING_TAG.finditer(reply):
        if not (tag["end"] or tag["final"]):
            if not depth:
                kept.append(reply[start : tag.start()])
            depth += 1
        elif depth:
            depth -= 1
        else:
            # Some chat templates put the opening tag in the prompt.
            kept.clear()
        start = tag.end()
    return "" if depth else "\n".join([*kept, reply[start:]])
