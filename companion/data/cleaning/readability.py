"""How easy a text is to read: Flesch's score for English, and OSMAN for Arabic. High is easy."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from companion.data.cleaning.letters import ARABIC_WORD, letters_in, remove_diacritics

SENTENCE_END = re.compile(r"[.!?؟]+[\"'”’»)\]]*(?:\s|\Z)|\n\s*\n")
ENGLISH_WORD = re.compile(r"[^\W_]+(?:['’-][^\W_]+)*")
# Common in English, and rare in the other languages that share its alphabet.
ENGLISH = {"the", "and", "with", "that", "this", "you", "she", "they", "from", "have", "it", "not"}
NOT_ARABIC = re.compile("[پچژگکیٹڈڑںھہےۆێەېۇ]")  # Persian, Urdu, Kurdish, Uyghur and others

VOWELS = re.compile("[aeiouyé]+")
SILENT_E = re.compile(
    r"[aeiouy][^aeiouy]+(?<![^aeiouylr]l)"  # the e of "table" is heard
    r"(?:e|(?<![td])ed|(?<![scgxz])(?<![cs]h)es|e(?:ly|ful|fully|less|ment|ments|ness))$"
)
VOWELS_APART = re.compile(r"[^ct]ia|[^cgnstlx]io|[aeiouy]ing|[^aeiou]i(?:er|est|et)$|[^gq]ua")

SHORT_VOWEL = re.compile("[\u064e-\u0650]")
LONG_VOWEL = re.compile("\u064eا|\u064fو|\u0650ي|\u064eى")
STRESS = re.compile("[\u064b-\u064d\u0651]")  # tanween and shadda
FASEEH = re.compile("[ءئؤذظ]|و[ان]$")  # what informal writing tends to drop


class Score(NamedTuple):
    formula: str
    value: float


def readability(text: str, kinds: Counter[str]) -> Score | None:
    """The score of an English or Arabic text, given its `census`. None for other languages."""
    letters = letters_in(kinds)
    if letters["arabic"] > letters.total() / 2:
        is_arabic = len(NOT_ARABIC.findall(text)) < 0.04 * letters["arabic"]
        return Score("osman", osman(text)) if is_arabic and ARABIC_WORD.search(text) else None
    if letters["latin"] > letters.total() / 2:
        words = ENGLISH_WORD.findall(text[:10_000].lower())
        if sum(word in ENGLISH for word in words) > 0.04 * len(words):
            return Score("flesch", flesch(text))
    return None


def flesch(text: str) -> float:
    """Flesch (1948), "A new readability yardstick"."""
    words = ENGLISH_WORD.findall(text.lower())
    per_word = sum(map(_syllables, words)) / len(words)
    return 206.835 - 1.015 * len(words) / _sentences(text) - 84.6 * per_word


def osman(text: str) -> float:
    """El-Haj and Rayson (2016), "OSMAN: a novel Arabic readability metric"."""
    words = ARABIC_WORD.findall(text)
    per_word = sum(map(_difficulty, words)) / len(words)
    return 200.791 - 1.015 * len(words) / _sentences(text) - 24.181 * per_word


def _sentences(text: str) -> int:
    return max(1, sum(any(map(str.isalpha, part)) for part in SENTENCE_END.split(text)))


@lru_cache(2**16)
def _syllables(word: str) -> int:
    """An estimate from the spelling: each run of vowels, less a silent e."""
    if "-" in word:
        return sum(map(_syllables, word.split("-")))
    word = re.sub("['’]s$", "", word)
    heard = len(VOWELS.findall(word)) + len(VOWELS_APART.findall(word))
    return max(1, heard - bool(SILENT_E.search(word)))


@lru_cache(2**16)
def _difficulty(word: str) -> int:
    """A word's syllables, and one more for each of being long, complex and Faseeh."""
    letters = remove_diacritics(word).replace("\u0640", "")
    consonants = len(re.sub("[اى]", "", letters))
    vowels, stresses = len(SHORT_VOWEL.findall(word)), len(STRESS.findall(word))
    if vowels and 2 * (len(word) - len(letters)) >= consonants:  # its vowels are written
        syllables = size = vowels + len(LONG_VOWEL.findall(word)) + 2 * stresses
    else:  # the estimates of the authors' own program
        syllables, size = consonants, consonants - 2
    is_faseeh = size > 4 and bool(FASEEH.search(letters))
    return syllables + (len(letters) > 5) + (vowels + stresses > 4) + is_faseeh
