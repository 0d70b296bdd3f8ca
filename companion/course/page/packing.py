"""Pack a model and its tokenizer into one string, which `unpack` in worker.js reads.

What the page would not compute exactly as `companion` does is refused, before any weight is read.
"""

import base64
import json
import zlib
from pathlib import Path
from typing import Any

import torch

from companion.course.chips import visible
from companion.errors import CompanionError
from companion.files import read_json
from companion.hub import find_config
from companion.inference.loading import check_vocabulary
from companion.inference.sampling import Sampling, own_settings
from companion.model import LlamaConfig, load_model
from companion.model.config import OWN_TYPE, from_transformers
from companion.model.parts import EMBEDDING, HEAD
from companion.tokenizer import Tokenizer, load_tokenizer
from companion.tokenizer.chat import OUR_TEMPLATE
from companion.tokenizer.tokenizer import BYTE_OF

SHAPE = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "max_seq_len")
CONTROL = ("user", "assistant", "end")
SPLIT_AT_SPACES = {
    "type": "Split",
    "pattern": {"Regex": " *[^ ]+"},
    "behavior": "Isolated",
    "invert": False,
}
INSTEAD = "`companion export --format hf` takes any model."


def pack(name: str | Path, with_weights: bool = True) -> str:
    """One line of JSON and then every weight in float32, compressed, in base64."""
    config = checked_config(name) if with_weights else None
    tokenizer = load_tokenizer(name)
    own = own_settings(Sampling(), tokenizer)
    header: dict[str, Any] = {
        "tokenizer": _vocabulary(tokenizer),
        "labels": [visible(tokenizer.token_bytes(i)) for i in range(tokenizer.vocab_size)],
        "repetition_penalty": own.repetition_penalty,
        "stop": own.stop,
        "sizes": [],
    }
    planes = b""
    if config:
        check_vocabulary(tokenizer, config.vocab_size)
        weights = _weights(name, tokenizer.vocab_size)
        header["config"] = {key: getattr(config, key) for key in (*SHAPE, "norm_eps", "rope_theta")}
        header["sizes"] = [(key, weight.numel()) for key, weight in weights.items()]
        numbers = torch.cat([weight.flatten() for weight in weights.values()]).numpy()
        # Every number's first byte, then every second byte, and so on. The bytes that hold the
        # exponents are much alike, so side by side they compress well.
        planes = numbers.astype("<f4").view("u1").reshape(-1, 4).T.tobytes()
    return base64.b64encode(zlib.compress(json.dumps(header).encode() + b"\n" + planes)).decode()


def checked_config(name: str | Path) -> LlamaConfig:
    stored = read_json(find_config(name))
    kind = stored.get("model_type", "llama")
    if kind == OWN_TYPE:
        raise CompanionError(
            f"{name} does not compute what a Llama computes, and a page cannot run its code. "
            "`companion export --format hf` keeps the code with the weights."
        )
    if kind != "llama":
        raise CompanionError(f"{name} is a {kind} model, and a page runs only a Llama.")
    config = from_transformers(stored)
    if config.rope_scaling:
        raise CompanionError(
            f"{name} has {config.rope_scaling.kind} RoPE scaling, which a page does not compute. "
            f"Use the model from before it was stretched. {INSTEAD}"
        )
    return config


def count_parameters(name: str | Path, most: int) -> int:
    """From the config alone. A model with more than `most` is refused."""
    c = checked_config(name)
    attention = 2 * c.dim * c.head_dim * (c.n_heads + c.n_kv_heads)
    block = attention + 3 * c.dim * c.hidden_dim + 2 * c.dim
    tables = 1 if c.tie_embeddings else 2
    count = tables * c.vocab_size * c.dim + c.n_layers * block + c.dim
    if count > most:
        raise CompanionError(
            f"{name} is too large for a page: it has {count:,} parameters, and the most is "
            f"{most:,}. Use a smaller model, or run this one with `companion chat`."
        )
    return count


def check_template(name: str | Path) -> None:
    tokenizer = load_tokenizer(name)
    added = {token.content for token in tokenizer._added.values()}
    has_our_tokens = added >= {f"<|{word}|>" for word in CONTROL}
    has_think_tokens = bool(added & {"<think>", "</think>"})
    if tokenizer.chat_template.strip() != OUR_TEMPLATE or not has_our_tokens or has_think_tokens:
        raise CompanionError(
            f"{name} has a chat template of its own, and a page knows only the one that "
            f"`companion` gives a new tokenizer. {INSTEAD}"
        )


def _weights(name: str | Path, vocab_size: int) -> dict[str, torch.Tensor]:
    """A tied head is listed once. Spare rows, which spell nothing, are left out."""
    weights = {key: weight.detach() for key, weight in load_model(name).named_parameters()}
    for key in weights.keys() & {EMBEDDING, HEAD}:
        weights[key] = weights[key][:vocab_size]
    for key, weight in weights.items():
        if not weight.isfinite().all():
            raise CompanionError(f"{key} holds NaN or infinity. Use an earlier checkpoint.")
    return weights


def _vocabulary(tokenizer: Tokenizer) -> dict[str, Any]:
    """What tokenizer.js needs, with ids in the place of the pieces' spellings."""
    definition = json.loads(tokenizer._backend.to_str())
    words = _kind_of_words(tokenizer, definition)
    ids = definition["model"]["vocab"]
    if words == "gpt2":
        byte_pieces = sorted(BYTE_OF, key=BYTE_OF.__getitem__)
        characters = []
    else:
        byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
        characters = [(piece, i) for piece, i in ids.items() if len(piece) == 1]
    if not ids.keys() >= set(byte_pieces):
        raise _unlike_ours("has no token for some bytes")
    return {
        "words": words,
        "bytes": [list(tokenizer.token_bytes(i)) for i in range(tokenizer.vocab_size)],
        "byte_ids": [ids[piece] for piece in byte_pieces],
        "characters": characters,
        "merges": [(ids[a], ids[b], ids[a + b]) for a, b in definition["model"]["merges"]],
        "eos_id": tokenizer.eos_id,
        "stop_ids": tokenizer.stop_ids,
        "control_ids": {word: tokenizer.token_id(f"<|{word}|>") for word in CONTROL},
    }


def _kind_of_words(tokenizer: Tokenizer, definition: dict[str, Any]) -> str:
    """Which of the patterns in tokenizer.js cuts a text into words as this tokenizer does."""
    model, split = definition["model"], definition["pre_tokenizer"]
    if model["type"] != "BPE":
        raise _unlike_ours(f"is {model['type']}, and not BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
        if model.get(option):
            raise _unlike_ours(f"uses {option}")
    if definition["normalizer"]:
        raise _unlike_ours(f"has a normalizer ({definition['normalizer']['type']})")
    if tokenizer.prefix_ids:
        raise _unlike_ours("puts a token before every text")
    for token in definition["added_tokens"]:
        if not token["special"] or token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise _unlike_ours(f"has its own rule for the added token {token['content']!r}")

    if tokenizer._byte_level:
        is_byte_level = split and split["type"] == "ByteLevel"
        if is_byte_level and split["use_regex"] and not split["add_prefix_space"]:
            return "gpt2"
    elif model["byte_fallback"] and split in (None, SPLIT_AT_SPACES):
        return "spaces" if split else "none"
    raise _unlike_ours("cuts a text into words in another way")


def _unlike_ours(how: str) -> CompanionError:
    return CompanionError(
        f"This model's tokenizer {how}. A page runs only the kinds that `companion` trains: bpe, "
        f"char and sentencepiece. {INSTEAD}"
    )
