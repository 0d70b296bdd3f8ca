"""Read and write a tokenizer's files, as Transformers lays them out.

Byte-level BPE in GPT-2's two files, `vocab.json` and `merges.txt`, which Megatron-LM reads.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from companion.errors import CompanionError, first_line
from companion.files import read_json, write_json, write_text
from companion.hub import find_tokenizer
from companion.tokenizer import sentencepiece
from companion.tokenizer.tokenizer import Tokenizer

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Load from a folder, a run, a hub name, a `tokenizer.json`, a SentencePiece model, or a
    `vocab.json` with its `merges.txt`."""
    path = find_tokenizer(name)
    if path.is_dir():
        path = next(p for p in (path / "tokenizer.json", path / "tokenizer.model") if p.exists())
    folder = path.parent
    settings = _settings(folder)
    generation = _optional_json(folder / "generation_config.json")
    stop = generation.get("eos_token_id")
    stop_ids = [stop] if isinstance(stop, int) else stop or []

    try:
        if path.name.endswith(VOCAB):
            definition, model = read_files(path), None
            settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
        elif path.suffix == ".json":
            definition = path.read_text(encoding="utf-8-sig")
            beside = folder / "tokenizer.model"
            model = beside.read_bytes() if beside.exists() else None
        else:
            model = path.read_bytes()
            backend, named = sentencepiece.convert(model)
            added = _optional_json(folder / "added_tokens.json")
            definition = sentencepiece.as_configured(backend, settings, added).to_str()
            settings = named | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        tokenizer = Tokenizer(definition, settings, stop_ids, model)
        tokenizer._generation = generation
        return tokenizer
    except CompanionError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise CompanionError(
            f"{path} is not a tokenizer, or is damaged ({first_line(error)})."
        ) from error


def save_tokenizer(tokenizer: Tokenizer, folder: str | Path) -> None:
    """Write the tokenizer, its chat template, and the tokens at which generation stops."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer._settings
    settings.pop("chat_template", None)
    write_text(folder / "tokenizer.json", tokenizer._definition)
    write_json(folder / "tokenizer_config.json", settings | tokenizer._named)
    write_text(folder / "chat_template.jinja", tokenizer.chat_template)
    if tokenizer._sentencepiece_model:
        (folder / "tokenizer.model").write_bytes(tokenizer._sentencepiece_model)

    named = {f"{name}_id": tokenizer.token_id(token) for name, token in tokenizer._named.items()}
    generation = {
        "bos_token_id": named.get("bos_token_id", tokenizer.eos_id),
        "pad_token_id": named.get("pad_token_id", tokenizer.eos_id),
        "eos_token_id": tokenizer.stop_ids,
    }
    write_json(folder / "generation_config.json", tokenizer._generation | generation)
    if (config := folder / "config.json").exists():  # some readers look for them there
        del generation["pad_token_id"]  # given this, Transformers stops training its embedding
        write_json(config, read_json(config) | generation)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _settings(folder: Path) -> dict[str, Any]:
    settings = _optional_json(folder / "special_tokens_map.json")
    settings |= _optional_json(folder / "tokenizer_config.json")
    named = settings.get("chat_template")
    templates = {t["name"]: t["template"] for t in named} if isinstance(named, list) else {}
    for name, file in TEMPLATE_FILES.items():
        if (folder / file).exists():
            templates[name] = (folder / file).read_text(encoding="utf-8-sig")
    if templates.keys() >= {"default", "tool_use"}:  # Transformers picks between them in this way
        with_tools, without = (
            templates[name].removesuffix("\n") for name in ("tool_use", "default")
        )
        settings["chat_template"] = (
            f"{{% if tools is not none %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
        )
    elif templates:
        settings["chat_template"] = templates.get("default")
    return settings


VOCAB, MERGES = "vocab.json", "merges.txt"


def read_files(vocab_file: Path) -> str:
    """The same tokenizer as a `tokenizer.json`. The names may have a prefix, such as `gpt2-`."""
    merges_file = vocab_file.with_name(vocab_file.name.removesuffix(VOCAB) + MERGES)
    if not merges_file.is_file():
        raise CompanionError(f"{vocab_file} is half a tokenizer: it needs {merges_file.name}.")
    lines = merges_file.read_text(encoding="utf-8-sig").removeprefix("#version").split("\n")
    lines = lines[1:] if lines[0].startswith(":") else lines  # but `# #` is a merge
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
    """Write them beside the folder's `tokenizer.json`. Return False if they cannot describe it."""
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
