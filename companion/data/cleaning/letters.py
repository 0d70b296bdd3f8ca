"""Count, compare and repair text, by characters and not words: many scripts have no spaces.

The three steps for Arabic each lose something, and leave other scripts alone.
"""

import re
import unicodedata
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np

from companion.errors import CompanionError, did_you_mean, require
from companion.tokenizer.extend import LANGUAGES

DIGIT, SYMBOL, BROKEN = "(digit)", "(symbol)", "(broken)"  # kinds that are not scripts
SAME_SCRIPT = {"cjk": "han", "ideographic": "han", "katakana-hiragana": "katakana"}
# A run of numbers is hashed by multiplying it with these, and adding up.
MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, i, 2**64) for i in range(1, 33)], np.uint64)
# A hyphen, a star, a slash or a full stop is also prose, so it counts only as in -1, 2.5 or x*y.
IS_MATHS = re.compile(r"[+=<>^×÷±√≤≥≠]|[-*/] ?\(?\d|\.\d|\b\w ?[-*/] ?\w\b|(?<![\w-])-[\w(]")
MATHS = re.compile(r"\d+|\.(?=\d)|[-+*/=<>^%|()×÷±√≤≥≠]")

# The shapes that an Arabic letter takes inside a word. PDFs often store these instead.
SHAPES = re.compile("[\ufb50-\ufdff\ufe70-\ufefc]+")
# Every alef becomes bare, alef maqsura becomes ya, ta marbuta becomes ha, and tatweel goes.
SPELLINGS = str.maketrans("أإآٱىة", "اااايه", "\u0640")
# Short vowels, tanween, shadda, sukun, the dagger alef and Quranic marks. Hamza is a letter.
MARKS = "\u0610-\u061a\u064b-\u0652\u0656-\u065f\u0670\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8"
MARKS += "\u06ea-\u06ed"
DIACRITICS = re.compile(f"[{MARKS}]")
ARABIC_WORD = re.compile(f"[\u0621-\u0655\u0671-\u06d3{MARKS}]+")
HAMZA_APART = re.compile(f"[اوي][{MARKS}]*[\u0653-\u0655]")

# The last byte of ” means nothing in Windows-1252, so it is often lost, and ftfy then gives up.
LAST_BYTES = bytes(range(0x80, 0xC0))
ENDINGS = LAST_BYTES.decode("cp1252", "ignore") + LAST_BYTES.decode("latin-1")
CUT_QUOTE = re.compile(f"â€(?![{ENDINGS}])\ufffd?")
# ftfy does not know Windows' Arabic encoding, in which every letter becomes ط or ظ and a sign.
ARABIC_PAIRS = re.compile(f"(?:[طظ][{LAST_BYTES.decode('cp1256')}]){{3}}")


@cache
def kind_of(character: str) -> str | None:
    """A letter's script, or DIGIT, SYMBOL or BROKEN. None for a space or an invisible mark."""
    category = unicodedata.category(character)
    if character.isspace() or category == "Cf":
        return None
    if character == "\ufffd" or category in ("Cc", "Co"):
        return BROKEN
    if category[0] not in "LM":
        return DIGIT if category[0] == "N" else SYMBOL
    plain = unicodedata.normalize("NFKC", character).strip()[:1] or character
    word = unicodedata.name(plain, "unnamed").split()[0].lower()  # as in GREEK SMALL LETTER PI
    return None if word in ("combining", "variation") else SAME_SCRIPT.get(word, word)


@cache
def weight_of(character: str) -> int:
    """A Chinese, Japanese or Korean character says at least as much as two of our letters."""
    return 2 if character.isalpha() and unicodedata.east_asian_width(character) == "W" else 1


def census(text: str) -> Counter[str]:
    """How many characters of each `kind_of` the text has, by weight. The total is its length."""
    kinds: Counter[str] = Counter()
    for character, count in Counter(text).items():
        if kind := kind_of(character):
            kinds[kind] += count * weight_of(character)
    return kinds


def letters_in(kinds: Counter[str]) -> Counter[str]:
    return Counter({kind: n for kind, n in kinds.items() if kind not in (DIGIT, SYMBOL, BROKEN)})


@cache
def scripts_named(names: tuple[str, ...]) -> set[str]:
    if not names:
        return set()
    letters = filter(str.isalpha, map(chr, range(0x10000)))
    known = {kind: [kind] for kind in map(kind_of, letters) if kind} | LANGUAGES
    for name in names:
        if name not in known:
            usual = ["arabic", "cyrillic", "devanagari", "greek", "han", "hebrew", "latin", "thai"]
            raise CompanionError(
                f"There is no script `{name}`. {did_you_mean(name, [*usual, *LANGUAGES])}"
            )
    return {script for name in names for script in known[name]}


class _Folding(dict[int, str]):
    """A table for `str.translate`, which fills itself."""

    def __missing__(self, code: int) -> str:
        plain = remove_diacritics(normalize(chr(code)))
        kept = (c for c in plain if kind_of(c) not in (None, SYMBOL, BROKEN))
        self[code] = "".join(c * weight_of(c) for c in kept)
        return self[code]


_FOLDING = _Folding()


def fold(text: str) -> str:
    """What copies have in common: no case, spaces, punctuation or Arabic vowel marks.

    A character of weight 2 is written twice, so that a shingle spans fewer of them.
    """
    return unicodedata.normalize("NFKC", text).casefold().translate(_FOLDING)


def maths_in(text: str) -> str:
    """The numbers and operators, in order. Nothing, if there is no operator, sign or decimal."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("٫", ".")
    return " ".join(MATHS.findall(text)) if IS_MATHS.search(text) else ""


def shingles(text: str, size: int) -> np.ndarray:
    """A 32-bit hash of each run of `size` characters. A shorter text is one run."""
    codes = np.frombuffer(text.ljust(size).encode("utf-32-le", "replace"), "<u4")
    sums = np.correlate(codes.astype(np.uint64), MULTIPLIERS[:size])  # it wraps around at 2**64
    return (sums >> np.uint64(32)).astype(np.uint32)


def distinct(hashes: np.ndarray) -> np.ndarray:
    ordered = np.sort(hashes)  # several times as fast as np.unique
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]


def normalize(text: str) -> str:
    """Give each Arabic letter one spelling."""
    for pattern in (SHAPES, HAMZA_APART):
        text = pattern.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return text.translate(SPELLINGS)


def remove_diacritics(text: str) -> str:
    return DIACRITICS.sub("", text)


def stem(text: str) -> str:
    return ARABIC_WORD.sub(lambda word: _stem(word[0]), text)


@lru_cache(2**16)
def _stem(word: str) -> str:
    snowball = require("snowballstemmer", "clean", "Stemming")
    return snowball.stemmer("arabic").stemWord(word)


def repair(text: str) -> str:
    """Undo mojibake: UTF-8 that was read in another encoding. Each line is judged by itself."""
    if text.isascii():
        return text
    # `fix_text` would also straighten quotes and narrow Chinese punctuation.
    fix_encoding = require("ftfy", "clean", "Cleaning").fix_encoding
    lines = CUT_QUOTE.sub("â€\x9d", text).split("\n")
    return "\n".join(line if line.isascii() else fix_encoding(_from_1256(line)) for line in lines)


def _from_1256(line: str) -> str:
    if ARABIC_PAIRS.search(line):
        with suppress(UnicodeError):
            return line.encode("cp1256").decode("utf-8")
    return line
