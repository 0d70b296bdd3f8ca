import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong

IGNORE = -100
BETA1, BETA2, EPS = 0.9, 0.95, 1e-8


@right("summed_loss")
def summed(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum()


@right("summed_loss")
def by_logsumexp(logits, targets):
    picked = logits.gather(2, targets.clamp(min=0).unsqueeze(2)).squeeze(2)
    return ((logits.logsumexp(2) - picked) * (targets != IGNORE)).sum()


@wrong("summed_loss", "You return the mean")
def default_reduction(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@wrong("summed_loss", "`IGNORE` is not an id")
def looks_up_padding(logits, targets):
    return -logits.log_softmax(-1).gather(-1, targets[..., None]).sum()


@wrong("summed_loss", "Padding adds", "minus sign")
def clamps_and_forgets(logits, targets):
    return logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None]).sum()


@wrong("summed_loss", "softmax twice")
def gives_chances(logits, targets):
    return summed(logits.softmax(-1), targets)


@wrong("summed_loss", "`softmax(...).log()`")
def log_of_softmax(logits, targets):
    return F.nll_loss(logits.softmax(-1).log().transpose(1, 2), targets, reduction="sum")


@wrong("summed_loss", "`softmax(...).log()`")
def picks_and_then_takes_the_log(logits, targets):
    real = targets != IGNORE
    return -logits[real].softmax(-1).gather(1, targets[real][:, None]).log().sum()


@wrong("summed_loss", "id is 0")
def positive_targets(logits, targets):
    return F.cross_entropy(logits[targets > 0], targets[targets > 0], reduction="sum")


@wrong("summed_loss", "as many axes")
def flat_index(logits, targets):
    real = targets != IGNORE
    return -logits[real].log_softmax(-1).gather(1, targets[real]).sum()


@right("accumulate")
def accumulate(model, batches):
    n = sum((batch.targets != IGNORE).sum() for batch in batches)
    shares = []
    for batch in batches:
        shares.append(summed(model(batch.inputs), batch.targets) / n)
        shares[-1].backward()
    return sum(shares)


@right("accumulate")
def divides_the_gradients(model, batches):
    total = count = 0
    for batch in batches:
        loss = summed(model(batch.inputs), batch.targets)
        loss.backward()
        total, count = total + loss.item(), count + batch.count
    for weight in model.parameters():
        weight.grad /= count
    return total / count


@wrong("accumulate", "average the micro-batches' means")
def usual_recipe(model, batches):
    total = 0
    for batch in batches:
        loss = default_reduction(model(batch.inputs), batch.targets) / len(batches)
        loss.backward()
        total += loss.item()
    return total


@wrong("accumulate", "no memory is saved")
def one_backward(model, batches):
    loss = sum(summed(model(b.inputs), b.targets) for b in batches) / sum(b.count for b in batches)
    loss.backward()
    return loss.item()


@wrong("accumulate", "saw the plain sum")
def divides_only_the_report(model, batches):
    total = 0
    for batch in batches:
        loss = summed(model(batch.inputs), batch.targets)
        loss.backward()
        total += loss.item()
    return total / sum(batch.count for batch in batches)


@wrong("accumulate", "inside the loop")
def tidy(model, batches):
    total, count = 0, sum(batch.count for batch in batches)
    for batch in batches:
        model.zero_grad()
        loss = summed(model(batch.inputs), batch.targets) / count
        loss.backward()
        total += loss.item()
    return total


@right("adamw")
def by_pytorch(weight, grad, m, v, step, lr, decay):
    weight.grad = grad
    optimizer = torch.optim.AdamW([weight], lr, (BETA1, BETA2), EPS, decay)
    optimizer.state[weight] = {"step": torch.tensor(step - 1.0), "exp_avg": m, "exp_avg_sq": v}
    optimizer.step()
    return weight, m, v


def averages(grad, m, v):
    return m.lerp(grad, 1 - BETA1), v.lerp(grad * grad, 1 - BETA2)


@right("adamw")
def shrinks_first(weight, grad, m, v, step, lr, decay):
    m, v = averages(grad, m, v)
    size = v.sqrt() / math.sqrt(1 - BETA2**step) + EPS
    return [weight * (1 - lr * decay) - lr / (1 - BETA1**step) * m / size, m, v]


@wrong("adamw", "still too small")
def no_correction(weight, grad, m, v, step, lr, decay):
    m, v = averages(grad, m, v)
    return weight - lr * (m / (v.sqrt() + EPS) + decay * weight), m, v


@wrong("adamw", "L2 penalty")
def plain_adam(weight, grad, m, v, step, lr, decay):
    return shrinks_first(weight, grad + decay * weight, m, v, step, lr, 0)


@wrong("adamw", "correct them again")
def reuses_the_names(weight, grad, m, v, step, lr, decay):
    m, v = averages(grad, m, v)
    m, v = m / (1 - BETA1**step), v / (1 - BETA2**step)
    return weight - lr * (m / (v.sqrt() + EPS) + decay * weight), m, v


@wrong("adamw", "under your square root")
def like_rmsnorm(weight, grad, m, v, step, lr, decay):
    m, v = averages(grad, m, v)
    move = m / (1 - BETA1**step) * torch.rsqrt(v / (1 - BETA2**step) + EPS)
    return weight - lr * (move + decay * weight), m, v


@right("clip")
def pytorchs_clip(grads, limit):
    weights = [torch.zeros_like(grad) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    nn.utils.clip_grad_norm_(weights, limit)
    return [weight.grad for weight in weights]


@right("clip")
def one_long_vector(grads, limit):
    norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
    return [grad * limit / max(norm, limit) for grad in grads]


@wrong("clip", "by its own norm")
def one_by_one(grads, limit):
    return [grad * min(1, limit / grad.norm()) for grad in grads]


@wrong("clip", "cut each number off")
def clamps(grads, limit):
    return [grad.clip(-limit, limit) for grad in grads]


@wrong("clip", "also stretch")
def normalises(grads, limit):
    norm = sum(grad.square().sum() for grad in grads).sqrt()
    return [grad * limit / norm for grad in grads]


def set_rate(optimizer, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr


@right("step")
def clears_first(model, optimizer, batches, lr):
    set_rate(optimizer, lr)
    model.zero_grad(set_to_none=False)
    loss = accumulate(model, batches)
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
    optimizer.step()
    return loss


@right("step")
def with_its_own_clip(model, optimizer, batches, lr):
    loss = divides_the_gradients(model, batches)
    weights = list(model.parameters())
    for weight, grad in zip(weights, one_long_vector([w.grad for w in weights], 1), strict=True):
        weight.grad = grad
    set_rate(optimizer, lr)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@wrong("step", "never clear", "keeps its old rate")
def sets_an_attribute(model, optimizer, batches, lr):
    optimizer.lr = lr
    loss = accumulate(model, batches)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return loss


@wrong("step", "unclipped")
def clips_too_soon(model, optimizer, batches, lr):
    set_rate(optimizer, lr)
    optimizer.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    loss = accumulate(model, batches)
    optimizer.step()
    return loss


@wrong("step", "never move")
def clears_too_soon(model, optimizer, batches, lr):
    set_rate(optimizer, lr)
    loss = accumulate(model, batches)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.zero_grad()
    optimizer.step()
    return loss


@right("train")
def state_in_a_dictionary(model, batches_for, rate_for, steps):
    state = {w: (torch.zeros_like(w), torch.zeros_like(w)) for w in model.parameters()}
    losses = []
    for done in range(steps):
        model.zero_grad()
        losses.append(accumulate(model, batches_for(done + 1)))
        with torch.no_grad():
            for w, g in zip(state, one_long_vector([w.grad for w in state], 1), strict=True):
                settings = done + 1, rate_for(done + 1), 0.1 * (w.dim() > 1)
                new, *state[w] = shrinks_first(w, g, *state[w], *settings)
                w.copy_(new)
    return losses


def optimizer_for(model, vectors=0.0):
    decays = [(w, 0.1 if w.ndim == 2 else vectors) for w in model.parameters()]
    groups = [{"params": [w], "weight_decay": decay} for w, decay in decays]
    return torch.optim.AdamW(groups, betas=(BETA1, BETA2))


@right("train")
def with_an_optimizer(model, batches_for, rate_for, steps, vectors=0.0):
    adam = optimizer_for(model, vectors)
    return [clears_first(model, adam, batches_for(s), rate_for(s)) for s in range(1, steps + 1)]


@wrong("train", "Every weight decays")
def one_decay(model, batches_for, rate_for, steps):
    return with_an_optimizer(model, batches_for, rate_for, steps, vectors=0.1)


@wrong("train", "step 0")
def plain_range(model, batches_for, rate_for, steps):
    adam = optimizer_for(model)
    return [clears_first(model, adam, batches_for(s), rate_for(s)) for s in range(steps)]


@wrong("train", "never clear", "zero again")
def rebinds_the_averages(model, batches_for, rate_for, steps):
    weights, losses = list(model.parameters()), []
    zeros = [torch.zeros_like(w) for w in weights]
    for s in range(1, steps + 1):
        losses.append(accumulate(model, batches_for(s)))
        grads = one_long_vector([w.grad for w in weights], 1)
        for w, g, m, v in zip(weights, grads, zeros, zeros, strict=True):
            w.data, m, v = shrinks_first(w.data, g, m, v, s, rate_for(s), 0.1 * (w.ndim == 2))
    return losses


@wrong("train", "Work on `weight.data`")
def copies_under_autograd(model, batches_for, rate_for, steps):
    accumulate(model, batches_for(1))
    for w in model.parameters():
        w.copy_(shrinks_first(w, w.grad, 0 * w, 0 * w, 1, rate_for(1), 0.1)[0])


@wrong("summed_loss", "broadcast")
def keeps_the_last_axis(logits, targets):
    k = targets != IGNORE
    z, y = logits[k], targets[k]
    return (z.logsumexp(-1) - z.gather(-1, y[:, None])).sum()


@wrong("accumulate", "twice")
def divides_again(model, batches):
    total, n = 0, sum(b.count for b in batches)
    for b in batches:
        loss = summed(model(b.inputs), b.targets) / n
        loss.backward()
        total += loss.item()
    return total / n


@wrong("adamw", "grow")
def decays_upwards(weight, grad, m, v, step, lr, decay):
    m, v = m.lerp(grad, 1 - BETA1), v.lerp(grad * grad, 1 - BETA2)
    return (
        weight
        - lr * (m / (1 - BETA1**step)) / ((v / (1 - BETA2**step)).sqrt() + EPS)
        + lr * decay * weight,
        m,
        v,
    )


@wrong("adamw", "its own beta")
def corrects_both_alike(weight, grad, m, v, step, lr, decay):
    m, v = m.lerp(grad, 1 - BETA1), v.lerp(grad * grad, 1 - BETA2)
    return (
        weight
        - lr * ((m / (1 - BETA1**step)) / ((v / (1 - BETA1**step)).sqrt() + EPS) + decay * weight),
        m,
        v,
    )


@wrong("clip", "before squaring")
def squares_the_sum(grads, limit):
    n = sum(g.sum() ** 2 for g in grads).sqrt()
    return [g * limit / n for g in grads] if n > limit else grads


@wrong("train", "current step")
def passes_the_total(model, batches_for, rate_for, steps):
    ws = list(model.parameters())
    out = []
    m, v = [torch.zeros_like(w) for w in ws], [torch.zeros_like(w) for w in ws]
    for s in range(1, steps + 1):
        out.append(accumulate(model, batches_for(s)))
        gs = one_long_vector([w.grad for w in ws], 1)
        for i, w in enumerate(ws):
            w.data, m[i], v[i] = shrinks_first(
                w.data, gs[i], m[i], v[i], steps, rate_for(s), 0.1 * (w.ndim == 2)
            )
        model.zero_grad()
    return out


@wrong("step", "norm of `lr`")
def clips_to_the_rate(model, optimizer, batches, lr):
    for g in optimizer.param_groups:
        g["lr"] = lr
    loss = accumulate(model, batches)
    nn.utils.clip_grad_norm_(model.parameters(), lr)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@wrong("accumulate", "every cell")
def accumulate_counts_padding(model, batches):
    count, sums = sum(b.targets.numel() for b in batches), []
    for b in batches:
        loss = summed(model(b.inputs), b.targets)
        (loss / count).backward()
        sums.append(loss.item())
    return sum(sums) / count


@wrong("accumulate", "return the summed loss")
def accumulate_returns_the_sum(model, batches):
    count, sums = sum(b.count for b in batches), []
    for b in batches:
        loss = summed(model(b.inputs), b.targets)
        (loss / count).backward()
        sums.append(loss.item())
    return sum(sums)
