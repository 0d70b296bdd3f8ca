"""GRPO: write several replies to a prompt, and make those that beat the others likelier."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from companion.data.batches import IGNORE, Batch, Prompt, collate
from companion.device import autocast, pick_dtype
from companion.inference.generate import Decoder, as_text, write_rows
from companion.inference.sampling import keep_top_k
from companion.model import Llama
from companion.model.parts import evaluating
from companion.recipe import Recipe
from companion.tokenizer import Tokenizer
from companion.train.objectives.dpo import reference_log_probabilities
from companion.train.objectives.next_token import NextToken
from companion.train.objectives.reward_functions import Rewards, load_reward
from companion.train.tuned import uncompiled


@dataclass(frozen=True)
class PromptBatch:
    prompts: Sequence[Prompt]
    count: int


@dataclass
class Rollouts:
    """A row for each reply. The tensors have an entry for each token of each reply."""

    rows: Batch
    advantages: Float[Tensor, " N"]
    count: int
    tokens: int
    # Log-probabilities under the model that wrote the replies, and under the reference.
    old: Float[Tensor, " N"] | None = None
    reference: Float[Tensor, " N"] | None = None


def advantages_of(rewards: Float[Tensor, "prompts group"]) -> Float[Tensor, "prompts group"]:
    """How far each reply is above the others to its prompt, in standard deviations."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    return centred / (rewards.std(dim=1, keepdim=True) + 1e-4)


class GRPO(NextToken):
    measures = ("reward", "length", "no_signal", "kl", "clipped")

    def __init__(self, *parts: Any, frozen: Llama | None, rewards: Rewards | None = None) -> None:
        """`rewards` scores the replies. If None, it is what `grpo.reward` names."""
        super().__init__(*parts, frozen=frozen)  # type: ignore[misc]
        self.rewards = rewards
        self.updates = self.recipe.grpo.updates

    def collate(self, rows: Sequence[Prompt]) -> PromptBatch:
        return PromptBatch(rows, len(rows))

    def roll_out(self, batch: PromptBatch) -> Rollouts:
        settings, device = self.recipe.grpo, self.model.device
        if not batch.prompts:
            return Rollouts(collate([]), torch.zeros(0, device=device), 0, 0)
        prompts = [prompt for prompt in batch.prompts for _ in range(settings.group_size)]
        dtype = pick_dtype(self.recipe.dtype, device)
        # The cache changes shape at every token, which would keep the compiler busy.
        with uncompiled(), autocast(device, dtype):
            replies = write_replies(self.model, self.tokenizer, batch.prompts, self.recipe)
        rewards = self._score(prompts, replies).view(-1, settings.group_size)
        self.measure(no_signal=(rewards == rewards[:, :1]).all(dim=1))

        rows = collate(
            [
                (np.array(p.ids + reply[:-1]), np.array([IGNORE] * (len(p.ids) - 1) + reply))
                for p, reply in zip(prompts, replies, strict=True)
            ]
        )
        lengths = torch.tensor([len(reply) for reply in replies])
        advantages = advantages_of(rewards).flatten().float().repeat_interleave(lengths)
        return Rollouts(rows, advantages.to(device), rows.count, rows.tokens)

    def forward(self, batch: Rollouts) -> Tensor:
        settings = self.recipe.grpo
        if settings.kl and batch.reference is None:
            batch.reference = reference_log_probabilities(self, batch.rows, settings.temperature)
        new = -self.cross_entropy(self.policy, batch.rows, temperature=settings.temperature)
        if batch.old is None:  # at a step's first update, the model is still the one that wrote
            batch.old = new.detach()

        ratio = (new - batch.old).exp()
        gain = ratio * batch.advantages
        capped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * batch.advantages
        loss = -torch.minimum(gain, capped)
        self.measure(clipped=capped < gain)

        if batch.reference is not None:
            gap = batch.reference - new
            kl = gap.exp() - gap - 1  # never negative, and its mean is the KL divergence
            self.measure(kl=kl)
            loss = loss + settings.kl * ratio * kl  # the ratio gives it the KL's true gradient
        return loss.sum()

    def held_out_loss(self, batch: PromptBatch) -> Tensor:
        """The training loss says little about progress, so this is minus the reward."""
        if not batch.prompts:
            return torch.zeros(())
        replies = write_replies(self.model, self.tokenizer, batch.prompts, self.recipe, greedy=True)
        return -self._score(batch.prompts, replies).sum()

    def _score(self, prompts: Sequence[Prompt], replies: list[list[int]]) -> Float[Tensor, " B"]:
        if self.rewards is None:  # only now has the backend put the model on its device
            self.rewards = load_reward(self.recipe.grpo.reward or "", self.model.device)
        texts = ["".join(as_text(self.tokenizer, reply)) for reply in replies]
        rewards = torch.tensor(self.rewards(prompts, texts), dtype=torch.float64)
        self.measure(reward=rewards, length=torch.tensor([len(reply) for reply in replies]))
        return rewards


def write_replies(
    model: Llama,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    recipe: Recipe,
    greedy: bool = False,
) -> list[list[int]]:
    """Each prompt's `group_size` replies in turn, with their stop tokens. `greedy` writes one."""
    settings = recipe.grpo
    group = range(1 if greedy else settings.group_size)
    # Each reply has its own random numbers, so it does not matter which batch or rank writes it.
    dice = [random.Random(f"{recipe.seed} {p.place} {i}") for p in prompts for i in group]
    room = [recipe.seq_len + 1 - len(prompt.ids) for prompt in prompts for _ in group]
    room = [min(tokens, settings.max_new_tokens) for tokens in room]

    def pick(logits: Float[Tensor, "B V"], rows: list[int]) -> Int[Tensor, " B"]:
        if greedy:
            return logits.argmax(dim=-1)
        if settings.top_k:
            logits = keep_top_k(logits, settings.top_k)
        so_far = (logits / settings.temperature).softmax(dim=-1).cumsum(dim=-1)
        throws = torch.tensor([[dice[row].random()] for row in rows], device=logits.device)
        return torch.searchsorted(so_far, (throws * so_far[:, -1:]).clamp(min=1e-30))[:, 0]

    replies: list[list[int]] = [[] for _ in dice]
    with evaluating(model):
        # A prompt is read once, and then its keys and values are copied for the whole group.
        decoder = Decoder(model, [prompt.ids for prompt in prompts], tokenizer.vocab_size)
        decoder.select(torch.arange(len(prompts)).repeat_interleave(len(group)))
        for row, token in write_rows(decoder, pick, room, tokenizer.stop_ids):
            replies[row].append(token)
    return replies
