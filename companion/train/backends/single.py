"""One process on one device. The other backends change only what they must of this."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from companion.device import autocast, pick_dtype
from companion.inference.generate import evaluating
from companion.recipe import Recipe
from companion.train.backends.state import read_state, write_whole
from companion.train.objectives import Objective
from companion.train.optimizers import make_optimizers
from companion.train.starting_model import Model
from companion.train.tuned import tune
from companion.train.tuned.compiling import compile_blocks, compiles, uncompiled


class Single:
    name, rank, world_size = "single", 0, 1

    def __init__(self, objective: Objective, recipe: Recipe, device: torch.device) -> None:
        self.objective, self.recipe = objective, recipe
        self.device, self.dtype = device, pick_dtype(recipe.dtype, device)
        self.model = objective.model.train()
        self.model.model.activation_checkpointing = recipe.activation_checkpointing
        tune(self.model, recipe, device)
        if compiles(recipe, device):
            compile_blocks(self.model.model.layers, recipe.cuda_graphs)
        if device.type == "cuda" and recipe.tuned and self.dtype != torch.float32:
            torch.set_float32_matmul_precision("high")  # TF32 for what is left, such as Muon
        self.wrapped = self._place()
        self.weights = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        self.optimizers = make_optimizers(self.model, recipe)
        names = {id(weight): name for name, weight in self.weights.items()}
        self.names = [  # for each optimizer, the weights that it updates
            [names[id(weight)] for group in optimizer.param_groups for weight in group["params"]]
            for optimizer in self.optimizers
        ]
        # float16 rounds small gradients to zero. The scaler multiplies the loss to prevent that,
        # and skips any update in which the gradients overflow.
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        if recipe.cuda_graphs:  # a graph reuses its outputs' memory, so gradients need their own
            for weight in self.weights.values():
                weight.grad = torch.zeros_like(weight)

    def backward(self, batches: list[Any], targets: int | Tensor) -> Tensor:
        """Add up the gradients of this rank's micro-batches. Return its share of the mean loss."""
        total = torch.zeros((), device=self.device)
        for i, batch in enumerate(batches):
            if self.recipe.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with self._accumulating(last=i == len(batches) - 1):
                with autocast(self.device, self.dtype):
                    loss = self.wrapped(batch) / targets
                # Every engine takes the mean of the ranks' gradients, and we want their sum.
                self.scaler.scale(loss * self.world_size).backward()
            total += loss.detach()
        return total

    def update(self, lr: float) -> Tensor | float | None:
        """Clip, and update the weights. Return the gradient's norm, or None after an overflow."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = lr
        limit = self.recipe.grad_clip or float("inf")
        norm = self._whole(nn.utils.clip_grad_norm_(self.weights.values(), limit))
        # Only float16 has to look at the norm now. Otherwise a bad one ends the run anyway.
        if not (overflowed := self.scaler.is_enabled() and not norm.isfinite()):
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()
        self.model.zero_grad(set_to_none=not self.recipe.cuda_graphs)
        return None if overflowed else norm

    @contextmanager
    def validating(self) -> Iterator[None]:
        """No dropout, and nothing compiled."""
        with evaluating(self.model), uncompiled():
            yield

    @torch.no_grad()
    def evaluate(self, batches: list[Any]) -> float:
        """The mean loss over every rank's batches."""
        with autocast(self.device, self.dtype):
            loss = sum(self.objective.held_out_loss(batch).item() for batch in batches)
        loss, targets = self.sum(loss, sum(batch.count for batch in batches))
        return loss / targets

    def measurements(self, prefix: str = "") -> dict[str, float]:
        """The mean, over every rank, of what the objective has measured since the last call."""
        if not (names := self.objective.measures):
            return {}
        totals = self.sum(*self.objective.take_measurements())
        return {
            prefix + name: total / count
            for name, total, count in zip(names, totals[::2], totals[1::2], strict=True)
            if count
        }

    def count(self, targets: int) -> int | Tensor:
        """Added up over the ranks, and left on the device so that nothing waits for it."""
        return targets

    def sum(self, *values: float | Tensor) -> list[float]:
        """Each value, added up over the ranks. This waits for the device to finish its work."""
        return [float(value) for value in values]

    def whole_model(self) -> Model | None:
        """Every rank calls this, and rank 0 gets a plain model to save or to sample from."""
        return self.model if self.rank == 0 else None

    def save(self, folder: Path) -> None:
        """Save what the weights do not hold. Every rank calls this."""
        if self.rank == 0:
            states = [
                {i: state for i, name in enumerate(names) if (state := by.get(self.weights[name]))}
                for names, by in zip(self.names, (o.state for o in self.optimizers), strict=True)
            ]
            write_whole(folder, states, self.scaler.state_dict())

    def load(self, folder: Path) -> None:
        """Restore what `save` saved, on this backend or on any other."""
        saved, scaler = read_state(folder, self.names)
        for optimizer, names in zip(self.optimizers, self.names, strict=True):
            state: dict[int, Any] = {
                i: {key: self._share(value, name) for key, value in saved[name].items()}
                for i, name in enumerate(names)
                if name in saved
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if "scale" in scaler:
            self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    def details(self) -> dict[str, Any]:
        """What `env.json` should say beside the backend's name."""
        return {}

    def close(self) -> None:
        """Called when every rank has ended well."""

    def _place(self) -> nn.Module:
        """Put the model on the device, and return what a micro-batch is to be passed to."""
        return self.objective.to(self.device)

    def _accumulating(self, last: bool) -> AbstractContextManager:
        return nullcontext()

    def _whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor that may be spread over the ranks."""
        return tensor

    def _share(self, whole: Tensor, name: str) -> Tensor:
        """This rank's own copy of its part of some state that belongs to the weight `name`."""
        return whole.clone()
