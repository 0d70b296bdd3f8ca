"""The model that a recipe would train: its shape, its code, and what its weights add up to.

The counts are read off the real model, built with no numbers in it. No weights are downloaded.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from companion.device import autocast
from companion.errors import CompanionError, first_line
from companion.files import read_json
from companion.hub import find_config, hub_client, is_hub_name
from companion.model import Llama, LlamaConfig
from companion.model.code import Code, describe_crash
from companion.model.config import FIXED, from_transformers
from companion.model.folder import code_file, is_reward_model, shapes_only
from companion.model.lora import adapters, add_lora
from companion.model.parts import Split, blocks_of, freeze_except, is_in_a_block, tables_of
from companion.model.reward import RewardModel
from companion.model.trial import build, narrowed, try_out
from companion.recipe import Recipe
from companion.tokenizer import Tokenizer
from companion.train.optimizers import weight_groups
from companion.train.starting_model import (
    check_size,
    check_starting_model,
    model_config,
    starting_code,
)
from companion.train.tuned import can_chunk

# Their blocks hold a Llama's matrices. The few biases and norms that they add are not counted.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
COSTLESS = ("rope_scaling", "rope_parameters", "partial_rotary_factor")
MOST_TRACED_TOKENS = 4096


def planned_config(recipe: Recipe, tokenizer: Tokenizer | None) -> LlamaConfig:
    """The shape of the recipe's model. Another architecture is taken for a Llama."""
    name = recipe.init_from or recipe.model.config
    if not name:
        return model_config(recipe, tokenizer)
    file = find_config(name)
    folder = name if Path(name).is_dir() else file.parent  # a hub name would download the weights
    if recipe.init_from and recipe.objective != "reward" and is_reward_model(folder):
        raise CompanionError(
            f"{name} is a reward model, which cannot write. Start from a language model."
        )
    if recipe.trainer != "transformers":
        return model_config(recipe.model_copy(update={"init_from": str(file.parent)}), tokenizer)

    stored = read_json(file)
    kind = stored.get("model_type")
    if kind not in LLAMA_LIKE:
        raise CompanionError(
            f"{name} is a {kind} model, and plan can size only these: {', '.join(LLAMA_LIKE)}. "
            "To see what it needs, train it with steps=2."
        )
    config = from_transformers({k: v for k, v in stored.items() if k not in COSTLESS} | FIXED)
    changes = {"dropout": recipe.model.dropout, "attention": recipe.model.attention}
    if recipe.model.config:
        changes |= {"vocab_size": tokenizer.vocab_size} if tokenizer else {}
        changes |= recipe.model.shape() | {"head_dim": stored.get("head_dim") or 0}
    elif recipe.tokenizer and tokenizer:
        config.vocab_size = max(config.vocab_size, tokenizer.vocab_size)
    return replace(config, max_seq_len=recipe.seq_len, **changes)  # type: ignore[arg-type]


def planned_code(recipe: Recipe, tokenizer: Tokenizer | None) -> Code | None:
    """The reader's code, if the model has any. It is refused here if a run would refuse it."""
    if name := recipe.init_from:
        file = code_file(name)
        if file and not file.exists() and is_hub_name(name):
            with suppress(Exception):  # reading the code will say that it is missing
                hub_client().hf_hub_download(name, file.name)
        recipe = recipe.model_copy(update={"init_from": str(find_config(name).parent)})
    code = starting_code(recipe)
    if code:
        check_starting_model(recipe, tokenizer)
    return code


@dataclass(frozen=True)
class Weights:
    """Numbers of parameters, unless a comment says otherwise."""

    count: int  # the model's own, without any adapters
    trained: int
    matrices: int  # those that a token is multiplied by, apart from the head
    trained_matrices: int  # with the adapters
    largest_matrix: int
    muon_stacks: list[int]  # Muon works on all the matrices of one shape together
    head: int
    trains_head: bool
    adapters: int
    quantized: int
    buffer_bytes: int
    # For each block that the backward pass reaches, the layers that are trained or adapted.
    blocks: list[frozenset[str]]


def weights_of(config: LlamaConfig, code: Code | None, recipe: Recipe | None = None) -> Weights:
    """With no recipe, every weight is trained."""
    if code:
        try_out(code, config)  # the trial needs real numbers, so it comes first
    try:
        with shapes_only():
            return _count(build(replace(config), code), recipe)
    except CompanionError:
        raise
    except Exception:  # a reader's code may compute with real numbers as it is built
        check_size(config)
        return _count(build(replace(config), code), recipe)


def _count(llama: Llama, recipe: Recipe | None) -> Weights:
    config, blocks = llama.config, blocks_of(llama).values()
    tables = [llama.get_parameter(name) for name in tables_of(llama)]
    matrices = {weight for weight in llama.parameters() if weight.ndim >= 2} - set(tables)
    linear = [
        layer.weight
        for name, layer in llama.named_modules()
        if isinstance(layer, nn.Linear) and is_in_a_block(name)
    ]
    model: Any = RewardModel(llama, 0) if recipe and recipe.objective == "reward" else llama
    count = _total(model.parameters())

    if recipe and recipe.lora.rank:
        add_lora(model, recipe.lora.rank, targets=recipe.lora.targets)
    elif recipe and recipe.freeze_except:
        freeze_except(model, recipe.freeze_except)
    if isinstance(model, RewardModel):
        model.score.requires_grad_(True)
    added = _total(model.parameters()) - count
    trained = {name: w.shape for name, w in model.named_parameters() if w.requires_grad}
    for_muon = Counter(trained[name] for name in weight_groups(trained, "muon")[2])
    reached = [_trained_layers(block) for block in blocks] or [frozenset()] * config.n_layers
    while blocks and reached and not (reached[0] or tables[0].requires_grad):
        del reached[0]

    return Weights(
        count=count,
        trained=sum(shape.numel() for shape in trained.values()),
        matrices=_total(matrices),
        trained_matrices=added + _total(weight for weight in matrices if weight.requires_grad),
        largest_matrix=max((weight.numel() for weight in matrices), default=0),
        muon_stacks=[shape.numel() * times for shape, times in for_muon.items()],
        head=tables[-1].numel() if model is llama else 0,
        trains_head=tables[-1].requires_grad,
        adapters=added,
        quantized=_total(linear) if recipe and recipe.lora.quantize else 0,
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        blocks=reached,
    )


def _total(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _trained_layers(block: nn.Module) -> frozenset[str]:
    """By the last word of their names, such as `q_proj`."""
    trained = [name for name, weight in block.named_parameters() if weight.requires_grad]
    layers = list(adapters(block)) or [name.removesuffix(".weight") for name in trained]
    return frozenset(layer.rpartition(".")[2] for layer in layers)


def count_parameters(config: LlamaConfig) -> int:
    return weights_of(config, None).count


def flops_per_token(
    config: LlamaConfig, length: int, weights: Weights | None = None, checkpointing: bool = False
) -> int:
    """Forward and backward, in a row of this length. `weights` defaults to our whole Llama.

    A matrix costs one product forward, one to pass the gradient down, and one if it is trained.
    """
    weights = weights or weights_of(config, None)
    attention = 2 * length * config.n_heads * config.head_dim  # a token sees half of its row
    forward = 2 * weights.matrices + config.n_layers * attention
    backward = forward + config.n_layers * attention + (forward if checkpointing else 0)
    backward = backward * len(weights.blocks) // config.n_layers
    head = (6 if weights.trains_head else 4) * weights.head
    return forward + backward + 2 * weights.trained_matrices + 4 * weights.adapters + head


@dataclass(frozen=True)
class Trace:
    """How a reader's model differs from ours in a forward pass."""

    activations: float = 1.0  # what it keeps for the backward pass, as a multiple of ours
    can_chunk: bool = True  # whether the loss can take its logits a few tokens at a time


def trace(config: LlamaConfig, code: Code, length: int, dtype: torch.dtype) -> Trace:
    """Send one row through a narrow copy of the reader's model, and through ours."""
    narrow = narrowed(config, code)
    # Attention's scores grow with the row, so the row shrinks as much as a head has.
    length = min(length, max(2, length * narrow.head_dim // config.head_dim), MOST_TRACED_TOKENS)
    with torch.random.fork_rng([]), torch.enable_grad():
        theirs, ours = Split(build(replace(narrow), code)), Split(Llama(narrow))
        tokens = torch.randint(narrow.vocab_size, (1, length))
        try:
            with autocast(torch.device("cpu"), dtype):
                ratio = _bytes_kept(theirs, tokens) / _bytes_kept(ours, tokens)
        except Exception as error:  # the trial had a shorter row, and was in float32
            raise CompanionError(
                f"A row of {length} tokens was sent through the model in {code.path}, in {dtype}, "
                f"and it crashed.\n{describe_crash(error) or first_line(error)}"
            ) from error
    return Trace(ratio, can_chunk(theirs.head))


def _bytes_kept(model: Split, tokens: Tensor) -> int:
    """What autograd saves for one more row, before the head. That leaves out the weights."""
    sizes = {}

    def note_size(tensor: Tensor) -> None:  # it keeps nothing, since no backward pass follows
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    totals = []
    for rows in (1, 2):
        sizes.clear()
        with torch.autograd.graph.saved_tensors_hooks(note_size, lambda nothing: nothing):
            model.trunk(tokens.repeat(rows, 1))
        totals.append(sum(sizes.values()))
    return totals[1] - totals[0]
