"""GPT-2's two files in a tokenizer's folder: `vocab.json` and `merges.txt`. Megatron reads them."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from companion.errors import CompanionError
from companion.files import read_json, write_text

VOCAB, MERGES = "vocab.json", "merges.txt"


def read_files(vocab_file: Path) -> str:
    """The text of an equal `tokenizer.json`. The files' names may have a prefix, as `gpt2-`."""
    merges_file = vocab_file.with_name(vocab_file.name.removesuffix(VOCAB) + MERGES)
    if not merges_file.is_file():
        raise CompanionError(f"{vocab_file} is half a tokenizer: it needs {merges_file.name}.")
    lines = merges_file.read_text(encoding="utf-8-sig").split("\n")
    if lines[0].startswith("#version:"):  # any other line is a merge, even `# #`
        del lines[0]
    merges = [(first, second) for first, second in map(str.split, filter(str.strip, lines))]
    vocab = read_json(vocab_file)

    backend = tokenizers.Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    # The files do not mark control tokens. They are the ones in <> that no merge makes.
    made = set(map("".join, merges))
    backend.add_special_tokens([t for t in vocab if t[:1] + t[-1:] == "<>" and t not in made])
    return backend.to_str()


def write_files(folder: Path) -> bool:
    """Write both beside the folder's `tokenizer.json`. Return False if it is of another kind."""
    whole = read_json(folder / "tokenizer.json")
    model, split = whole["model"], whole.get("pre_tokenizer") or {}
    like_gpt2 = split.get("type") == "ByteLevel" and split.get("use_regex", True)
    if "merges" not in model or not like_gpt2 or split["add_prefix_space"] or whole["normalizer"]:
        return False
    vocab = model["vocab"] | {token["content"]: token["id"] for token in whole["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    write_text(folder / VOCAB, json.dumps(vocab, ensure_ascii=False))
    write_text(folder / MERGES, "\n".join(["#version: 0.2", *merges, ""]))
    return True
