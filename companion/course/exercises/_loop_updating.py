"""Mistakes in changing the weights: AdamW, clipping, and the order of a step."""

import torch
from torch import Tensor

from companion.course.exercise import Slips

BETA1, BETA2, EPS = 0.9, 0.95, 1e-8


def flawed_adamw(
    slips: Slips,
    weight: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: int,
    lr: float,
    decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = (BETA2, BETA1) if "betas swapped" in slips else (BETA1, BETA2)
    if "decay in the gradient" in slips:
        grad = grad + decay * weight
    if "shares swapped" in slips:
        m, v = (1 - beta1) * m + beta1 * grad, (1 - beta2) * v + beta2 * grad**2
    else:
        m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2

    power = 1 if "no power" in slips else step + 1 if "step from 0" in slips else step
    if "one beta" in slips:
        beta2 = beta1
    m_hat = m if "uncorrected" in slips else m / (1 - beta1**power)
    v_hat = v if slips & {"uncorrected", "v uncorrected"} else v / (1 - beta2**power)
    size = v_hat if "no root" in slips else v_hat.sqrt()
    if "eps inside" in slips:
        size = (size**2 + EPS).sqrt()
    elif "no eps" not in slips:
        size = size + EPS
    move = (lr if "uphill" in slips else -lr) * m_hat / size

    shrink = decay if "decay without lr" in slips else lr * decay
    if slips & {"no decay", "decay in the gradient"}:
        shrink = 0
    if "grows" in slips:
        shrink = -shrink
    moved = weight + move
    weight = moved - shrink * (moved if "decay last" in slips else weight)
    return (weight, m_hat, v_hat) if "keeps corrected" in slips else (weight, m, v)


ADAMW = {
    "uncorrected": "You use `m` and `v` as they are. They began at zero, so they are still too "
    "small. Divide each by `1 - beta**step`.",
    "keeps corrected": "You return the corrected averages, so the next step would correct them "
    "again. Give those other names, and return the plain `m` and `v`.",
    "decay in the gradient": "You add the decay to the gradient, where it is divided by √v with "
    "the rest. That is Adam with an L2 penalty. AdamW shrinks the weight directly.",
    "no decay": "The weight does not decay. Take away `lr * decay * weight` as well.",
    "decay without lr": "Your decay is not multiplied by `lr`, so it would wipe the weights out in "
    "a few dozen steps.",
    "no root": "You divide by `v`, an average of squares. Its square root is the gradient's size.",
    "decay last": "You shrink the weight after moving it, which shrinks the move too. It is close, "
    "but to match PyTorch take the decay from the old weight.",
    "v uncorrected": "You correct `m` but not `v`. Both began at zero.",
    "no power": "Your correction is `1 - beta` at every step. It should fade: `1 - beta**step`.",
    "step from 0": "You add 1 to `step`, which already counts from 1.",
    "betas swapped": "The betas have changed places. `BETA1` is for `m`, and `BETA2` for `v`.",
    "shares swapped": "Your averages are mostly the new gradient. The old average gets the share "
    "`beta`, and the new value `1 - beta`.",
    "uphill": "You add the step. The gradient points to a higher loss, so subtract it.",
    "grows": "Your decay makes the weight grow. Subtract `lr * decay * weight`.",
    "one beta": "You correct `v` with `BETA1`. Each average is corrected with its own beta: "
    "divide `v` by `1 - BETA2**step`.",
    "eps inside": "`EPS` is under your square root, where it counts as 0.0001 and drowns small "
    "gradients. Add it after taking the root.",
    "no eps": "A weight whose gradient has always been zero gets 0 / 0. Add `EPS` to the root.",
}


def flawed_clip(slips: Slips, grads: list[Tensor], limit: float) -> list[Tensor]:
    if "clamp" in slips:
        return [grad.clamp(-limit, limit) for grad in grads]
    norms = torch.stack([grad.norm() for grad in grads])
    if "sum first" in slips:
        norms = torch.stack([grad.sum().abs() for grad in grads])
    norm = norms.sum() if "sum of norms" in slips else norms.norm()
    if "no root" in slips:
        norm = norm**2
    clipped = []
    for grad in grads:
        norm = grad.norm() if "each alone" in slips else norm
        factor = norm / limit if "upside down" in slips else limit / norm
        if "to length 1" in slips:
            factor = factor / limit
        clipped.append(grad * factor if norm > limit or "always" in slips else grad)
    return clipped


CLIP = {
    "each alone": "You clip each tensor by its own norm, which changes their proportions and so "
    "the direction. Find one norm for them all, and scale them all alike.",
    "always": "You also stretch a gradient that is within the limit. Leave such a one as it is.",
    "clamp": "You cut each number off at the limit, which changes the direction. Multiply all of "
    "them by one factor.",
    "sum of norms": "You add the tensors' norms. Add their squares, and then take the root.",
    "no root": "Your norm is the sum of squares. Take its square root.",
    "sum first": "You add up a tensor's numbers before squaring, so opposite signs cancel. Square "
    "each number first: `grad.square().sum()`.",
    "to length 1": "You scale a long gradient to length 1. Its length should be `limit`.",
    "upside down": "Your factor makes a long gradient longer. It should be `limit / norm`.",
}

TRAIN = {
    "never cleared": "You never clear the gradients, and `backward` adds to them, so each step "
    "also repeats the ones before. Call `model.zero_grad()` once in each step.",
    "from 0": "You ask for the batches of step 0. Steps count from 1: `range(1, steps + 1)`.",
    "averages lost": "`m` and `v` are zero again at every step. Make them once, before the loop, "
    "and store the new ones that `adamw` returns.",
    "not written": "The model's weights never change. `adamw` returns a new tensor: put it in "
    "`weight.data`.",
    "not clipped": "The update uses the gradient unclipped. Give `adamw` the tensors that `clip` "
    "returns.",
    "all decay": "Every weight decays. Give a decay of 0 to those with only one axis.",
    "no decay": "No weight decays. Give the matrices a decay of 0.1.",
    "one short": "You stop one step early. The last step is number `steps`.",
    "each alone": "You clip each tensor alone. Call `clip` once, on the list of all the gradients.",
    "adam from 0": "You give `adamw` a step of 0, so its correction divides by zero. Count from 1.",
    "last step": "You give `adamw` the total, `steps`, every time. Its correction needs the number "
    "of the current step.",
    "one list": "`m` and `v` are two names for one list, so each overwrites the other. Make two.",
}

STEP = {
    "never cleared": "You never clear the gradients, and `backward` adds to them, so each step "
    "also repeats the ones before. Call `optimizer.zero_grad()`.",
    "rate not set": "The optimizer keeps its old rate. It reads `group['lr']` for each group in "
    "`optimizer.param_groups`, and nothing else.",
    "not clipped": "The update uses the gradient unclipped. Clip all of `model.parameters()` to 1, "
    "after `accumulate` and before `optimizer.step()`.",
    "first group": "You set the rate of the first group only. Set it in every group.",
    "rate late": "You set the rate after the update, so each step uses the rate of the one before.",
    "no update": "The weights never move. Call `optimizer.step()`, and do not clear the gradients "
    "between `accumulate` and that call.",
    "clipped to lr": "You clip the gradient to a norm of `lr`. The limit is 1, whatever the rate.",
    "clamped": "`clip_grad_value_` cuts off each number alone. Use `clip_grad_norm_`.",
}
