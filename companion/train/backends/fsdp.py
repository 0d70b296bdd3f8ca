"""PyTorch's FSDP2: each rank keeps some rows of every weight, its gradient and its state."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from companion.model.parts import blocks_of
from companion.train.backends import Backend
from companion.train.backends.ddp import join_group
from companion.train.backends.state import Outline
from companion.train.objectives.next_token import NextToken


class FSDP(Backend):
    """A block's weights are gathered just before it runs, and dropped again just after."""

    name = "fsdp"

    def wrap(self, objective: NextToken) -> nn.Module:
        self.rank, self.world_size = join_group(self.device, self.dtype)
        self.outline = Outline(self.model, self.rank)
        self.mesh = init_device_mesh(self.device.type, (self.world_size,))
        # The shards stay in float32. So do the inputs, or RoPE's angles would be rounded.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        # The objective comes last, and takes what is left: the embeddings, a norm and the head.
        for part in (*blocks_of(self.model).values(), objective):
            fully_shard(part, mesh=self.mesh, mp_policy=precision, reshard_after_forward=True)
        return objective

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def share(self, whole: Tensor) -> Tensor:
        if whole.ndim == 0:  # a count of steps
            return whole.clone()
        return distribute_tensor(whole, self.mesh, [Shard(0)], src_data_rank=None).clone()

    def whole_model(self) -> Any:
        return self.outline.filled(self.weights, lambda weight: self.whole(weight.detach()))
