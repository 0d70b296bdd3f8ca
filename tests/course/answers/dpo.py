import torch
from torch.nn import functional as F

from companion.model.lora import adapters_off
from tests.course.marks import right, wrong


@right("best_policy")
def policy_from_the_top_reward(reference, rewards, beta):
    weights = reference * ((rewards - rewards.max()) / beta).exp()
    return weights / weights.sum()


@right("best_policy")
def policy_by_logsumexp(reference, rewards, beta):
    scores = torch.log(reference) + rewards / beta
    return (scores - scores.logsumexp(-1)).exp()


@wrong("best_policy", "overflows")
def policy_as_written(reference, rewards, beta):
    weights = reference * (rewards / beta).exp()
    return weights / weights.sum()


@wrong("best_policy", "do not sum to 1")
def policy_without_z(reference, rewards, beta):
    return reference * (rewards / beta).exp()


@wrong("best_policy", "add their logarithms")
def policy_without_a_log(reference, rewards, beta):
    return F.softmax(reference + rewards / beta, -1)


@wrong("best_policy", "multiply the rewards")
def policy_times_beta(reference, rewards, beta):
    return F.softmax(reference.log() + beta * rewards, -1)


def picked(logits, targets):
    return logits.log_softmax(-1).gather(2, targets.clamp(min=0).unsqueeze(2)).squeeze(2)


@right("reply_logp")
def logp_by_gather(logits, targets):
    return torch.where(targets == -100, 0, picked(logits, targets)).sum(-1)


@right("reply_logp")
def logp_row_by_row(logits, targets):
    rows = zip(logits, targets, strict=True)
    return torch.stack([-F.cross_entropy(x, y, reduction="sum") for x, y in rows])


@wrong("reply_logp", "are summed")
def logp_as_a_mean(logits, targets):
    return torch.stack([-F.cross_entropy(x, y) for x, y in zip(logits, targets, strict=True)])


@wrong("reply_logp", "the padding")
def logp_unmasked(logits, targets):
    return picked(logits, targets).sum(1)


@wrong("reply_logp", "already shifted")
def logp_shifted_again(logits, targets):
    return logp_by_gather(logits[:, :-1], targets[:, 1:])


@wrong("reply_logp", "cannot be looked up")
def logp_that_looks_up_ignore(logits, targets):
    return logits.log_softmax(-1).gather(2, targets[..., None])[..., 0].sum(1)


@wrong("reply_logp", "rounds to 0")
def logp_in_two_steps(logits, targets):
    table = logits.softmax(-1).log().gather(2, targets.clamp(min=0)[..., None])[..., 0]
    return table.masked_fill(targets == -100, 0).sum(1)


@wrong("reply_logp", "real token")
def logp_without_token_0(logits, targets):
    return (picked(logits, targets) * (targets > 0)).sum(1)


@wrong("reply_logp", "axis 1")
def logp_with_the_vocabulary_last(logits, targets):
    return -F.cross_entropy(logits, targets, reduction="none").sum(1)


@right("loss")
def loss_by_ratios(w, r, ref_w, ref_r, beta):
    return -F.logsigmoid(beta * ((w - r) - (ref_w - ref_r).detach())).mean()


@right("loss")
def loss_as_a_classifier(w, r, ref_w, ref_r, beta):
    lead = beta * (w - ref_w) - beta * (r - ref_r)
    return F.binary_cross_entropy_with_logits(lead, torch.ones_like(lead))


@wrong("loss", "leave the reference out")
def loss_without_a_reference(w, r, ref_w, ref_r, beta):
    return F.softplus(beta * (r - w)).mean()


@wrong("loss", "two minus signs")
def loss_without_brackets(w, r, ref_w, ref_r, beta):
    return -F.logsigmoid(beta * (w - ref_w - r - ref_r)).mean()


@wrong("loss", "inside the sigmoid")
def loss_with_beta_outside(w, r, ref_w, ref_r, beta):
    return -beta * F.logsigmoid(w - ref_w - r + ref_r).mean()


@wrong("loss", "is a difference")
def loss_that_divides_logs(w, r, ref_w, ref_r, beta):
    return -F.logsigmoid(beta * (w / ref_w - r / ref_r)).mean()


@wrong("loss", "rounds to 0")
def loss_as_printed(w, r, ref_w, ref_r, beta):
    return -(beta * (w - ref_w - r + ref_r)).sigmoid().log().mean()


@right("batch_loss")
def batch_half_by_half(policy, inputs, targets, beta):
    def sides():
        return [
            logp_by_gather(policy(x), y)
            for x, y in zip(inputs.chunk(2), targets.chunk(2), strict=True)
        ]

    with adapters_off(policy):
        before = sides()
    now = sides()
    return loss_by_ratios(*now, *before, beta), now[0]


@right("batch_loss")
def batch_by_gains(policy, inputs, targets, beta):
    now, n = logp_row_by_row(policy(inputs), targets), len(inputs) // 2
    with torch.no_grad(), adapters_off(policy):
        before = logp_row_by_row(policy(inputs), targets)
    gain = now - before
    return F.softplus(beta * (gain[n:] - gain[:n])).mean(), now[:n]


@wrong("batch_loss", "on in both passes")
def batch_with_the_same_logits(policy, inputs, targets, beta):
    logits = policy(inputs)
    now = logp_by_gather(logits, targets).chunk(2)
    with adapters_off(policy):
        before = logp_by_gather(logits, targets).chunk(2)
    return loss_by_ratios(*now, *before, beta), now[0]


@wrong("batch_loss", "every other row")
def batch_that_alternates(policy, inputs, targets, beta):
    now = logp_by_gather(policy(inputs), targets).view(-1, 2).T
    with adapters_off(policy):
        before = logp_by_gather(policy(inputs), targets).view(-1, 2).T
    return loss_by_ratios(*now, *before, beta), now[0]


@wrong("batch_loss", "No gradient")
def batch_without_gradients(policy, inputs, targets, beta):
    with torch.no_grad():
        return batch_by_gains(policy, inputs, targets, beta)


def both_passes(policy, inputs, targets, beta, logp, loss):
    now = logp(policy(inputs), targets).chunk(2)
    with adapters_off(policy):
        return loss(*now, *logp(policy(inputs), targets).chunk(2), beta), now[0]


@wrong("batch_loss", "F.logsigmoid")
def batch_with_sigmoid_then_log(policy, inputs, targets, beta):
    return both_passes(policy, inputs, targets, beta, logp_by_gather, loss_as_printed)


@wrong("batch_loss", "log_softmax")
def batch_with_softmax_then_log(policy, inputs, targets, beta):
    return both_passes(policy, inputs, targets, beta, logp_in_two_steps, loss_by_ratios)


@wrong("loss", "only the chosen")
def loss_with_beta_on_one_gain(chosen, rejected, ref_chosen, ref_rejected, beta):
    m = beta * (chosen - ref_chosen) - (rejected - ref_rejected)
    return F.softplus(-m).mean()


@wrong("batch_loss", "second result is the reference's")
def batch_that_returns_the_reference(policy, inputs, targets, beta):
    now = logp_by_gather(policy(inputs), targets).chunk(2)
    with torch.no_grad(), adapters_off(policy):
        before = logp_by_gather(policy(inputs), targets).chunk(2)
    return loss_by_ratios(*now, *before, beta), before[0]
