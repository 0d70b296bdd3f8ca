"""Everything that a run's cost depends on, and how its batch is split."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from companion.model import LlamaConfig
from companion.recipe import Recipe
from companion.train.deepspeed_config import deepspeed_config, zero_stage
from companion.workflows.plan.corpus import Corpus
from companion.workflows.plan.machine import Machine
from companion.workflows.plan.shape import Weights, weights_of


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: LlamaConfig
    corpus: Corpus
    machine: Machine
    judge: int = 0  # the parameters of the reward model that GRPO is given, if it is given one

    @cached_property
    def weights(self) -> Weights:
        return weights_of(self.recipe, self.config)

    @property
    def tuned(self) -> bool:
        return self.recipe.tuned and self.recipe.trainer == "companion"

    @property
    def sequences(self) -> int:
        """In one row: a pair has two, and a prompt a group of replies."""
        by_objective = {"reward": 2, "dpo": 2, "grpo": self.recipe.grpo.group_size}
        return by_objective.get(self.recipe.objective, 1)

    @property
    def backend(self) -> str:
        return self.recipe.backend_for(self.machine.world_size)

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.recipe.batch_size / self.machine.world_size)

    def rows_at_once(self, micro_batch_size: int | None) -> int:
        """A rank's rows are dealt evenly into as few micro-batches as will hold them."""
        pieces = math.ceil(self.rows_per_rank / (micro_batch_size or self.rows_per_rank))
        return math.ceil(self.rows_per_rank / pieces)

    @cached_property
    def zero(self) -> tuple[int, bool]:
        """The ZeRO stage, and whether the optimizer is offloaded. FSDP shards what stage 3 does."""
        if self.backend != "deepspeed":
            return 3 if self.backend == "fsdp" else 0, False
        zero = deepspeed_config(self.recipe, torch.float32)["zero_optimization"]
        offload = zero.get("offload_optimizer")
        offloaded = isinstance(offload, dict) and offload.get("device") == "cpu"
        return zero_stage(self.recipe), offloaded
