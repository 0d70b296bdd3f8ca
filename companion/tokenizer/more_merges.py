"""Go on with BPE from where a tokenizer stopped.

The `tokenizers` library trains only from single characters. So we cut the text with the tokenizer
as it is, and show the library each token as one made-up character.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import pairwise

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from companion.tokenizer.scripts import could_be_english
from companion.tokenizer.tokenizer import Tokenizer
from companion.tokenizer.train import LONGEST_WORD

Merge = tuple[str, str]
FIRST_SYMBOL = 0x10000  # from here up, no character is white space or a surrogate


def more_merges(
    tokenizer: Tokenizer, texts: Iterable[str], count: int, barred: Collection[str]
) -> list[Merge]:
    """Up to `count` merges, best first. None applies to English, or uses a barred piece."""
    runs = _runs(tokenizer, texts, _joining_rule(tokenizer, barred))
    symbols = {symbol for run in runs for symbol in run}
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = len(symbols) + min(count, sum(map(len, runs)))
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    learner.train_from_iterator((f"{run} " * times for run, times in runs.items()), trainer)

    def piece(run: str) -> str:
        return "".join(tokenizer._backend.id_to_token(ord(s) - FIRST_SYMBOL) or "" for s in run)

    merges = json.loads(learner.to_str())["model"]["merges"]
    return [(piece(left), piece(right)) for left, right in merges]


def _runs(
    tokenizer: Tokenizer, texts: Iterable[str], may_join: Callable[[int, int], bool]
) -> Counter[str]:
    """The stretches of tokens inside which merges are allowed, with how often each occurs."""
    runs: Counter[str] = Counter()
    for text in texts:
        encoding = tokenizer._backend.encode(text, add_special_tokens=False)
        tokens = [*zip(encoding.ids, encoding.word_ids, strict=True), (-1, -1)]
        run: list[int] = []
        for (left, word), (right, next_word) in pairwise(tokens):
            run.append(left)
            if word != next_word or not may_join(left, right):
                if len(run) > 1:
                    symbols = "".join([chr(FIRST_SYMBOL + token) for token in run])
                    cuts = range(0, len(run), LONGEST_WORD)  # see `in_short_words`
                    runs.update(symbols[cut : cut + LONGEST_WORD] for cut in cuts)
                run = []
    return runs


def _joining_rule(tokenizer: Tokenizer, barred: Collection[str]) -> Callable[[int, int], bool]:
    @cache
    def may_join(*pair: int) -> bool:
        if any(tokenizer._backend.id_to_token(token) in barred for token in pair):
            return False
        left, right = map(tokenizer.token_bytes, pair)
        if could_be_english(left + right):
            return False
        if tokenizer._byte_level:  # its split pattern has already cut the text into words
            return True
        # SentencePiece has no such pattern. It keeps letters, digits and signs apart as it trains.
        last, first = _kind(left.decode()[-1]), _kind(right.decode()[0])
        return first in ("letter", "sign") and (last == first or left == b" ")

    return may_join


def _kind(character: str) -> str:
    category = unicodedata.category(character)[0]
    if category in "LM" or character in "\u200c\u200d":  # the joiners, as inside Persian words
        return "letter"
    return "sign" if category in "PS" else "other"
