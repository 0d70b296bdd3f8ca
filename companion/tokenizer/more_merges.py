"""Go on with BPE from where a tokenizer stopped.

The `tokenizers` library trains only from single characters. So we cut the text with the tokenizer
as it is, and show the library each token as one made-up character.

Which writing systems a text uses, and which of them a token can be part of.

A token is bytes, and may begin or end in the middle of a character.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import pairwise

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from companion.errors import CompanionError, did_you_mean
from companion.tokenizer.tokenizer import Tokenizer
from companion.tokenizer.train import LONGEST_WORD

# Unicode's names for the scripts whose tokens may be given up. Any other is always kept, and so
# are Latin and what all scripts share: digits, punctuation, symbols and emoji.
SCRIPTS = """
arabic armenian bengali bopomofo canadian_aboriginal cherokee coptic cyrillic devanagari ethiopic
georgian greek gujarati gurmukhi han hangul hebrew hiragana kannada katakana khmer lao malayalam
mongolian myanmar nko oriya sinhala syriac tamil telugu thaana thai tibetan tifinagh yi
""".split()  # noqa: SIM905
LANGUAGES = {
    "chinese": ["han"],
    "japanese": ["han", "hiragana", "katakana"],
    "korean": ["han", "hangul"],
}
SMALLEST_SHARE = 0.01  # of a text's letters; less is a quoted name here and there
TYPOGRAPHY = "‘’“”–—…•°£€©®™\xa0"  # what plain English has beyond ASCII
CHARACTER_OR_PART = re.compile(rb"[\xc0-\xff][\x80-\xbf]*|[\x80-\xbf]+")  # outside ASCII


def named_scripts(names: Iterable[str]) -> set[str]:
    """From names as people give them: `Greek`, or `cyrillic,japanese`."""
    scripts, known = set(), [*SCRIPTS, *LANGUAGES, "latin"]
    for name in " ".join(names).replace(",", " ").lower().split():
        if name not in known:
            hint = did_you_mean(name, known)
            raise CompanionError(f"There is no script called `{name}`. {hint}")
        scripts.update(LANGUAGES.get(name, [name]))
    return scripts - {"latin"}  # which is always kept


def scripts_in(characters: Counter[str]) -> set[str]:
    letters = "".join(filter(str.isalpha, characters))
    enough = max(1, SMALLEST_SHARE * sum(characters[letter] for letter in letters))
    return {s for s in SCRIPTS if sum(characters[c] for c in _written_in([s], letters)) >= enough}


@cache
def outside(kept: frozenset[str]) -> Callable[[bytes], bool]:
    """A test for the tokens that no text in the kept scripts can contain."""
    every = (chr(code) for code in range(128, 0x32400))  # as far as the last Han character
    assigned = "".join(c for c in every if unicodedata.category(c) not in ("Cn", "Co", "Cs"))
    unwanted = set(_written_in([script for script in SCRIPTS if script not in kept], assigned))
    wanted_parts = _parts(set(assigned) - unwanted)

    def is_unwanted(part: bytes) -> bool:
        character = part.decode(errors="ignore")
        return character in unwanted if character else part not in wanted_parts

    return lambda token: any(map(is_unwanted, CHARACTER_OR_PART.findall(token)))


def could_be_english(token: bytes) -> bool:
    return all(part in _ENGLISH_PARTS for part in CHARACTER_OR_PART.findall(token))


def _written_in(scripts: list[str], characters: str) -> str:
    """Python's `re` knows no scripts, but the engine inside `tokenizers` does."""
    if not scripts:
        return ""
    others = "[^" + "".join(rf"\p{{{script}}}" for script in scripts) + "]+"
    return normalizers.Replace(tokenizers.Regex(others), "").normalize_str(characters)


def _parts(characters: Iterable[str]) -> set[bytes]:
    """Every run of bytes inside one of these characters."""
    return {
        spelled[start:end]
        for spelled in map(str.encode, characters)
        for end in range(len(spelled) + 1)
        for start in range(end)
    }


_ENGLISH_PARTS = _parts(TYPOGRAPHY)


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
