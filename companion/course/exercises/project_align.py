"""The stages of "Project: align a model with LoRA and DPO"."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._dpo_model import LARGE_LOGITS, small_llama
from companion.course.exercises.dpo import LOSS_MISTAKES, flawed_loss
from companion.course.exercises.lora import lets_the_gradient_through
from companion.course.exercises.reward_models import UNDERFLOW
from companion.data.batches import IGNORE

Ids = list[int]
Example = tuple[Ids, Ids]  # a prompt and a reply
Pair = tuple[Ids, Ids, Ids]  # a prompt, the chosen reply and the rejected one

# Stage 1: the adapter


class LoRA(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.layer, self.rank, self.alpha = layer.requires_grad_(False), rank, alpha
        self.A = nn.Parameter(torch.randn(rank, layer.in_features) / (3 * layer.in_features) ** 0.5)
        self.B = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return _flawed_adapter(Slips(), self, x)


def _layers() -> Iterator[Case]:
    for axes, alpha in [(Axes(B=2, T=5, D=12, F=7, r=3), 16), (Axes(B=3, T=4, D=6, F=9, r=2), 5)]:
        init = (nn.Linear(axes["D"], axes["F"], bias=False), axes["r"], alpha)
        yield Case("an adapter with random weights", {"x": axes.randn("B T D")}, axes, init)


def _flawed_adapter(slips: Slips, module: LoRA, x: Tensor) -> Tensor:
    frozen, narrow = module.layer(x), x @ module.A.T
    change = (narrow.relu() if "relu" in slips else narrow) @ module.B.T
    scale = module.alpha / module.rank
    others = {"no scale": 1, "alpha alone": module.alpha, "upside down": 1 / scale, "two": 2}
    others |= {"floored": module.alpha // module.rank, "subtracted": -scale}
    scale = next((others[slip] for slip in others if slip in slips), scale)
    if "all scaled" in slips:
        return scale * (frozen + change)
    return scale * change if "change alone" in slips else frozen + scale * change


def _starts_unchanged(module: nn.Module) -> str | None:
    shapes = {tuple(weight.shape): weight for weight in module.parameters()}
    A, B = shapes[3, 12], shapes[7, 3]  # the sizes of the first case
    if B.any():
        return (
            "Your `B` does not start at zero. It must, so that training starts from the model as "
            "it was. An `nn.Linear` starts at random until you zero it."
        )
    if not A.any():
        return (
            "Both matrices start at zero. The gradient of each is multiplied by the other, so "
            "they would stay there. Start `A` at random."
        )
    return None


adapter = Exercise(
    title="stage 1, the adapter",
    reference=LoRA,
    cases=_layers,
    flawed=_flawed_adapter,
    mistakes={
        "no scale": "You leave out the factor. Multiply the adapter's part by `alpha / rank`.",
        "alpha alone": "You multiply by `alpha`, and do not divide by `rank`.",
        "upside down": "You multiply by `rank / alpha`. It is `alpha / rank`.",
        "floored": "You divide with `//`, which rounds `alpha / rank` down. Use `/`.",
        "subtracted": "You subtract the adapter's part. Add it.",
        "two": "You always multiply by 2. Use `alpha / rank`.",
        "all scaled": "You scale the layer's own output too. Only the adapter's part is scaled.",
        "change alone": "You return only the adapter's part. Add it to the layer's output.",
        "relu": "You put a ReLU between `A` and `B`. There is nothing between them.",
    },
    properties=[lets_the_gradient_through],
    at_start=_starts_unchanged,
)

# Stage 2: adapters throughout a model


def _ranks() -> Iterator[Case]:
    yield Case("a Llama of two blocks", {"rank": 3, "alpha": 5})
    yield Case("another rank", {"rank": 2, "alpha": 7})


def _flawed_adapters(slips: Slips, model: nn.Module, rank: int, alpha: int) -> None:
    model = copy.deepcopy(model) if "not in place" in slips else model
    if not slips & {"not frozen", "layers frozen"}:
        model.requires_grad_(False)
    rank, alpha = (alpha, rank) if "swapped" in slips else (rank, alpha)
    for name, layer in list(model.named_modules()):
        is_wanted = name.endswith("_proj") or ("head too" in slips and name == "lm_head")
        is_skipped = "attention only" in slips and "self_attn" not in name
        if isinstance(layer, nn.Linear) and is_wanted and not is_skipped:
            wrapped = LoRA(layer, rank, 0.1 if "wrong formula" in slips else alpha)
            layer.requires_grad_("not frozen" in slips)
            if "bad start" in slips:
                nn.init.normal_(wrapped.B)
            if "dotted name" in slips:
                setattr(model, name, wrapped)
            elif "short name" in slips:
                setattr(model, name.rpartition(".")[2], wrapped)
            else:
                model.set_submodule(name, wrapped)
    if "all frozen" in slips:
        model.requires_grad_(False)


@torch.no_grad()
def _follows_the_formula(module: nn.Module, layer: nn.Linear, alpha: float) -> bool:
    """Give the adapter random weights. `A` has a column for each input, and `B` has fewer."""
    new = [weight for weight in module.parameters() if weight is not layer.weight]
    if len(new) != 2:
        return False
    B, A = sorted(new, key=lambda weight: weight.shape[-1] == layer.in_features)
    if (B.shape, A.shape) != ((layer.out_features, len(A)), (len(A), layer.in_features)):
        return False
    x = torch.randn(2, 3, layer.in_features)
    change = alpha / len(A) * x @ A.normal_().T @ B.normal_().T
    return torch.allclose(module(x), layer(x) + change, atol=1e-3)


def _what_was_adapted(answer: Callable[..., Any], rank: int, alpha: int) -> dict[str, Any]:
    model, tokens = small_llama(), torch.tensor([[3, 0, 7, 5]])
    layers = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear)}
    weights, logits = list(model.parameters()), model(tokens)
    answer(model, rank, alpha)
    now = {name: model.get_submodule(name) for name in layers}
    adapted = [name for name in layers if now[name] is not layers[name]]
    new = [weight for weight in model.parameters() if not any(weight is old for old in weights)]
    return {
        "layers with an adapter": len(adapted),
        "old tensors not frozen": sum(weight.requires_grad for weight in weights),
        "new numbers to train": sum(weight.numel() for weight in new if weight.requires_grad),
        "same logits at first": torch.allclose(model(tokens), logits, atol=1e-4),
        "formula holds": all(_follows_the_formula(now[n], layers[n], alpha) for n in adapted),
    }


adapters = Exercise(
    title="stage 2, adapters throughout the model",
    reference=lambda *args: _flawed_adapters(Slips(), *args),
    cases=_ranks,
    flawed=_flawed_adapters,
    mistakes={
        "not frozen": "The model's own weights are not frozen. Call `model.requires_grad_(False)` "
        "before you add the adapters.",
        "layers frozen": "You freeze the layers that get an adapter, but the embeddings, the norms "
        "and the head would still train. Freeze the whole model first.",
        "all frozen": "The adapters are frozen too, so nothing would train. Freeze the model "
        "before you add them, not after.",
        "head too": "The head gets an adapter too. Adapt only the layers whose names end in "
        "`_proj`.",
        "attention only": "Only attention gets adapters. The MLP's three layers need them too.",
        "not in place": "The model that you were given is unchanged. Work on it and not on a copy, "
        "and put each adapter into it with `model.set_submodule(name, adapter)`.",
        "dotted name": "`setattr` does not follow the dots in a name, so the blocks still use "
        "their old layers. Use `model.set_submodule(name, adapter)`.",
        "short name": "You attach the adapters to the model itself, so the blocks still use their "
        "old layers. Set each on its own parent, or give `model.set_submodule` its full name.",
        "swapped": "`rank` and `alpha` have changed places.",
        "wrong formula": "The adapters are in place, but do not compute the formula of stage 1. "
        "Pass that stage first, and give each adapter this `alpha`.",
        "bad start": "The model's logits change as soon as the adapters are in. `B` must start at "
        "zero: see stage 1.",
    },
    errors={
        r"(changed size|keys changed|mutated) during iteration|^RecursionError": "You change the "
        "model while you walk through it. Collect the layers first: `list(model.named_modules())`.",
    },
    observe=_what_was_adapted,
    gradients=False,
)

# Stage 3: the log-probability of a reply

PAIRS: list[Pair] = [
    ([5, 0, 7], [2, 0, 9], [4]),
    ([3], [8, 1], [6, 6, 0, 1]),
    ([9, 4, 4, 2], [0], [7, 1]),
    ([1, 6], [10, 3, 1], [2, 5]),
]
NO_GRADIENT = (
    "Your values are right, but no gradient reaches the model. Look for `no_grad`, `.detach()`, "
    "`.item()` or `torch.tensor(...)` on the way from its logits. `torch.stack` keeps gradients."
)


def _examples() -> Iterator[Case]:
    chosen, rejected = ([(pair[0], pair[side]) for pair in PAIRS] for side in (1, 2))
    yield Case("replies of different lengths", {"examples": chosen[:3], "logit_scale": 1})
    yield Case("four replies", {"examples": rejected, "logit_scale": 1})
    yield Case("one reply", {"examples": chosen[:1], "logit_scale": 1})
    large = {"examples": rejected, "logit_scale": 200}
    yield Case("a model with very large logits", large, diagnosis=LARGE_LOGITS)


def _last_terms(table: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each row's last target."""
    rows, last = torch.arange(len(targets)), (targets != IGNORE).cumsum(dim=1).argmax(dim=1)
    return table[rows, last, targets[rows, last].clamp(min=0)]


def _flawed_logps(slips: Slips, model: nn.Module, examples: list[Example]) -> Tensor:
    width, inputs, targets = max(len(p + r) for p, r in examples), [], []
    for prompt, reply in examples:
        ids = prompt + reply
        labels = ids if "prompt counted" in slips else [IGNORE] * len(prompt) + reply
        if "first lost" in slips:
            labels = [IGNORE] * (len(prompt) + 1) + reply[1:]
        if "one early" in slips:
            labels = [IGNORE] * (len(prompt) - 1) + ids[len(prompt) - 1 :]
        labels = [token or IGNORE for token in labels] if "token 0" in slips else labels
        gap = width - len(ids)
        filler = [0 if "padding counted" in slips else IGNORE] * gap
        inputs.append([0] * gap + ids if "left" in slips else ids + [0] * gap)
        targets.append(filler + labels if "left" in slips else labels + filler)
    logits, wanted = model(torch.tensor(inputs)), torch.tensor(targets)
    if "unshifted" not in slips:
        logits, wanted = logits[:, :-1], wanted[:, 1:]
    table = logits if "raw" in slips else logits.log_softmax(dim=-1)
    table = table.exp() if "probabilities" in slips else table
    totals = -F.nll_loss(table.mT, wanted, reduction="none").sum(dim=1)
    totals = totals / (wanted != IGNORE).sum(dim=1) if "averaged" in slips else totals
    totals = totals - _last_terms(table, wanted) if "last lost" in slips else totals
    totals = totals.sum() if "one number" in slips else totals
    return -totals if "negated" in slips else totals


def _logps(model: nn.Module, examples: list[Example]) -> Tensor:
    return _flawed_logps(Slips(), model, examples)


def _on_a_model(answer: Callable[..., Tensor], examples: list[Example], scale: float) -> Tensor:
    return answer(small_llama(boldness=scale), examples)


def _logps_have_gradients(answer: Callable[..., Tensor], case: Case) -> str | None:
    with torch.enable_grad():
        result = _on_a_model(answer, *case.args.values())
    return NO_GRADIENT if isinstance(result, Tensor) and not result.requires_grad else None


logps = Exercise(
    title="stage 3, the log-probability of a reply",
    reference=_logps,
    cases=_examples,
    flawed=_flawed_logps,
    mistakes={
        "unshifted": "You score each token with the logits at its own position. It is predicted "
        "from the position before: shift by one.",
        "averaged": "You average over the reply's tokens. Its probability is the product of "
        "theirs, so the logarithms are summed.",
        "negated": "You return the cross-entropy, which is minus the log-probability.",
        "prompt counted": "You count the prompt's tokens too. Sum over the reply's alone.",
        "first lost": "You miss the reply's first token. It is predicted at the prompt's last "
        "position, `len(prompt) - 1`.",
        "last lost": "You miss the reply's last token. The end token counts like any other.",
        "one early": "You count the prompt's last token as part of the reply.",
        "padding counted": "You count the padding, so a reply's score depends on the rest of its "
        "batch. Pad the targets with `IGNORE`.",
        "token 0": "You skip every token whose id is 0, and 0 is a real token. Mark the padding by "
        "its position, or with `IGNORE`.",
        "left": "You pad on the left, where the real tokens attend to the padding. Pad on the "
        "right.",
        "probabilities": "You add up probabilities. Add up their logarithms, from `log_softmax`.",
        "one number": "You add up the whole batch. Return one sum for each example.",
        "raw": "You add up raw logits. Apply `log_softmax` first.",
    },
    errors={
        r"index -100 is out of bounds": "`IGNORE` is no token, so it cannot be looked up. Look up "
        "any real id in its place, and mask the result.",
        r"index out of range in self": "The model is given an id that is no token, such as "
        "`IGNORE`. Pad the inputs with a real id, such as 0.",
        r"Expected target size": "`F.cross_entropy` wants the vocabulary on axis 1, and a target "
        "for each position. Transpose the logits to (B, V, T), or flatten B and T.",
        r"expected sequence of length": "A tensor's rows must have the same length. Pad them on "
        "the right.",
    },
    properties=[_logps_have_gradients],
    observe=_on_a_model,
    gradients=False,
)

# Stage 4: the loss


def _pairs() -> Iterator[Case]:
    both_ways = [PAIRS[0], (PAIRS[0][0], PAIRS[0][2], PAIRS[0][1])]
    for about, pairs, beta, scale, diagnosis in [
        ("three pairs", PAIRS[:3], 0.3, 1, ""),
        ("four pairs", PAIRS, 0.7, 1, ""),
        ("one pair", PAIRS[:1], 0.2, 1, ""),
        ("a pair that is very wrong", both_ways, 5000.0, 1, UNDERFLOW),
        ("models with very large logits", PAIRS, 0.01, 200, LARGE_LOGITS),
    ]:
        args = {"pairs": pairs, "beta": beta, "logit_scale": scale}
        yield Case(about, args, diagnosis=diagnosis, tolerance=1e-3)


def _flawed_dpo(
    slips: Slips, policy: nn.Module, reference: nn.Module, pairs: list[Pair], beta: float
) -> Tensor:
    reference = policy if "policy twice" in slips else reference
    if "interleaved" in slips:
        examples = [(pair[0], pair[side]) for pair in pairs for side in (1, 2)]
    else:
        examples = [(pair[0], pair[side]) for side in (1, 2) for pair in pairs]
    chosen, rejected = _flawed_logps(slips, policy, examples).chunk(2)
    with torch.no_grad():
        ref_chosen, ref_rejected = _flawed_logps(slips, reference, examples).chunk(2)
    return flawed_loss(slips, chosen, rejected, ref_chosen, ref_rejected, beta)


def _dpo(policy: nn.Module, reference: nn.Module, pairs: list[Pair], beta: float) -> Tensor:
    return _flawed_dpo(Slips(), policy, reference, pairs, beta)


def _on_two_models(
    answer: Callable[..., Tensor], pairs: list[Pair], beta: float, scale: float
) -> Tensor:
    return answer(small_llama(0, scale), small_llama(1, scale), pairs, beta)


def _trains_the_policy_alone(answer: Callable[..., Tensor], case: Case) -> str | None:
    policy, reference, ours = small_llama(0), small_llama(1), small_llama(0)
    with torch.enable_grad():
        result = answer(policy, reference, case.args["pairs"], case.args["beta"])
        if not isinstance(result, Tensor) or result.ndim:
            return None
        if result.requires_grad:
            result.backward()
        right = _dpo(ours, reference, case.args["pairs"], case.args["beta"])
        (wanted,) = torch.autograd.grad(right, ours.lm_head.weight)
    found = policy.lm_head.weight.grad
    if reference.lm_head.weight.grad is not None:
        return "Gradients flow into the reference, which never trains. Run it under `no_grad`."
    if not torch.allclose(result, right, rtol=1e-3):
        return None
    if found is None:
        return NO_GRADIENT
    if not torch.allclose(found, wanted, atol=1e-3):
        return (
            "Your loss is right, but its gradient is not. Both the chosen and the rejected "
            "replies need gradients under the policy: look for `.detach()` or `no_grad`."
        )
    return None


loss = Exercise(
    title="stage 4, the DPO loss",
    reference=_dpo,
    cases=_pairs,
    flawed=_flawed_dpo,
    mistakes=LOSS_MISTAKES
    | {
        "policy twice": "Your loss is ln 2 whatever the models, so the two sets of "
        "log-probabilities are the same. Take one from `policy` and one from `reference`.",
        "interleaved": "Your rows alternate between chosen and rejected, and you then cut them "
        "into a first and a second half. Put all the chosen first, or take every other row.",
        "averaged": "Your log-probabilities are means over the tokens, not sums: see stage 3.",
        "unshifted": "Your log-probabilities are not shifted by one position: see stage 3.",
        "first lost": "Your log-probabilities miss each reply's first token: see stage 3.",
    },
    properties=[_trains_the_policy_alone],
    observe=_on_two_models,
    gradients=False,
)

# Stage 5: the loop


def _batches() -> Iterator[Case]:
    for about, batches, beta in [
        ("three batches", [PAIRS[:2], PAIRS[1:], PAIRS[:1]], 0.3),
        ("two batches", [PAIRS[2:], PAIRS[1:3]], 0.6),
    ]:
        yield Case(about, {"batches": batches, "beta": beta}, tolerance=2e-3)
    yield Case(
        "no batches",
        {"batches": [], "beta": 0.3},
        diagnosis="With no batches, leave the policy as it is, and return an empty list.",
    )


def _flawed_align(
    slips: Slips,
    policy: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: list[list[Pair]],
    beta: float,
) -> list[float]:
    reference, losses = copy.deepcopy(policy), []
    beta = 0.1 if "fixed beta" in slips else beta
    for pairs in batches[:1] if "one batch" in slips else batches:
        value = _dpo(policy, policy if "moving reference" in slips else reference, pairs, beta)
        value.backward()
        if "cleared early" in slips:
            optimizer.zero_grad()
        optimizer.step()
        if "never cleared" not in slips:
            optimizer.zero_grad()
        value = _dpo(policy, reference, pairs, beta) if "noted late" in slips else value
        losses.append(value.item())
    return losses


def _after_training(answer: Callable[..., Any], batches: list[list[Pair]], beta: float) -> Any:
    policy = small_llama()
    _flawed_adapters(Slips(), policy, 2, 4)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    before = nn.utils.parameters_to_vector(trained).detach()
    losses = answer(policy, torch.optim.SGD(trained, lr=0.01), batches, beta)
    if not isinstance(losses, list | tuple):
        raise TypeError("align did not return a list")
    moved = (nn.utils.parameters_to_vector(trained) - before).norm().item()
    return {"losses": list(map(float, losses)), "distance that the adapters moved": moved}


def _returns_plain_numbers(answer: Callable[..., Any], case: Case) -> str | None:
    policy = small_llama()
    with torch.enable_grad():
        losses = answer(policy, torch.optim.SGD(policy.parameters(), 0.01), *case.args.values())
    if isinstance(losses, list | tuple) and any(getattr(x, "requires_grad", 0) for x in losses):
        return "Your losses are tensors, each still tied to its graph. Keep `loss.item()`."
    return None


loop = Exercise(
    title="stage 5, the training loop",
    reference=lambda *args: _flawed_align(Slips(), *args),
    cases=_batches,
    flawed=_flawed_align,
    mistakes={
        "moving reference": "Your reference moves with the policy, so the loss is ln 2 at every "
        "step. Take a `copy.deepcopy` of the policy once, before the loop.",
        "never cleared": "The gradients pile up from step to step. Call `optimizer.zero_grad()` "
        "once in each step.",
        "cleared early": "The policy never changes. Each step needs `loss.backward()` and then "
        "`optimizer.step()`, with no `zero_grad` between them. Train `policy`, not a copy of it.",
        "one batch": "You stop after the first batch. Is your `return` inside the loop?",
        "noted late": "You note each loss after the update. Note the one that you trained on, so "
        "that the first is ln 2.",
        "fixed beta": "You always use a beta of 0.1. Use the argument.",
    },
    errors={r"align did not return a list": "Return a list, with the loss of each batch."},
    properties=[_returns_plain_numbers],
    observe=_after_training,
    gradients=False,
)
