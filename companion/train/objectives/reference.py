"""The model that a run started as, which DPO and GRPO measure their distance from."""

import torch
from jaxtyping import Float
from torch import Tensor

from companion.data.batches import Batch
from companion.inference.generate import evaluating
from companion.model import Llama
from companion.model.lora import adapters_off
from companion.train.objectives.next_token import log_probabilities


class Reference:
    """It is no `nn.Module`, so that no backend trains, shards or saves it."""

    def __init__(self, policy: Llama, frozen: Llama | None) -> None:
        """With LoRA there is no `frozen` copy: the policy without its adapters is that model."""
        self.policy, self.frozen = policy, frozen

    @torch.no_grad()
    def log_probabilities(self, batch: Batch, temperature: float = 1.0) -> Float[Tensor, " N"]:
        if self.frozen is None:
            with adapters_off(self.policy), evaluating(self.policy):
                return log_probabilities(self.policy, batch, temperature)
        # The backend decides where the policy is and how precise, and the two must round alike.
        self.frozen.to(self.policy.device, self.policy.lm_head.weight.dtype)
        return log_probabilities(self.frozen, batch, temperature)
