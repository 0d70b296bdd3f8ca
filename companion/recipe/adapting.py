"""The recipe's `lora`, `dpo` and `grpo` sections. The descriptions become the book's reference."""

from typing import Annotated, Literal

from pydantic import Field

from companion.recipe.values import Amount, Count, Name, Positive, Section, Words


class LoRASettings(Section):
    rank: Annotated[Count, Field(le=10_000)] | None = None
    """Freeze the model, and train an adapter of this rank beside each target."""
    alpha: Positive | None = None
    """What an adapter adds is multiplied by `alpha / rank`. Twice the rank if unset."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on an adapter's input."""
    targets: Words | None = None
    """Which linear layers, as in `q_proj,v_proj`. If unset, all of those in the blocks."""
    quantize: Literal["nf4"] | None = None
    """`nf4` is QLoRA: the blocks' frozen matrices are held in 4 bits."""


class DPOSettings(Section):
    beta: Positive = 0.1
    """A higher value keeps the model closer to the one that it started as."""


class GRPOSettings(Section):
    reward: Name | None = None
    """What scores a reply: `answer`, `stories`, your own `file.py:function`, or a reward model."""
    group_size: Annotated[int, Field(ge=2, le=10_000)] = 8
    """Replies to each prompt. They are judged against one another."""
    max_new_tokens: Count = 128
    """The longest reply. A prompt and its reply must also fit in `seq_len`."""
    temperature: Positive = 1.0
    """For sampling the replies."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens, so that a high temperature stays on topic."""
    kl: Amount = 0.02
    """The weight of the KL term. With 0, no reference model is kept."""
    updates: Count = 1
    """How many updates a step makes from its replies."""
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Over those updates, a token gains nothing once its probability has moved by this share."""


def split_reward(name: str) -> tuple[str, str | None]:
    """`rewards.py:score` as its file and its function. Any other reward has no function."""
    stem, colon, function = name.rpartition(".py:")
    return (f"{stem}.py", function) if colon else (name, None)
