import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("adapter")
class TwoLayers(nn.Module):
    def __init__(self, base, r, alpha):
        super().__init__()
        self.base, self.factor = base, alpha / r
        self.down = nn.Linear(base.in_features, r, bias=False)
        self.up = nn.Linear(r, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.factor


@right("adapter")
class OneMatrix(nn.Module):
    def __init__(self, layer, rank, alpha):
        super().__init__()
        self.W, self.alpha = layer.weight, alpha
        self.W.requires_grad = False
        self.A = nn.Parameter(0.05 * torch.randn(rank, self.W.shape[1]))
        self.B = nn.Parameter(torch.zeros(len(self.W), rank))

    def forward(self, x):
        return F.linear(x, self.W + self.alpha / len(self.A) * self.B @ self.A)


@wrong("adapter", "leave out the factor")
class Unscaled(TwoLayers):
    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@wrong("adapter", "does not start at zero")
class RandomB(TwoLayers):
    def __init__(self, *args):
        super().__init__(*args)
        self.up.reset_parameters()


@wrong("adapter", "Both matrices")
class TwoZeros(TwoLayers):
    def __init__(self, *args):
        super().__init__(*args)
        nn.init.zeros_(self.down.weight)


def wrap(model, rank, alpha, kind=TwoLayers, skip="lm_head"):
    for name, child in model.named_children():
        if not isinstance(child, nn.Linear):
            wrap(child, rank, alpha, kind, skip)
        elif name != skip:
            setattr(model, name, kind(child, rank, alpha))


@right("adapters")
def adapters_by_recursion(model, rank, alpha):
    for weight in model.parameters():
        weight.requires_grad = False
    wrap(model, rank, alpha)


@right("adapters")
def adapters_block_by_block(model, rank, alpha):
    for block in model.requires_grad_(False).model.layers:
        wrap(block, rank, alpha, OneMatrix)
    return model


@wrong("adapters", "are not frozen")
def adapters_on_a_live_model(model, rank, alpha):
    wrap(model, rank, alpha)


@wrong("adapters", "the embeddings")
def adapters_that_freeze_their_own(model, rank, alpha):
    wrap(model, rank, alpha, OneMatrix)


@wrong("adapters", "frozen too")
def adapters_frozen_last(model, rank, alpha):
    wrap(model, rank, alpha)
    model.requires_grad_(False)


@wrong("adapters", "The head")
def adapters_everywhere(model, rank, alpha):
    wrap(model.requires_grad_(False), rank, alpha, skip="")


@wrong("adapters", "stage 1")
def adapters_of_a_wrong_kind(model, rank, alpha):
    wrap(model.requires_grad_(False), rank, alpha, Unscaled)


@wrong("adapters", "follow the dots")
def adapters_by_setattr(model, rank, alpha):
    for name, layer in list(model.requires_grad_(False).named_modules()):
        if name.endswith("_proj"):
            setattr(model, name, TwoLayers(layer, rank, alpha))


def token_scores(model, prompt, reply, shift=1, log=lambda x: x.log_softmax(-1)):
    table = log(model(torch.tensor([prompt + reply]))[0])
    return torch.stack([table[len(prompt) + i - shift, token] for i, token in enumerate(reply)])


@right("logps")
def logps_one_by_one(model, examples):
    return torch.stack([token_scores(model, *example).sum() for example in examples])


def in_a_batch(model, examples, mask):
    rows = [torch.tensor(prompt + reply) for prompt, reply in examples]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    scores = model(ids)[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    starts = torch.tensor([[len(prompt)] for prompt, _ in examples])
    ends, places = torch.tensor([[len(row)] for row in rows]), torch.arange(1, ids.shape[1])
    return (scores * ((places >= starts) & mask(ids[:, 1:], places < ends))).sum(1)


@right("logps")
def logps_by_position(model, examples):
    return in_a_batch(model, examples, lambda ids, real: real)


@wrong("logps", "0 is a real token")
def logps_that_mask_by_id(model, examples):
    return in_a_batch(model, examples, lambda ids, real: ids != 0)


@wrong("logps", "count the padding")
def logps_with_padding(model, examples):
    return in_a_batch(model, examples, lambda ids, real: True)


@wrong("logps", "shift by one")
def logps_unshifted(model, examples):
    return torch.stack([token_scores(model, *example, shift=0).sum() for example in examples])


@wrong("logps", "rounds to 0")
def logps_in_two_steps(model, examples):
    scores = [token_scores(model, *e, log=lambda x: x.softmax(-1).log()) for e in examples]
    return torch.stack([each.sum() for each in scores])


@wrong("logps", "no gradient")
def logps_as_numbers(model, examples):
    return torch.tensor([token_scores(model, *example).sum().item() for example in examples])


def leads(policy, reference, pairs, frozen=True):
    def gap(model):
        chosen = logps_by_position(model, [(p, c) for p, c, _ in pairs])
        return chosen - logps_by_position(model, [(p, r) for p, _, r in pairs])

    with torch.set_grad_enabled(not frozen):
        before = gap(reference)
    return gap(policy) - before


@right("loss")
def loss_by_gaps(policy, reference, pairs, beta):
    return F.softplus(-beta * leads(policy, reference, pairs)).mean()


@right("loss")
def loss_pair_by_pair(policy, reference, pairs, beta):
    return -sum(F.logsigmoid(beta * leads(policy, reference, [p]))[0] for p in pairs) / len(pairs)


@wrong("loss", "rounds to 0")
def loss_as_printed(policy, reference, pairs, beta):
    return -(beta * leads(policy, reference, pairs)).sigmoid().log().mean()


@wrong("loss", "log_softmax")
def loss_with_softmax_then_log(policy, reference, pairs, beta):
    def gap(model):
        chosen, rejected = (
            logps_in_two_steps(model, [(p[0], p[i]) for p in pairs]) for i in (1, 2)
        )
        return chosen - rejected

    return -F.logsigmoid(beta * (gap(policy) - gap(reference).detach())).mean()


@wrong("loss", "into the reference")
def loss_with_a_live_reference(policy, reference, pairs, beta):
    return -F.logsigmoid(beta * leads(policy, reference, pairs, frozen=False)).mean()


@wrong("loss", "never use beta")
def loss_without_beta(policy, reference, pairs, beta):
    return -F.logsigmoid(leads(policy, reference, pairs)).mean()


def steps(policy, reference, optimizer, batches, beta, clear=True):
    for pairs in batches:
        if clear:
            optimizer.zero_grad()
        loss = loss_by_gaps(policy, reference, pairs, beta)
        loss.backward()
        optimizer.step()
        yield loss


@right("loop")
def loop_with_a_copy(policy, optimizer, batches, beta):
    return [x.item() for x in steps(policy, copy.deepcopy(policy), optimizer, batches, beta)]


@right("loop")
def loop_with_the_reference_scored_first(policy, optimizer, batches, beta):
    def gap(pairs):
        both = logps_one_by_one(policy, [(p[0], reply) for p in pairs for reply in p[1:]])
        return both[::2] - both[1::2]

    with torch.no_grad():
        before, losses = [gap(pairs) for pairs in batches], []
    for pairs, old in zip(batches, before, strict=True):
        loss = -F.logsigmoid(beta * (gap(pairs) - old)).mean()
        loss.backward()
        optimizer.step()
        policy.zero_grad()
        losses.append(loss.item())
    return losses


@wrong("loop", "moves with the policy")
def loop_without_a_copy(policy, optimizer, batches, beta):
    return [x.item() for x in steps(policy, policy, optimizer, batches, beta)]


@wrong("loop", "pile up")
def loop_that_never_clears(policy, optimizer, batches, beta):
    return [x.item() for x in steps(policy, copy.deepcopy(policy), optimizer, batches, beta, False)]


@wrong("loop", "never changes")
def loop_on_the_copy(policy, optimizer, batches, beta):
    return [x.item() for x in steps(copy.deepcopy(policy), policy, optimizer, batches, beta)]


@wrong("loop", "loss.item()")
def loop_that_keeps_tensors(policy, optimizer, batches, beta):
    return list(steps(policy, copy.deepcopy(policy), optimizer, batches, beta))


@wrong("adapters", "to the model itself")
def adapters_on_the_root(model, rank, alpha):
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name.endswith("_proj") and isinstance(child, nn.Linear):
                setattr(model, name, TwoLayers(child, rank, alpha))


@wrong("adapter", "`no_grad`")
class FrozenByNoGrad(TwoLayers):
    def forward(self, x):
        with torch.no_grad():
            y = self.base(x)
        return y + self.up(self.down(x)) * self.factor
