"""Give a trained tokenizer real merges or pieces for another language.

New merges rank after all the old ones, and each holds something that English lacks. So English
keeps its ids, and a new token is always some old ones joined.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from companion.errors import CompanionError, did_you_mean
from companion.tokenizer.sentencepiece import with_pieces
from companion.tokenizer.tokenizer import BYTE_OF, BYTE_PIECE, Tokenizer
from companion.tokenizer.train import LONGEST_WORD

Merge = tuple[str, str]

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # no text holds the other 13
# A token may begin or end inside a character. This finds characters outside ASCII, whole or not.
CHARACTER_OR_PART = re.compile(rb"[\xc0-\xff][\x80-\xbf]*|[\x80-\xbf]+")
TYPOGRAPHY = "‘’“”–—…•°£€©®™\xa0"  # what plain English has beyond ASCII
FIRST_SYMBOL = 0x10000  # from here up, no character is white space or a surrogate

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
SMALLEST_SHARE = 0.01  # of a text's letters, for a script to count. Less is a quoted name or two


def extend_tokenizer(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    new_tokens: int,
    mode: str = "add",
    keep: Collection[str] = (),
) -> Tokenizer:
    """A copy of the tokenizer with up to `new_tokens` more, learned from `texts`.

    `add` puts them at the end. `replace` gives them the ids of tokens from scripts that neither
    `texts` nor `keep` has.
    """
    if mode not in ("add", "replace") or new_tokens < 1:
        raise CompanionError("Ask for at least one new token, in the mode add or replace.")
    kept_scripts = _named_scripts(keep)
    old = Vocabulary(tokenizer)
    characters = Counter(chain.from_iterable(texts))

    spare: list[str] = []
    if mode == "replace":
        kept_scripts |= _scripts_in(characters)
        spare = _spare_pieces(old, kept_scripts)
        if new_tokens > len(spare):
            raise CompanionError(
                f"This tokenizer can free only {len(spare)} ids, and {new_tokens} were asked for. "
                f"The rest are needed for {', '.join(sorted({'latin', *kept_scripts}))}, symbols "
                "and control tokens. Ask for no more than that, or use --mode add."
            )

    pieces, merges = _learn(old, texts, characters, new_tokens, barred=old.fixed | set(spare))
    if mode == "add":
        return old.changed(dict(enumerate(pieces, old.next_id)), merges)
    ids = sorted(old.ids[piece] for piece in spare[: len(pieces)])
    return old.changed(dict(zip(ids, pieces, strict=True)), merges)


def changed_ids(old: Tokenizer, new: Tokenizer) -> list[int]:
    """The ids of `old` that stand for something else in `new`, or for nothing."""
    meanings = ((i, old.token_bytes(i)) for i in range(old.vocab_size))
    return [i for i, meaning in meanings if meaning and meaning != new.token_bytes(i)]


def old_pieces(old: Tokenizer, new: Tokenizer) -> dict[int, list[int]]:
    """For each id that is new or has a new meaning, the ids with which `old` spells it.

    The list is empty for a byte that `old` has no token for.
    """
    meanings = ((i, new.token_bytes(i)) for i in range(new.vocab_size))
    return {i: _spell(old, meaning) for i, meaning in meanings if meaning != old.token_bytes(i)}


def _spell(tokenizer: Tokenizer, meaning: bytes) -> list[int]:
    """The ids of these bytes. `encode` cannot take half a character, and may add a space."""
    if tokenizer._byte_level:
        piece = "".join(CHARACTER_OF[byte] for byte in meaning)
    else:
        space = " " if tokenizer.token_id(" ") is not None else "▁"
        piece = meaning.decode(errors="ignore").replace(" ", space)
    return [token.id for token in tokenizer._backend.model.tokenize(piece)]


class Vocabulary:
    """A BPE tokenizer's pieces and merges, read from its `tokenizer.json`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.definition = json.loads(tokenizer._backend.to_str())
        model = self.definition["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        spells_bytes = tokenizer._byte_level or model.get("byte_fallback")
        if model["type"] != "BPE" or marks_words or not spells_bytes:
            kind = model["type"] if model["type"] != "BPE" else "BPE of another kind"
            raise CompanionError(
                f"This tokenizer is {kind}. Only byte-level BPE, and SentencePiece's BPE with byte "
                "fallback, can be extended. Choose a model such as HuggingFaceTB/SmolLM2-135M."
            )
        self.definition["added_tokens"] += _listed_only_in_settings(tokenizer)
        added = {token["content"]: token["id"] for token in self.definition["added_tokens"]}
        # On loading, an added token that is not in the vocabulary is renumbered to follow its end.
        # Qwen's and Llama 3's control tokens would move, so we put them in.
        self.ids: dict[str, int] = model["vocab"] | added
        self.next_id = max(self.ids.values()) + 1
        self.merges: list[Merge] = [(left, right) for left, right in model["merges"]]
        self.fixed = set(added)  # the pieces that never merge, and are never given up
        if not tokenizer._byte_level:
            self.fixed.update(filter(BYTE_PIECE.fullmatch, self.ids))

    def changed(self, new: dict[int, str], new_merges: list[Merge]) -> Tokenizer:
        """A tokenizer with the `new` pieces at their ids, in place of any that were there."""
        old, sentencepiece_model = self.tokenizer, None
        ids = {piece: i for piece, i in self.ids.items() if i not in new}
        merges = [(a, b) for a, b in self.merges if a in ids and b in ids and a + b in ids]
        ids |= {piece: i for i, piece in new.items()}
        if old._byte_level:
            merges += new_merges
        else:
            merges = _with_every_cut(merges, set(ids) - self.fixed, list(new.values()))
            if old._sentencepiece_model:
                sentencepiece_model = with_pieces(old._sentencepiece_model, new, self.ids)

        in_order = dict(sorted(ids.items(), key=lambda entry: entry[1]))
        model = self.definition["model"] | {"vocab": in_order, "merges": merges}
        definition = json.dumps(self.definition | {"model": model}, ensure_ascii=False)
        return Tokenizer(definition, old._settings, old._more_stop_ids, sentencepiece_model)


def _listed_only_in_settings(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The added tokens that tokenizer_config.json has and tokenizer.json lacks."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    listed = tokenizer._settings.get("added_tokens_decoder") or {}
    return [
        {"id": int(i), "content": token["content"]} | {f: bool(token.get(f)) for f in flags}
        for i, token in sorted(listed.items(), key=lambda entry: int(entry[0]))
        if int(i) >= tokenizer.vocab_size and tokenizer.token_id(token["content"]) is None
    ]


def _with_every_cut(merges: list[Merge], pieces: set[str], new: list[str]) -> list[Merge]:
    """The merges, and one more for each way in which a new piece can be made or used.

    SentencePiece joins any two neighbours that make a piece, and ranks them by that piece.
    """
    rank = {left + right: i for i, (left, right) in reversed(list(enumerate(merges)))}
    rank |= {piece: len(merges) + 1 + i for i, piece in enumerate(new)}
    ranked, fresh = list(enumerate(merges)), set(new)
    for piece in sorted(pieces):
        for left, right in ((piece[:cut], piece[cut:]) for cut in range(1, len(piece))):
            if left in pieces and right in pieces and not fresh.isdisjoint((piece, left, right)):
                ranked.append((rank.get(piece, len(merges)), (left, right)))
    return [merge for _, merge in sorted(ranked, key=lambda entry: entry[0])]


def _learn(
    old: Vocabulary, texts: Sequence[str], characters: Counter[str], count: int, barred: set[str]
) -> tuple[list[str], list[Merge]]:
    """Up to `count` new pieces, most useful first, and the merges that make them."""
    tokenizer = old.tokenizer
    if tokenizer._byte_level:  # SmolLM2 lacks some bytes, and drops them from a text in silence
        pieces = [CHARACTER_OF[b] for b in UTF8_BYTES if CHARACTER_OF[b] not in old.ids][:count]
    else:  # SentencePiece cannot merge bytes, so a character needs a piece before it can join
        common = [c for c, times in characters.most_common() if times > 1 and c != "▁"]
        pieces = [c for c in common if c not in old.ids and not _could_be_english(c.encode())]
        pieces = pieces[: (count + 1) // 2]  # the other half is for merges
    if pieces:
        tokenizer = old.changed(dict(enumerate(pieces, old.next_id)), [])

    known = (set(old.ids) | set(pieces)) - barred
    merges = []
    # Two merges can make the same piece, so it may take more than `count` of them.
    for left, right in _more_merges(tokenizer, texts, 2 * count, barred):
        if len(pieces) < count and {left, right} <= known and left + right not in barred:
            merges.append((left, right))
            if left + right not in known:
                pieces.append(left + right)
                known.add(left + right)
    if not merges and (tokenizer._byte_level or not pieces):
        raise CompanionError(
            "This text has nothing in it to learn. English must keep its ids, so a new token has "
            "to hold a character that English lacks, and it has to occur twice. Give more text, "
            "in the new language."
        )
    return pieces, merges


def _more_merges(
    tokenizer: Tokenizer, texts: Iterable[str], count: int, barred: set[str]
) -> list[Merge]:
    """Go on with BPE from where the tokenizer stopped, and return up to `count` merges.

    The `tokenizers` library trains only from single characters. So we show it each token as one
    made-up character, with a space between any two that must not merge.
    """
    may_join = cache(lambda left, right: _may_join(tokenizer, left, right, barred))
    words: Counter[str] = Counter()
    for text in texts:
        encoding = tokenizer._backend.encode(text, add_special_tokens=False)
        tokens = [*zip(encoding.ids, encoding.word_ids, strict=True), (-1, -1)]
        symbols = []
        for (left, word), (right, next_word) in pairwise(tokens):
            symbols.append(chr(FIRST_SYMBOL + left))
            if word != next_word or not may_join(left, right):
                symbols.append(" ")
        words.update(re.findall(f"[^ ]{{2,{LONGEST_WORD}}}", "".join(symbols)))

    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    all_words = "".join(words)
    size = len(set(all_words)) + min(count, len(all_words))
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    learner.train_from_iterator((f"{word} " * times for word, times in words.items()), trainer)

    def piece(word: str) -> str:
        return "".join(tokenizer._backend.id_to_token(ord(s) - FIRST_SYMBOL) or "" for s in word)

    merges = json.loads(learner.to_str())["model"]["merges"]
    return [(piece(left), piece(right)) for left, right in merges]


def _may_join(tokenizer: Tokenizer, left_id: int, right_id: int, barred: set[str]) -> bool:
    if any(tokenizer._backend.id_to_token(i) in barred for i in (left_id, right_id)):
        return False
    left, right = tokenizer.token_bytes(left_id), tokenizer.token_bytes(right_id)
    if _could_be_english(left + right):
        return False
    if tokenizer._byte_level:  # its split pattern has already cut the text into words
        return True
    # SentencePiece has no such pattern. It keeps letters, digits and signs apart as it trains.
    last, first = _kind(left.decode()[-1]), _kind(right.decode()[0])
    return first in ("letter", "sign") and (last == first or left == b" ")


def _kind(character: str) -> str:
    category = unicodedata.category(character)[0]
    if category in "LM" or character in "\u200c\u200d":  # the joiners, as inside Persian words
        return "letter"
    return "sign" if category in "PS" else "other"


def _could_be_english(token: bytes) -> bool:
    return _byte_runs(TYPOGRAPHY).issuperset(CHARACTER_OR_PART.findall(token))


def _spare_pieces(old: Vocabulary, kept_scripts: set[str]) -> list[str]:
    """What may be given up, rarest first, and never before a piece that is built from it."""
    is_foreign = _foreign_to(frozenset(kept_scripts))
    built_from = defaultdict(list)
    for left, right in old.merges:
        built_from[left].append(left + right)
        built_from[right].append(left + right)
    spare: list[str] = []

    @cache
    def give_up(piece: str) -> bool:
        meaning = old.tokenizer.token_bytes(old.ids[piece])
        if piece in old.fixed or len(meaning) < 2 or not is_foreign(meaning):
            return False
        if freed := all(map(give_up, built_from[piece])):
            spare.append(piece)
        return freed

    for piece in sorted(old.ids, key=old.ids.__getitem__, reverse=True):
        give_up(piece)
    return spare


def _named_scripts(names: Iterable[str]) -> set[str]:
    """The scripts meant by names as people give them: `Greek`, or `cyrillic,japanese`."""
    scripts, known = set(), [*SCRIPTS, *LANGUAGES, "latin"]
    for name in " ".join(names).replace(",", " ").lower().split():
        if name not in known:
            hint = did_you_mean(name, known)
            raise CompanionError(f"There is no script called `{name}`. {hint}")
        scripts.update(LANGUAGES.get(name, [name]))
    return scripts - {"latin"}  # which is always kept


def _scripts_in(characters: Counter[str]) -> set[str]:
    letters = "".join(filter(str.isalpha, characters))
    enough = max(1, SMALLEST_SHARE * sum(characters[letter] for letter in letters))
    return {s for s in SCRIPTS if sum(characters[c] for c in _written_in([s], letters)) >= enough}


@cache
def _foreign_to(kept: frozenset[str]) -> Callable[[bytes], bool]:
    """A function that says whether a token cannot occur in any text of the kept scripts."""
    every = (chr(code) for code in range(128, 0x32400))  # as far as the last Han character
    assigned = "".join(c for c in every if unicodedata.category(c) not in ("Cn", "Co", "Cs"))
    foreign = set(_written_in([script for script in SCRIPTS if script not in kept], assigned))
    needed_parts = _byte_runs("".join(c for c in assigned if c not in foreign))

    def is_foreign(part: bytes) -> bool:
        character = part.decode(errors="ignore")
        return character in foreign if character else part not in needed_parts

    return lambda token: any(map(is_foreign, CHARACTER_OR_PART.findall(token)))


def _written_in(scripts: list[str], characters: str) -> str:
    """Those of the characters that are in these scripts. Python's `re` knows no scripts."""
    if not scripts:
        return ""
    others = "[^" + "".join(rf"\p{{{script}}}" for script in scripts) + "]+"
    return normalizers.Replace(tokenizers.Regex(others), "").normalize_str(characters)


@cache
def _byte_runs(characters: str) -> set[bytes]:
    """Every run of bytes inside one of these characters."""
    return {
        spelled[start:end]
        for spelled in map(str.encode, characters)
        for end in range(len(spelled) + 1)
        for start in range(end)
    }
