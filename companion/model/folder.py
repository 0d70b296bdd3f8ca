"""Read and write the weights and config of a stock Llama folder.

Build a model that has shapes and no numbers, for weights that come from somewhere else.
"""

import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of, find_config, find_model
from companion.model.adapter import EMBEDDING, HEAD, merge_adapter, vocabulary_size
from companion.model.config import LlamaConfig, from_transformers, to_transformers
from companion.model.llama import Llama, Trunk
from companion.model.reward import ARCHITECTURE, RewardModel


@contextmanager
def shapes_only() -> Iterator[None]:
    with torch.device("meta"), _NoRandomStart():
        yield


class _NoRandomStart(TorchFunctionMode):
    """To draw no numbers for a meta tensor, PyTorch imports its compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


INDEX = "model.safetensors.index.json"


def load_config(name: str | Path) -> LlamaConfig:
    folder = find_model(name)
    config = from_transformers(read_json(find_config(folder)))
    if base_of(folder):
        config.vocab_size = vocabulary_size(folder) or config.vocab_size
    return config


def stored_dtype(name: str | Path) -> str:
    config = read_json(find_config(name))
    return config.get("dtype") or config.get("torch_dtype") or "float32"


def is_reward_model(name: str | Path) -> bool:
    if base_of(folder := find_model(name)):
        return read_json(folder / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
    return ARCHITECTURE in (read_json(folder / "config.json").get("architectures") or [])


def load_model(name: str | Path, dtype: torch.dtype = torch.float32, **changes: Any) -> Llama:
    """Load a model folder, a run, a checkpoint or a hub model, on the CPU and in eval mode.

    `changes` overrides fields of the config, as in `attention="plain"`. A LoRA adapter is merged
    into its base.
    """
    return open_model(name, dtype, **changes)


def open_model(name: str | Path, dtype: torch.dtype | None, **changes: Any) -> Llama:
    """The same. With no `dtype`, the weights are as stored, and may be views of their files."""
    folder = find_model(name)
    if is_reward_model(folder):
        raise CompanionError(
            f"{name} is a reward model. It scores replies, and cannot write or predict text."
        )
    config = LlamaConfig(**vars(load_config(folder)) | changes)
    weights = _read_weights(folder, dtype)
    if config.tie_embeddings and (stored := weights.get(EMBEDDING, weights.get(HEAD))) is not None:
        # Like Transformers, believe the weights if they differ where the config says tied.
        head = weights.setdefault(HEAD, stored)
        config.tie_embeddings = head is stored or torch.equal(head, stored)
        weights[EMBEDDING] = stored

    with shapes_only():  # the weights that we read become the parameters
        model = Llama(config)
    _check_weights(folder, weights, model.state_dict())
    model.load_state_dict(weights, assign=True)
    if config.tie_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model.eval()


def load_reward_model(name: str | Path, **changes: Any) -> RewardModel:
    """The same for a `LlamaForSequenceClassification` with one label, in float32."""
    folder = find_model(name)
    if not is_reward_model(folder):
        raise CompanionError(f"{name} is not a reward model. Train one with objective=reward.")
    config = LlamaConfig(**vars(load_config(folder)) | changes)
    own = folder / "generation_config.json"  # where a run's adapter has its padding
    settings = read_json(own if base_of(folder) and own.exists() else find_config(folder))
    pad_id = settings.get("pad_token_id") or 0
    weights = _read_weights(folder, torch.float32)
    weights.pop(HEAD, None)  # an adapter's base may be a language model
    with shapes_only():
        model = RewardModel(Trunk(config), pad_id)
    _check_weights(folder, weights, model.state_dict())
    model.load_state_dict(weights, assign=True)
    return model.eval()


def save_model(
    model: Llama | RewardModel, folder: str | Path, max_shard_bytes: int = 5 * 10**9
) -> None:
    """Write `config.json` and the weights, in several files if they pass `max_shard_bytes`."""
    folder = Path(folder)
    weights = model.state_dict()
    if any(key.endswith(("lora_A.weight", ".codes", ".token_rows")) for key in weights):
        raise CompanionError("This model has adapters or 4-bit weights. Save merged(model).")
    if any(weight.dtype == torch.uint8 for weight in weights.values()):
        raise CompanionError(
            "A model in int8 cannot be saved. Load it with another dtype or, for a file in 8 bits, "
            "use `companion export --format gguf --dtype q8_0`."
        )
    folder.mkdir(parents=True, exist_ok=True)
    config = to_transformers(model.config)
    if isinstance(model, RewardModel):
        labels = {"id2label": {0: "reward"}, "label2id": {"reward": 0}}
        config |= {"architectures": [ARCHITECTURE], "pad_token_id": model.pad_id, **labels}
    elif model.config.tie_embeddings:
        del weights[HEAD]

    shards: list[dict[str, Tensor]] = [{}]
    for key, weight in weights.items():
        used = sum(stored.nbytes for stored in shards[-1].values())
        if used and used + weight.nbytes > max_shard_bytes:
            shards.append({})
        shards[-1][key] = weight.contiguous()

    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    earlier = [*folder.glob("model.safetensors*"), *folder.glob("model-*-of-*.safetensors")]
    for file, shard in zip(names, shards, strict=True):
        save_file(shard, folder / file, metadata={"format": "pt"})
    for stale in earlier:
        if stale.name not in names:
            stale.unlink()
    if len(shards) > 1:
        where = {key: file for file, shard in zip(names, shards, strict=True) for key in shard}
        size = sum(weight.nbytes for weight in weights.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": where})

    dtype = str(weights[EMBEDDING].dtype).removeprefix("torch.")
    write_json(folder / "config.json", config | {"dtype": dtype})
    for file in names:  # safetensors leaves them readable by their owner alone
        shutil.copymode(folder / "config.json", folder / file)


def weight_files(folder: Path) -> list[Path]:
    adapter = (ADAPTER_WEIGHTS, "adapter_model.bin")
    names = adapter if base_of(folder) else ("model.safetensors", "pytorch_model.bin")
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(read_json(index)["weight_map"].values()))]
    raise CompanionError(f"{folder} holds no weights: it needs a {names[0]}.")


def _read_weights(folder: Path, dtype: torch.dtype | None) -> dict[str, Tensor]:
    if not (base := base_of(folder)):
        return read_tensors(folder, dtype)
    dtype = dtype or torch.float32
    weights = read_tensors(find_model(base), dtype)
    merge_adapter(weights, folder, read_tensors(folder, torch.float32))
    return {key: weight.to(dtype) for key, weight in weights.items()}


def read_tensors(folder: Path, dtype: torch.dtype | None) -> dict[str, Tensor]:
    weights = {}
    for file in weight_files(folder):
        try:
            if file.suffix == ".safetensors":
                stored = load_file(file)
            else:  # a pickle: weights_only stops it from running code
                stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CompanionError(
                f"{file} is not a plain file of tensors, and loading it could run code. "
                "Use a copy of the model in safetensors."
            ) from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise CompanionError(
                f"{file} is missing or damaged ({error}). Copy or download it again."
            ) from error
        for key, weight in stored.items():
            if not key.endswith("rotary_emb.inv_freq"):  # old folders store RoPE's constants
                # The copy lets go of the file, which may then be deleted or overwritten.
                weights[key] = weight.to(dtype, copy=True) if dtype else weight
    return weights


def _check_weights(folder: Path, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    missing = [key for key in wanted if key not in found]
    unexpected = [key for key in found if key not in wanted]
    misshapen = [
        f"{key} is {tuple(found[key].shape)}, not {tuple(weight.shape)}"
        for key, weight in wanted.items()
        if key in found and found[key].shape != weight.shape
    ]
    kinds = {"Missing": missing, "Unexpected": unexpected, "Wrong shape": misshapen}
    lines = [
        f"{kind}: {', '.join(keys[:4])}" + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
        for kind, keys in kinds.items()
        if keys
    ]
    if prefix := next((k.removesuffix(EMBEDDING) for k in unexpected if k.endswith(EMBEDDING)), ""):
        lines.append(f"The keys carry the prefix `{prefix}`. Unwrap the model before saving it.")
    if lines:
        raise CompanionError(
            f"The weights in {folder} do not fit its config.json.\n  " + "\n  ".join(lines)
        )
