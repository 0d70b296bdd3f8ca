"""A backend's part of a checkpoint, in a form that any other backend can resume from.

Each rank writes the optimizer's whole state for some of the weights, by their names, to a file such
as `trainer_state-00001-of-00004.safetensors`. So no process ever holds all of it, nothing depends
on how an engine lays out its memory, and reading it cannot run code.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from companion.errors import CompanionError, first_line
from companion.files import flush_to_disk
from companion.train.backends import Backend
from companion.train.optimizers import State, weight_groups

OLDER_FILE = "trainer_state.pt"  # what earlier releases wrote from one process or from DDP


def save_state(backend: Backend, folder: Path) -> None:
    """Every rank calls this."""
    backend.sum(0)  # wait for rank 0 to make the folder
    mine: State = {}
    sizes = [0] * backend.world_size
    for name, weight in backend.weights.items():
        state = backend.state_of(weight)
        owner = sizes.index(min(sizes))  # every rank works out the same owner
        sizes[owner] += sum(value.nbytes for value in state.values())
        if owner == backend.rank:
            mine |= {f"{name}/{key}": value.cpu().contiguous() for key, value in state.items()}
    path = _file_of(folder, backend.rank, backend.world_size)
    save_file(mine, path, metadata={"scaler": json.dumps(backend.scaler_state())})
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
    flush_to_disk(path)
    backend.sum(0)  # wait for every file to be there


def load_state(backend: Backend, folder: Path) -> None:
    files = sorted(folder.glob("trainer_state-*-of-*.safetensors"))
    path = folder / OLDER_FILE
    try:
        if files or not path.exists():
            by_name: dict[str, State] = defaultdict(dict)
            world_size = int(files[0].stem.rpartition("-")[2]) if files else 1
            for rank in range(world_size):
                path = _file_of(folder, rank, world_size)
                for key, value in load_file(path).items():
                    name, _, kind = key.partition("/")
                    by_name[name][kind] = value
            with safe_open(path, "pt") as file:
                scaler = json.loads(file.metadata()["scaler"])
        else:
            by_name, scaler = _read_older_file(path, backend)
    except Exception as error:
        raise CompanionError(
            f"{path} is missing or damaged ({first_line(error)}). Move {folder.name} away to "
            "resume from the checkpoint before it."
        ) from error
    states = {weight: by_name[name] for name, weight in backend.weights.items() if name in by_name}
    backend.restore(states, scaler)


def _file_of(folder: Path, rank: int, world_size: int) -> Path:
    return folder / f"trainer_state-{rank + 1:05}-of-{world_size:05}.safetensors"


def _read_older_file(path: Path, backend: Backend) -> tuple[dict[str, State], dict[str, Any]]:
    """It knows a weight only by its place in its optimizer."""
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    shapes = {name: getattr(w, "ds_shape", w.shape) for name, w in backend.weights.items()}
    decayed, gains, for_muon = weight_groups(shapes, backend.recipe.optimizer)
    optimizers = zip(filter(None, [decayed + gains, for_muon]), saved["optimizers"], strict=True)
    by_name = {names[i]: state for names, states in optimizers for i, state in states.items()}
    return by_name, saved["scaler"]


class Outline:
    """A model's structure, noted before an engine takes it apart, so that it can be made whole.

    Rank 0 also keeps the frozen weights, which an engine that trains in 16 bits would round.
    """

    def __init__(self, model: nn.Module, rank: int) -> None:
        self.sharded, self.rank = model, rank
        kept = {}
        for name, weight in model.named_parameters():
            is_kept = rank == 0 and not weight.requires_grad
            kept[name] = weight.detach().clone() if is_kept else weight.to("meta")
        self.empty = _with_weights(model, kept)

    def filled(self, shards: Mapping[str, Tensor], gather: Callable[[Tensor], Tensor]) -> Any:
        """On rank 0, the whole model. It is put together on the CPU, one weight at a time, since
        it may not fit on a GPU. Every rank calls this, and the others get None."""
        weights: dict[str, Tensor] = dict(self.empty.named_parameters())
        for name, shard in shards.items():
            whole = gather(shard)
            if self.rank == 0:
                weights[name] = whole.detach().to("cpu", copy=True)
        if self.rank:
            return None
        model = _with_weights(self.empty, weights).eval()
        for name, buffer in self.sharded.named_buffers():  # a reader's model may have changed one
            if not torch.equal(buffer.cpu(), model.get_buffer(name).to(buffer.dtype)):
                model.get_buffer(name).copy_(buffer)
        return model


def _with_weights(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """A copy of the model's structure, around other weights. Those that were tied stay tied."""
    stand_ins: dict[int, Any] = {  # deepcopy takes these in place of copies of its own
        id(old): nn.Parameter(weights[name]) for name, old in model.named_parameters()
    }
    return deepcopy(model, stand_ins)
