"""Restate a tokenizer for llama.cpp, which has its own code for two kinds of BPE.

A file cannot bring new rules, only a vocabulary for those two. So whatever they would encode in
another way is refused here: the model would load, and read ids that it was never trained on.
"""

import json
import re
from typing import Any, NoReturn

from companion.console import warn
from companion.errors import CompanionError
from companion.tokenizer import Tokenizer
from companion.tokenizer.chat import chatml
from companion.tokenizer.template import without_generation_tags

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's types of token
SPACE = "▁"
BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to split a text, with and without BPE's `ignore_merges`.
SPLITS = {
    (("GPT-2's pattern",), False): "gpt-2",
    (("single digits", "GPT-2's pattern"), False): "smollm",
    ((f"the pattern {LLAMA_3}", "bytes"), True): "llama-bpe",
    ((f"the pattern {LLAMA_3}", "bytes"), False): "smaug-bpe",
}
WORDS = "the pattern  *[^ ]+"  # our SentencePiece tokenizers split a text into words, for speed
AT_THE_START, AFTER_CONTROL = "a space first if there is none", "the same after a control token"
METASPACE = {"never": [], "first": [AT_THE_START], "always": [AT_THE_START, AFTER_CONTROL]}


def add_tokenizer(writer: Any, tokenizer: Tokenizer) -> None:
    """Add the vocabulary, the special tokens and the chat template to a `gguf.GGUFWriter`."""
    definition = json.loads(tokenizer._backend.to_str())  # with every default filled in
    model = definition["model"]
    if model["type"] != "BPE":
        _refuse(f"it is {model['type']}, and only BPE can be exported")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            _refuse(f"its BPE has {option}")
    if len(tokenizer.prefix_ids) > 1:
        _refuse("it puts more than one token before a text")

    pieces, types = _pieces(definition, tokenizer.vocab_size)
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    if model["byte_fallback"] and not {"bytes", "GPT-2's pattern"} & set(steps):
        _add_sentencepiece(writer, tokenizer, model, steps, pieces, types)
    elif split := SPLITS.get((tuple(steps), model["ignore_merges"])):
        if not model["merges"]:
            _refuse("it is byte-level BPE with no merges")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_add_space_prefix(False)
    else:
        if model["ignore_merges"]:
            steps.append("ignore_merges")
        _refuse(f"it uses {', then '.join(steps) or 'BPE without byte_fallback'}")
    writer.add_token_list(pieces)
    writer.add_token_types(types)

    bos = tokenizer.token_id(tokenizer._named.get("bos_token", ""))
    if tokenizer.prefix_ids:
        bos = tokenizer.prefix_ids[0]
    writer.add_bos_token_id(tokenizer.eos_id if bos is None else bos)
    writer.add_add_bos_token(bool(tokenizer.prefix_ids))
    writer.add_add_eos_token(False)
    if UNKNOWN in types:
        writer.add_unk_token_id(types.index(UNKNOWN))

    # A file has three places for stop tokens: the end of a text, of a turn, and of a message.
    writer.add_eos_token_id(tokenizer.eos_id)
    others = [token for token in tokenizer.stop_ids[1:] if token < tokenizer.vocab_size]
    # Those that the chat template uses come first.
    others.sort(key=lambda token: pieces[token] not in tokenizer.chat_template)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if left_out := [pieces[token] for token in others[2:]]:
        warn(f"GGUF holds three stop tokens, so llama.cpp may not stop at {left_out}.")

    writer.add_chat_template(without_generation_tags(tokenizer.chat_template))


def _pieces(definition: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """Each id's text, and its type."""
    pieces, types = [f"[PAD{i}]" for i in range(size)], [UNUSED] * size
    for piece, i in definition["model"]["vocab"].items():
        pieces[i], types[i] = piece, NORMAL
    for token in definition["added_tokens"]:
        for option in ("lstrip", "rstrip", "single_word"):
            if token[option]:
                _refuse(f"its added token {token['content']!r} has {option}")
        kind = CONTROL if token["special"] else USER_DEFINED
        is_unknown = token["content"] in ("<unk>", definition["model"]["unk_token"])
        pieces[token["id"]] = token["content"]
        types[token["id"]] = UNKNOWN if is_unknown and token["special"] else kind
    return pieces, types


def _steps(part: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does to a text, in words that we can compare."""
    match part:
        case None:
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [step for inner in parts for step in _steps(inner)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["GPT-2's pattern" if splits else "bytes"]
        case {"type": "ByteLevel"}:
            return ["ByteLevel with add_prefix_space"]
        case {"type": "Digits", "individual_digits": True}:
            return ["single digits"]
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [f"the pattern {pattern}"]
        case {"type": "Prepend", "prepend": " " | "▁"}:
            return ["a space first"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["▁ for a space"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return ["▁ for a space", *METASPACE[scheme]]
        case _:
            return [(part or {})["type"]]


def _add_sentencepiece(
    writer: Any,
    tokenizer: Tokenizer,
    model: dict[str, Any],
    steps: list[str],
    pieces: list[str],
    types: list[int],
) -> None:
    """Add a score for each piece, and respell `pieces` and `types` as llama.cpp expects them.

    llama.cpp keeps no merges for this kind. It joins the neighbours that make the piece with the
    best score, so the piece of an earlier merge gets a higher one.
    """
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    known = {"a space first", AT_THE_START, AFTER_CONTROL, "▁ for a space", WORDS}
    if unknown := [step for step in steps if step not in known]:
        _refuse(f"it uses {', then '.join(unknown)}")
    if not BYTE_PIECES.issubset(pieces):
        _refuse("its byte_fallback lacks some of the 256 bytes")

    ranks: dict[str, int] = {}
    for rank, (first, second) in enumerate(model["merges"]):
        if first in BYTE_PIECES or second in BYTE_PIECES:
            _refuse(f"it merges the bytes {first} and {second}")
        ranks.setdefault(first + second, rank)
    writer.add_token_scores([-float(ranks.get(piece, len(model["merges"]))) for piece in pieces])

    for i, piece in enumerate(pieces):
        if piece in BYTE_PIECES:
            types[i] = BYTE
        elif types[i] == NORMAL:
            if len(piece) > 1 and len(tokenizer._backend.model.tokenize(piece)) == 2:
                _refuse(f"its merges leave the piece {piece!r} in two, which llama.cpp would join")
            if WORDS in steps and re.search("[^ ] ", piece):
                _refuse(f"it splits words, and yet has the piece {piece!r}")
            if SPACE in piece and "▁ for a space" not in steps:
                _refuse(f"it has the piece {piece!r}, in which llama.cpp would see a space")
            pieces[i] = piece.replace(" ", SPACE)
    if SPACE not in pieces:  # or else a space would be spelled with the three bytes of ▁
        i = pieces.index("<0x20>")
        pieces[i], types[i] = SPACE, NORMAL

    adds_space = any(step.startswith("a space first") for step in steps)
    # llama.cpp puts a space either before a text and after every control token, or nowhere. For a
    # tokenizer that does only the first, a model that chats gets the right ids in a conversation.
    chats = tokenizer.chat_template != chatml(bool(tokenizer.prefix_ids), has_im_end=False)
    if AT_THE_START in steps and AFTER_CONTROL not in steps and chats:
        adds_space = False
        warn(
            "this tokenizer's Metaspace puts a space before a plain text, which llama.cpp will "
            "not. Conversations get the same ids. Start any other prompt with a space."
        )
    elif AT_THE_START in steps:
        warn(
            "llama.cpp puts a space before every text and after every control token, as "
            "SentencePiece does. This tokenizer's Metaspace does not always, so the ids can "
            "differ there."
        )
    writer.add_add_space_prefix(adds_space)


def _refuse(reason: str) -> NoReturn:
    raise CompanionError(
        f"llama.cpp would not give this tokenizer's ids: {reason}. Export with --format hf, or "
        "train with a tokenizer from `companion tokenizer train`."
    )
