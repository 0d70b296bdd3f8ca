"""The model that a recipe would train, and the counts that follow from its shape.

Which of a model's weights a run trains, and which it only holds.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from companion.errors import CompanionError
from companion.files import read_json
from companion.hub import find_config
from companion.model import Llama, LlamaConfig
from companion.model.bnb import BLOCK
from companion.model.config import FIXED, from_transformers
from companion.model.folder import is_reward_model
from companion.model.lora import add_lora
from companion.model.parts import freeze_except, is_under
from companion.model.reward import RewardModel
from companion.recipe import Recipe
from companion.tokenizer import Tokenizer
from companion.train.starting_model import model_config

# Their blocks hold a Llama's matrices. The few biases and norms that they add are not counted.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
COSTLESS = ("rope_scaling", "rope_parameters", "partial_rotary_factor")


def planned_config(recipe: Recipe, tokenizer: Tokenizer | None) -> LlamaConfig:
    """No weights are downloaded or read."""
    if not (name := recipe.init_from or recipe.model.config):
        return model_config(recipe, tokenizer)
    file = find_config(name)
    if recipe.init_from and recipe.objective != "reward" and _scores(name, file):
        raise CompanionError(
            f"{name} is a reward model, which cannot write. Start from a language model."
        )
    if recipe.trainer != "transformers":
        return model_config(recipe.model_copy(update={"init_from": str(file.parent)}), tokenizer)

    stored = read_json(file)
    if (kind := stored.get("model_type")) not in LLAMA_LIKE:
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


def _scores(name: str, file: Path) -> bool:
    """Given a hub name, `is_reward_model` would download the weights."""
    return is_reward_model(name if Path(name).is_dir() else file.parent)


def layer_shapes(config: LlamaConfig) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of a block's linear layers."""
    D, F = config.dim, config.hidden_dim
    heads, shared = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
    attention = {"q_proj": (D, heads), "k_proj": (D, shared), "v_proj": (D, shared)}
    mlp = {"gate_proj": (D, F), "up_proj": (D, F), "down_proj": (F, D)}
    return attention | {"o_proj": (heads, D)} | mlp


def block_matrices(config: LlamaConfig) -> int:
    """The parameters in one block's seven matrices."""
    return sum(inputs * outputs for inputs, outputs in layer_shapes(config).values())


def count_parameters(config: LlamaConfig) -> int:
    tables = config.vocab_size * config.dim * (1 if config.tie_embeddings else 2)
    return config.n_layers * (block_matrices(config) + 2 * config.dim) + config.dim + tables


def reward_parameters(config: LlamaConfig) -> int:
    """A reward model's head has one row."""
    return count_parameters(replace(config, tie_embeddings=True)) + config.dim


def flops_per_token(config: LlamaConfig, length: int, checkpointing: bool = False) -> int:
    """Forward and backward. A token looks at half of its row, on average."""
    looking = 2 * length * config.n_heads * config.head_dim
    blocks = config.n_layers * (2 * block_matrices(config) + looking)
    return (4 if checkpointing else 3) * blocks + 6 * config.vocab_size * config.dim


NF4_BYTES = 1 / 2 + 4 / BLOCK  # for each weight: its code, and its share of a scale
NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True)
class Weights:
    count: int  # the model's own, without any adapters
    trained: int
    trained_matrices: int  # of those, the ones in the blocks' matrices or adapters
    # For each block that the backward pass reaches, its layers that are trained or adapted.
    blocks: list[frozenset[str]]
    trains_head: bool = True
    adapters: int = 0
    quantized: int = 0

    def held(self, width: int) -> float:
        """Their bytes, where one that is not quantized takes `width`."""
        return width * (self.count + self.adapters - self.quantized) + NF4_BYTES * self.quantized


def weights_of(recipe: Recipe, config: LlamaConfig) -> Weights:
    scores, lora = recipe.objective == "reward", recipe.lora
    count = reward_parameters(config) if scores else count_parameters(config)
    matrices = config.n_layers * block_matrices(config)
    if not (lora.rank or recipe.freeze_except):
        everything = frozenset([*layer_shapes(config), *NORMS])
        return Weights(count, count, matrices, [everything] * config.n_layers)

    with torch.device("meta"):  # shapes only
        llama = Llama(config)
        model: nn.Module = RewardModel(llama, 0) if scores else llama
        if lora.rank:
            add_lora(model, lora.rank, targets=lora.targets)
        else:
            freeze_except(model, recipe.freeze_except or [])
    if isinstance(model, RewardModel):
        model.score.requires_grad_(True)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    blocks = [
        frozenset(
            part
            for part in (*layer_shapes(config), *NORMS)
            for name, weight in block.named_parameters()
            if weight.requires_grad and is_under(name, part)
        )
        for block in llama.model.layers
    ]
    while blocks and not (blocks[0] or llama.model.embed_tokens.weight.requires_grad):
        del blocks[0]
    in_blocks = sum(w.numel() for n, w in trained.items() if w.ndim == 2 and is_under(n, "layers"))
    return Weights(
        count,
        trained=sum(weight.numel() for weight in trained.values()),
        trained_matrices=in_blocks,
        blocks=blocks,
        trains_head=llama.lm_head.weight.requires_grad,
        adapters=in_blocks if lora.rank else 0,
        quantized=matrices if lora.quantize else 0,
    )
