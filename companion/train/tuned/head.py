"""A head that goes from hidden vectors to the loss, and never holds all the logits.

With a large vocabulary the logits are the largest tensor of a step, and the plain loss holds
three of that size. Here the tokens go through a few at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional as F

from companion.model.token_rows import matrix_of

# How many logits to hold: on a CPU what fits its cache, and on a GPU enough to keep it busy.
LOGITS_ON_A_CPU, LOGITS_ON_A_GPU = 2**19, 2**26
FEWEST_ROWS = 128  # with fewer, the time goes on reading the weight


class ChunkedHead(nn.Linear):
    """The loss is part of `forward`, because only there does ZeRO-3 gather the weight."""

    def forward(
        self,
        hidden: Float[Tensor, "... D"],
        targets: Int[Tensor, " N"] | None = None,
        summed: bool = True,
    ) -> Tensor:
        """With no targets, the logits. With them, the cross-entropy: its sum, or each token's."""
        weight = matrix_of(self)
        if targets is None:
            return F.linear(hidden, weight)
        if summed and torch.is_grad_enabled():
            return SummedLoss.apply(hidden, weight, targets)
        losses = EachLoss.apply(hidden, weight, targets)
        return losses.sum() if summed else losses


class SummedLoss(Function):
    """Every token counts alike in a sum, so a chunk's gradients can be taken while it is here."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        losses, ctx.grads = _through_head(
            hidden, weight.to(_precision(weight)), targets, ctx.needs_input_grad[:2]
        )
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # with no other owner, the weight's gradient need not be copied
        return *(part if part is None else part.mul_(grad) for part in grads), None


class EachLoss(Function):
    """How much each token counts is known only in the backward pass, which repeats the head."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.precision = _precision(weight)
        return _through_head(hidden, weight.to(ctx.precision), targets, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        return *_through_head(hidden, weight.to(ctx.precision), targets, wanted, grad)[1], None


def _through_head(
    hidden: Float[Tensor, "N D"],
    weight: Float[Tensor, "V D"],
    targets: Int[Tensor, " N"],
    wanted: tuple[bool, ...],
    counts: Float[Tensor, " N"] | None = None,
) -> tuple[Float[Tensor, " N"], tuple[Tensor | None, Tensor | None]]:
    """Each loss and, if wanted, the gradients of their weighted sum for `hidden` and `weight`."""
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    grad_hidden = torch.empty_like(hidden, dtype=torch.float32) if wanted[0] else None
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
    for rows in _chunks(len(hidden), weight):
        vectors, right = hidden[rows].to(weight.dtype), targets[rows, None]
        log_p = F.linear(vectors, weight).log_softmax(dim=1, dtype=torch.float32)
        of_right = log_p.gather(1, right)
        losses[rows] = -of_right[:, 0]
        if not any(wanted):
            continue
        # The gradient for the logits is the probabilities, less 1 at the right token.
        error = log_p.exp_().scatter_(1, right, of_right.expm1())
        error = (error if counts is None else error.mul_(counts[rows, None])).to(weight.dtype)
        if grad_hidden is not None:
            grad_hidden[rows] = error @ weight
        if grad_weight is not None and weight.dtype == torch.float32:
            grad_weight.addmm_(error.T, vectors)
        elif grad_weight is not None:
            grad_weight += error.T @ vectors
    return losses, (grad_hidden, grad_weight)


def rows_at_once(vocab_size: int, on_cpu: bool) -> int:
    return max(FEWEST_ROWS, (LOGITS_ON_A_CPU if on_cpu else LOGITS_ON_A_GPU) // vocab_size)


def _chunks(rows: int, weight: Tensor) -> Iterator[slice]:
    size = rows_at_once(len(weight), weight.is_cpu)
    return (slice(start, start + size) for start in range(0, rows, size))


def _precision(weight: Tensor) -> torch.dtype:
    """What a plain `nn.Linear` would multiply in, here."""
    kind = weight.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casting else weight.dtype
