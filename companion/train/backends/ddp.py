"""Several processes, each with a whole copy of the model."""

import gc
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from companion.device import collective_library, pick_dtype
from companion.errors import CompanionError
from companion.recipe import Recipe
from companion.train.backends.single import Single
from companion.train.objectives import Objective

MIXED_GPUS = (
    "Some of these GPUs would train in bfloat16 and some in float16, and their gradients cannot be "
    "mixed. Set dtype=float16."
)


def join_group(device: torch.device, dtype: torch.dtype) -> None:
    """Meet the other ranks, at the address that the launcher left in the environment."""
    if not dist.is_initialized():
        # The others wait while rank 0 saves.
        dist.init_process_group(collective_library(device), timeout=timedelta(minutes=30))
    in_float16 = torch.tensor([float(dtype == torch.float16)], device=device)
    dist.all_reduce(in_float16)
    if in_float16.item() not in (0, dist.get_world_size()):
        raise CompanionError(MIXED_GPUS)


def leave_group() -> None:
    """Call it after the last exchange with the other ranks.

    Libraries keep hold of the group, so gloo's threads outlive this: see `clean_exit`.
    """
    # Dropped wrappers go first. Were one the last to hold the group, it would wait for gloo's
    # threads without releasing the GIL, which one of them may need.
    gc.collect()
    dist.destroy_process_group()


class Group(Single):
    """What every backend of several processes has in common."""

    def __init__(self, objective: Objective, recipe: Recipe, device: torch.device) -> None:
        join_group(device, pick_dtype(recipe.dtype, device))
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        super().__init__(objective, recipe, device)

    def count(self, targets: int) -> Tensor:
        total = torch.full((), targets, device=self.device)
        dist.all_reduce(total)
        return total

    def sum(self, *values: float | Tensor) -> list[float]:
        totals = torch.tensor(super().sum(*values), dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def close(self) -> None:
        self.sum(0)  # wait for one another
        del self.wrapped
        leave_group()


class DDP(Group):
    """The copies stay equal, because the ranks average their gradients before each update."""

    name = "ddp"
    wrapped: DistributedDataParallel

    def _place(self) -> nn.Module:
        gpu = [self.device] if self.device.type == "cuda" else None
        return DistributedDataParallel(super()._place(), gpu, broadcast_buffers=False)

    def _accumulating(self, last: bool) -> AbstractContextManager:
        """Gradients cross between the ranks once, during the last micro-batch."""
        return nullcontext() if last else self.wrapped.no_sync()
