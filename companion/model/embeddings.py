"""Give new tokens their rows, in a tensor or in the files of a model of any architecture."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.hub import OWN_WEIGHTS
from companion.model.folder import INDEX, read_tensors, weight_files
from companion.recipe.schema import CODE_FILE

Pieces = Mapping[int, Sequence[int]]  # for each new token's id, the old ids that spell it

# What Transformers' causal models call the embedding and the head.
BY_TOKEN = re.compile(
    r"(^|\.)(embed_tokens|embed_in|embeddings?|word_embeddings|wte|embed_out|lm_head)\.(weight|bias)$"
)
IN_A_BLOCK_OR_BY_POSITION = re.compile(r"\.\d+\.|wpe|position")


@torch.no_grad()
def with_new_rows(weight: Tensor, pieces: Pieces) -> Tensor:
    """A copy in which each new token's row is the mean of its pieces' rows.

    It grows only once its spare rows are used up. A token with no pieces gets the mean of all.
    """
    rows = max(len(weight), max(pieces, default=0) + 1)
    average = weight.mean(dim=0, dtype=torch.float32).to(weight.dtype)
    grown = torch.cat([weight, average.expand(rows - len(weight), *average.shape)])
    for token, old in pieces.items():
        grown[token] = weight[list(old)].float().mean(dim=0) if old else average
    return grown


def embedding_rows(folder: Path) -> int:
    config = read_json(folder / "config.json")
    if config.get("is_encoder_decoder") or "vocab_size" not in _text_part(config):
        raise _unknown_layout(config, "it is not a causal language model with a vocab_size")
    return _text_part(config)["vocab_size"]


def copy_with_new_rows(folder: Path, out: Path, pieces: Pieces) -> None:
    """Write the config and the weights. One file is in memory at a time, and no dtype changes."""
    config, rows = read_json(folder / "config.json"), embedding_rows(folder)
    if config.get("quantization_config"):
        raise _unknown_layout(config, "it is quantized")
    files = weight_files(folder)
    if files[0].suffix != ".safetensors":
        files = files[:1]
    config.pop("auto_map", None)  # it names the model's own code, which is not copied
    _text_part(config)["vocab_size"] = max(rows, max(pieces) + 1)
    write_json(out / "config.json", config)

    where: dict[str, str] = {}
    size, found = 0, False
    for i, file in enumerate(files, start=1):
        weights = _read(file, config)
        for key, weight in weights.items():
            if weight.shape[:1] == (rows,) and BY_TOKEN.search(key):
                weights[key], found = with_new_rows(weight, pieces), True
            elif weight.shape[:-1] == (rows,) and not IN_A_BLOCK_OR_BY_POSITION.search(key):
                raise _unknown_layout(config, f"{key} may hold a row for each token")
        name = f"model-{i:05}-of-{len(files):05}" if len(files) > 1 else "model"
        target = out / f"{name}.safetensors"
        if file.name == OWN_WEIGHTS:
            target = out / OWN_WEIGHTS
            shutil.copyfile(folder / CODE_FILE, out / CODE_FILE)
        save_file(weights, target, metadata={"format": "pt"})
        shutil.copymode(out / "config.json", target)
        where |= dict.fromkeys(weights, target.name)
        size += sum(weight.nbytes for weight in weights.values())
    if not found:
        raise _unknown_layout(config, f"no weight of {rows} rows is named like an embedding")
    if len(files) > 1:
        write_json(out / INDEX, {"metadata": {"total_size": size}, "weight_map": where})


def _read(file: Path, config: dict[str, Any]) -> dict[str, Tensor]:
    if file.suffix != ".safetensors":  # older files, which are read together
        stored = config.get("dtype") or config.get("torch_dtype")
        dtype = getattr(torch, stored if stored in ("bfloat16", "float16") else "float32")
        return {key: w.contiguous() for key, w in read_tensors(file.parent, dtype).items()}
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise CompanionError(f"{file} cannot be read ({error}). Fetch it again.") from error


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config


def _unknown_layout(config: dict[str, Any], reason: str) -> CompanionError:
    return CompanionError(
        f"This {config.get('model_type')} model cannot be given new rows: {reason}. Name its "
        "tokenizer.json to extend the tokenizer alone, or choose another model."
    )
