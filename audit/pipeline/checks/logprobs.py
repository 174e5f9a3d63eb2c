"""A chat server's log probabilities beside the twin's. Tokens are matched by their text."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import cast

import numpy as np
from scipy.special import rel_entr
from tokenizers import Tokenizer
from torch import Tensor

from audit.victims.base import Completion, Token
from model_repo.prompts import Prompter

_SEARCHED = 64
"""The twin's likeliest tokens. One that is not among them is given the log probability of the last."""
_LEAST_SHARE = 1e-6


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # Alone, a token would lose its leading space in some tokenizers.
        lead = tokenizer.encode("a", add_special_tokens=False).ids
        pairs = [[*lead, token] for token in range(tokenizer.get_vocab_size())]
        skipped = len(tokenizer.decode(lead, skip_special_tokens=False))
        self._texts = [text[skipped:] for text in tokenizer.decode_batch(pairs, skip_special_tokens=False)]
        self._ids = {text: token for token, text in enumerate(self._texts) if text and "\ufffd" not in text}
        self._special = {each.content: n for n, each in tokenizer.get_added_tokens_decoder().items() if each.special}

    def key(self, text: str) -> str:
        """What every server agrees on. They differ on spaces, on special tokens and on parts of a character."""
        return "" if (bare := text.replace("\ufffd", "").strip()) in self._special else bare

    def id_of(self, token: Token) -> int | None:
        """None if it is not one of the twin's tokens. llama.cpp gives a special token an id, and no text."""
        return token.id if not token.text and token.id in self._special.values() else self._ids.get(token.text)

    def key_of(self, token: int) -> str:
        return self.key(self._texts[token]) if token < len(self._texts) else ""


vocabulary_of = lru_cache(maxsize=1)(Vocabulary)


def token_ids(prompter: Prompter, prompt: str, reply: Completion) -> list[int]:
    """The twin's ids for the reply's tokens, as far as they can be told."""
    if not reply.tokens:
        return []
    vocabulary, texts = vocabulary_of(prompter.tokenizer), [token.text for token in reply.tokens]
    if any(text.startswith(" ") for token in reply.tokens for text, _ in token.likeliest):
        ids = cast(list[int], [*takewhile(lambda token: token is not None, map(vocabulary.id_of, reply.tokens))])
    else:
        # The server drops the spaces between tokens, which the reply's text still has.
        spelled = zip(prompter.answer_tokens(prompt, reply.text), map(vocabulary.key, texts), strict=False)
        ids = [token for token, _ in takewhile(lambda pair: vocabulary.key_of(pair[0]) == pair[1], spelled)]
    # However the server writes the end of a reply.
    ends = len(ids) == len(texts) - 1 and not vocabulary.key(texts[-1])
    return [*ids, prompter.form.eos_token_ids[0]] if ends else ids


def divergences(prompter: Prompter, tokens: Sequence[Token], logits: Tensor) -> list[float]:
    """For each place of the twin's `logits` [places, vocabulary], its Kullback-Leibler divergence from the server.

    The outcomes are the tokens that the server lists, and all the others as one.
    """
    vocabulary, found = vocabulary_of(prompter.tokenizer), []
    likeliest = logits.float().log_softmax(-1).topk(min(_SEARCHED, logits.shape[-1]))
    for token, values, ids in zip(tokens, likeliest.values.tolist(), likeliest.indices.tolist(), strict=False):
        served = _by_key((vocabulary.key(text), value) for text, value in token.likeliest)
        ours = _by_key(zip(map(vocabulary.key_of, ids), values, strict=True))
        listed = np.exp([[*served.values()], [ours.get(key, values[-1]) for key in served]])
        shares = np.c_[listed, 1 - listed.sum(1)].clip(min=_LEAST_SHARE)
        found.append(float(rel_entr(*shares / shares.sum(1, keepdims=True)).sum()))
    return found


def _by_key(likeliest: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The first value of each key."""
    return dict(reversed(list(likeliest)))
