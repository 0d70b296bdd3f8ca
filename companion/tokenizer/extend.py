"""Give a trained tokenizer real merges or pieces for another language.

New merges rank after all the old ones, and each holds something that English lacks. So English
keeps its ids, and a new token is always some old ones joined.

Set a changed tokenizer beside the one that a model was trained with.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from companion.errors import CompanionError
from companion.tokenizer import more_merges as scripts
from companion.tokenizer.more_merges import Merge, more_merges
from companion.tokenizer.sentencepiece import with_pieces
from companion.tokenizer.tokenizer import BYTE_OF, Tokenizer

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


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
    """Not `encode`: a token may be half a character, and no space must be put before it."""
    if tokenizer._byte_level:
        piece = "".join(CHARACTER_OF[byte] for byte in meaning)
    else:
        space = " " if tokenizer.token_id(" ") is not None else "▁"
        piece = meaning.decode(errors="ignore").replace(" ", space)
    return [token.id for token in tokenizer._backend.model.tokenize(piece)]


BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # no text holds the other 13


def extend_tokenizer(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    new_tokens: int,
    mode: str = "add",
    keep: Collection[str] = (),
) -> Tokenizer:
    """`add` puts the new tokens at the end. `replace` gives them the ids of tokens from scripts
    that neither `texts` nor `keep` has. A short text may not have enough in it for them all."""
    if mode not in ("add", "replace") or new_tokens < 1:
        raise CompanionError("Ask for at least one new token, in the mode add or replace.")
    kept_scripts = scripts.named_scripts(keep)
    vocab, merges = _read(tokenizer)
    characters: Counter[str] = Counter()
    for text in texts:
        characters.update(text)

    spare: list[str] = []
    if mode == "replace":
        kept_scripts |= scripts.scripts_in(characters)
        spare = _spare_pieces(tokenizer, vocab, merges, kept_scripts)
        if new_tokens > len(spare):
            raise CompanionError(
                f"This tokenizer can free only {len(spare)} ids, and {new_tokens} were asked for. "
                f"The rest are needed for {', '.join(sorted({'latin', *kept_scripts}))}, symbols "
                "and control tokens. Ask for no more than that, or use --mode add."
            )

    pieces, new_merges = _learn(tokenizer, texts, characters, new_tokens, set(spare))
    if mode == "replace":
        ids = sorted(vocab[piece] for piece in spare[: len(pieces)])
    else:
        ids = list(range(max(vocab.values()) + 1, max(vocab.values()) + 1 + len(pieces)))
    return _written(tokenizer, dict(zip(ids, pieces, strict=True)), new_merges)


def _learn(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    characters: Counter[str],
    count: int,
    spare: set[str],
) -> tuple[list[str], list[Merge]]:
    """The new pieces, most useful first, and the merges that make them."""
    vocab, _ = _read(tokenizer)
    if tokenizer._byte_level:  # SmolLM2 lacks some bytes, and drops them from a text in silence
        pieces = [CHARACTER_OF[byte] for byte in UTF8_BYTES if CHARACTER_OF[byte] not in vocab]
    else:  # SentencePiece cannot merge bytes, so a character needs a piece before it can join
        common = [c for c, times in characters.most_common() if times > 1 and c != "▁"]
        pieces = [c for c in common if c not in vocab and not scripts.could_be_english(c.encode())]
    del pieces[count if tokenizer._byte_level else (count + 1) // 2 :]
    if pieces:
        tokenizer = _written(tokenizer, dict(enumerate(pieces, max(vocab.values()) + 1)), [])

    barred = spare | _not_text(tokenizer, vocab)
    known = (set(vocab) | set(pieces)) - barred
    merges = []
    # Two merges can make the same piece, so it may take more than `count` of them.
    for left, right in more_merges(tokenizer, texts, 2 * count, barred):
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


def _spare_pieces(
    tokenizer: Tokenizer, vocab: dict[str, int], merges: list[Merge], kept_scripts: set[str]
) -> list[str]:
    """What may be given up, rarest first, and never before a piece that is built from it."""
    unwanted, fixed = scripts.outside(frozenset(kept_scripts)), _not_text(tokenizer, vocab)
    built_from = defaultdict(list)
    for left, right in merges:
        built_from[left].append(left + right)
        built_from[right].append(left + right)
    spare: list[str] = []

    @cache
    def give_up(piece: str) -> bool:
        meaning = tokenizer.token_bytes(vocab[piece])
        if piece in fixed or len(meaning) < 2 or not unwanted(meaning):
            return False
        if freed := all(map(give_up, built_from[piece])):
            spare.append(piece)
        return freed

    for piece in sorted(vocab, key=vocab.__getitem__, reverse=True):
        give_up(piece)
    return spare


def _not_text(tokenizer: Tokenizer, vocab: dict[str, int]) -> set[str]:
    """Control tokens, other added tokens, and SentencePiece's bytes. These never merge."""
    added = {token["content"] for token in _added_tokens(tokenizer)}
    return added if tokenizer._byte_level else added | set(filter(BYTE_PIECE.fullmatch, vocab))


def _added_tokens(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Some models list a few only in tokenizer_config.json. Their ids are taken too."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    found = {
        i: {"id": i, "content": token.content} | {flag: getattr(token, flag) for flag in flags}
        for i, token in tokenizer._added.items()
    }
    for i, token in (tokenizer._settings.get("added_tokens_decoder") or {}).items():
        if int(i) >= tokenizer.vocab_size and tokenizer.token_id(token["content"]) is None:
            found[int(i)] = {"id": int(i), "content": token["content"]}
            found[int(i)] |= {flag: bool(token.get(flag)) for flag in flags}
    return [found[i] for i in sorted(found)]


def _read(tokenizer: Tokenizer) -> tuple[dict[str, int], list[Merge]]:
    model = json.loads(tokenizer._backend.to_str())["model"]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    spells_bytes = tokenizer._byte_level or model.get("byte_fallback")
    if model["type"] != "BPE" or marks_words or not spells_bytes:
        kind = model["type"] if model["type"] != "BPE" else "BPE of another kind"
        raise CompanionError(
            f"This tokenizer is {kind}. Only byte-level BPE, and SentencePiece's BPE with byte "
            "fallback, can be extended. Choose a model such as HuggingFaceTB/SmolLM2-135M."
        )
    # On loading, an added token that is not in the vocabulary is renumbered to follow its end.
    # Qwen's and Llama 3's control tokens would move, so we put them in.
    vocab = model["vocab"] | {token["content"]: token["id"] for token in _added_tokens(tokenizer)}
    return vocab, [(left, right) for left, right in model["merges"]]


def _written(tokenizer: Tokenizer, new: dict[int, str], new_merges: list[Merge]) -> Tokenizer:
    """The tokenizer with these pieces at these ids, in place of any that were there."""
    before, merges = _read(tokenizer)
    vocab = {piece: i for piece, i in before.items() if i not in new}
    merges = [(a, b) for a, b in merges if a in vocab and b in vocab and a + b in vocab]
    vocab |= {piece: i for i, piece in new.items()}
    model = None
    if tokenizer._byte_level:
        merges += new_merges
    else:
        merges = _with_every_cut(merges, set(vocab) - _not_text(tokenizer, vocab), [*new.values()])
        if tokenizer._sentencepiece_model:
            model = with_pieces(tokenizer._sentencepiece_model, new, before)

    definition = json.loads(tokenizer._backend.to_str())
    definition["added_tokens"] = _added_tokens(tokenizer)
    definition["model"]["vocab"] = dict(sorted(vocab.items(), key=lambda entry: entry[1]))
    definition["model"]["merges"] = merges
    text = json.dumps(definition, ensure_ascii=False)
    return Tokenizer(text, tokenizer._settings, tokenizer._more_stop_ids, model)


def _with_every_cut(merges: list[Merge], pieces: set[str], new: list[str]) -> list[Merge]:
    """SentencePiece joins any two neighbours that make a piece, so each way to cut one is a merge.
    A new piece can also be half of an old one, and that merge has the old one's rank."""
    rank = {left + right: i for i, (left, right) in reversed(list(enumerate(merges)))}
    rank |= {piece: len(merges) + 1 + i for i, piece in enumerate(new)}
    ranked, fresh = list(enumerate(merges)), set(new)
    for piece in sorted(pieces):
        for left, right in ((piece[:cut], piece[cut:]) for cut in range(1, len(piece))):
            if left in pieces and right in pieces and not fresh.isdisjoint((piece, left, right)):
                ranked.append((rank.get(piece, len(merges)), (left, right)))
    return [merge for _, merge in sorted(ranked, key=lambda entry: entry[0])]
