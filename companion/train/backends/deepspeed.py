"""DeepSpeed's ZeRO: stage 1 shards the optimizer, 2 the gradients too, and 3 the weights too."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.recipe import Recipe
from companion.train.backends import Backend
from companion.train.backends.ddp import join_group
from companion.train.backends.state import Outline
from companion.train.deepspeed_config import deepspeed_config, import_deepspeed
from companion.train.objectives.next_token import NextToken
from companion.train.optimizers import State

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class DeepSpeed(Backend):
    """The engine takes over precision, accumulation, clipping and the step of our AdamW."""

    name = "deepspeed"

    def __init__(self, objective: NextToken, recipe: Recipe, device: torch.device) -> None:
        deepspeed = import_deepspeed(device)
        super().__init__(objective, recipe, device)
        self.pieces = len(objective.train_batches(1, self.rank, self.world_size))
        config = deepspeed_config(recipe, self.dtype) | {
            "train_micro_batch_size_per_gpu": 1,  # it serves only DeepSpeed's own log
            "gradient_accumulation_steps": self.pieces,
        }
        exact = {weight: weight.data for weight in self.weights.values()}
        adamw = self.optimizers.pop()  # the engine steps it, so the loop must not
        with redirect_stdout(sys.stderr):  # it may print how much memory it uses
            self.forward, *_ = deepspeed.initialize(model=objective, optimizer=adamw, config=config)
        self.undo_rounding(exact)

    def wrap(self, objective: NextToken) -> nn.Module:
        self.rank, self.world_size = join_group(self.device, self.dtype)
        self.outline = Outline(self.model, self.rank)
        return objective  # the engine moves it, once there is an optimizer

    def undo_rounding(self, exact: dict[Any, Tensor]) -> None:
        """In 16 bits, the engine makes its float32 copy from weights that it has just rounded."""
        if self.dtype != torch.float32:
            for weight, value in exact.items():
                self._set_whole(weight, value)

    def set_learning_rate(self, lr: float) -> None:
        for group in self.forward.basic_optimizer.param_groups:
            group["lr"] = lr

    def accumulating(self, batches: list[Any]) -> Iterator[Any]:
        for batch in batches[:-1]:
            yield batch
            self.forward.step()  # it counts micro-batches, and updates only after the last
        yield batches[-1]

    def autocast(self) -> AbstractContextManager:
        return nullcontext()  # the engine has cast the weights themselves

    def scale(self, loss: Tensor) -> Tensor:
        """The engine takes the mean over micro-batches and ranks, and we want the sum."""
        return self.forward.scale(loss * self.pieces * self.world_size)

    def clip_grad_norm(self) -> Tensor | None:
        """The engine clips and updates in one call."""
        self.forward.step()
        if self.forward.was_step_applied():
            return torch.as_tensor(self.forward.get_global_grad_norm())
        return None if self.dtype == torch.float16 else torch.tensor(math.nan)

    def zero_grad(self) -> None:
        """The engine's step has done it."""

    # Whole tensors out of the engine's flat shards, and back in.

    def whole_model(self) -> Any:
        return self.outline.filled(self.weights, import_deepspeed().utils.safe_get_full_fp32_param)

    def state_of(self, weight: Tensor) -> State:
        shards = self._adamw_states()
        if not shards:  # in float16, the first updates may all overflow
            return {}
        self._find_the_moments(weight)
        read = import_deepspeed().utils.safe_get_full_optimizer_state
        moments = {key: read(weight, key) for key in MOMENTS}
        return {"step": torch.tensor(float(shards[0]["step"])), **moments}

    def scaler_state(self) -> dict[str, Any]:
        if self.dtype != torch.float16:
            return {}
        scaler = self.forward.optimizer.loss_scaler
        return {key: getattr(scaler, key) for key in SCALER} if scaler.dynamic else {}

    def make_room_for_state(self) -> None:
        """The engine does that at its first update. This one has no rows, and changes no weight."""
        self.set_learning_rate(0.0)
        for batch in self.accumulating([self.objective.collate([])] * self.pieces):
            self.scale(self.forward(batch)).backward()
        self.forward.step()

    def restore(self, states: dict[Tensor, State], scaler: dict[str, Any]) -> None:
        self.make_room_for_state()
        for weight, state in states.items():
            self._find_the_moments(weight)
            for moment in MOMENTS:
                self._set_whole(weight, state[moment], moment)
        step = max((float(state["step"]) for state in states.values()), default=0)
        for shard in self._adamw_states():
            shard["step"].fill_(step)
        if scaler.keys() == self.scaler_state().keys():
            for key, value in scaler.items():
                setattr(self.forward.optimizer.loss_scaler, key, value)

    def details(self) -> dict[str, Any]:
        return super().details() | {
            "deepspeed": import_deepspeed().__version__,
            "zero_stage": int(self.forward.zero_optimization_stage()),
            "offload_optimizer": bool(self.forward.zero_cpu_offload()),
        }

    def _set_whole(self, weight: Tensor, value: Tensor, moment: str | None = None) -> None:
        """Set this rank's part of a weight's float32 copy, or of one of its moments."""
        utils = import_deepspeed().utils
        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if hasattr(weight, "ds_tensor"):  # stage 3 fails to cut a size that leaves a remainder
            size = weight.ds_tensor.numel()
            part = value.flatten()[self.rank * size :][:size]
            value = F.pad(part, (0, size - len(part)))
            set_weight = utils.safe_set_local_fp32_param
            set_moment = utils.safe_set_local_optimizer_state
        if moment:
            set_moment(weight, value, moment)
        else:
            set_weight(weight, value)

    def _find_the_moments(self, weight: Tensor) -> None:
        """Stages 1 and 2 note where the moments are after updating the first parameter group, when
        the other groups have none yet. Make them look again. There is no public way to ask."""
        fragment = getattr(weight, "_hp_mapping", None)
        if fragment and not fragment.optim_fragment:
            self.forward.optimizer._hp_optimizer_states_linked = False
            self.forward.optimizer._lazy_init_hp_params_optimizer_state()

    def _adamw_states(self) -> list[State]:
        return [state for state in self.forward.basic_optimizer.state.values() if state]
