"""The exercises of "DPO"."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._dpo_model import LARGE_LOGITS, small_llama
from companion.course.exercises.reward_models import PAIR_MISTAKES, UNDERFLOW, flawed_pair_loss
from companion.data.batches import IGNORE
from companion.model.lora import adapters, adapters_off, add_lora


def _choices() -> Iterator[Case]:
    def case(about: str, replies: int, beta: float, diagnosis: str = "") -> Case:
        args = {"reference": torch.randn(replies).softmax(0), "rewards": torch.randn(replies)}
        return Case(about, args | {"beta": beta}, diagnosis=diagnosis)

    yield case("five replies", 5, 0.7)
    yield case("a large beta", 4, 2.5)
    overflow = "With a small beta, `exp` overflows. Add logarithms, and let `softmax` do the rest."
    yield case("a very small beta", 6, 0.001, overflow)


def _flawed_policy(slips: Slips, reference: Tensor, rewards: Tensor, beta: float) -> Tensor:
    start = reference if "no log" in slips else reference.log()
    start = 0 * start if "no reference" in slips else start
    start = start / beta if "all divided" in slips else start
    tilt = rewards * beta if "times beta" in slips else rewards / beta
    scores = start + (rewards if "no beta" in slips else tilt)
    if "softmax first" in slips:
        return reference * tilt.softmax(dim=0)
    scores = reference * tilt if "multiplied" in slips else scores
    scores = scores.exp() if "exp twice" in slips else scores
    return scores.exp() if "not normalised" in slips else scores.softmax(dim=0)


best_policy = Exercise(
    title="the best policy",
    reference=lambda reference, rewards, beta: (reference.log() + rewards / beta).softmax(dim=0),
    cases=_choices,
    flawed=_flawed_policy,
    mistakes={
        "not normalised": "Your probabilities do not sum to 1. Divide by their total, Z.",
        "times beta": "You multiply the rewards by beta. A large beta should weaken them: divide.",
        "no log": "You add the reference's probabilities inside the softmax. To multiply by them, "
        "add their logarithms.",
        "no reference": "You leave the reference out, so a reply that it would never write counts "
        "as much as any other. Multiply by its probabilities.",
        "all divided": "You divide the reference's logs by beta too. Divide only the rewards.",
        "no beta": "You never use beta. Divide the rewards by it.",
        "softmax first": "You multiply by the reference after the softmax, so your probabilities "
        "do not sum to 1. Add its logarithm inside the softmax.",
        "multiplied": "You multiply the rewards by the reference inside the softmax. To have it "
        "as a factor outside `exp`, add its logarithm.",
        "exp twice": "You take `exp`, and then a softmax, which takes `exp` again.",
    },
    gradients=False,
)


def _replies() -> Iterator[Case]:
    def case(
        about: str, axes: Axes, spans: list[tuple[int, int]], scale: float = 1, diagnosis: str = ""
    ) -> Case:
        targets = torch.full((axes["B"], axes["T"]), IGNORE)
        for row, (start, stop) in enumerate(spans):
            targets[row, start:stop] = torch.randint(axes["V"], (stop - start,))
        targets[0, spans[0][0]] = 0  # a token like any other
        args = {"logits": scale * axes.randn("B T V"), "targets": targets}
        return Case(about, args, axes, diagnosis=diagnosis)

    usual, spans = Axes(B=3, T=7, V=11), [(2, 7), (3, 5), (1, 4)]
    yield case("replies of different lengths", usual, spans)
    yield case("a reply of one token", Axes(B=2, T=5, V=6), [(3, 4), (0, 5)])
    yield case("very large logits", usual, spans, 200, LARGE_LOGITS)
    empty = "A row with nothing but `IGNORE` is a sum of no terms, and should give 0."
    yield case("a row with no reply", Axes(B=2, T=5, V=6), [(1, 4), (0, 0)], diagnosis=empty)


def _flawed_reply(slips: Slips, logits: Tensor, targets: Tensor) -> Tensor:
    if "shifted" in slips:
        logits, targets = logits[:, :-1], targets[:, 1:]
    logits = logits.softmax(dim=-1) if "softmax twice" in slips else logits
    table = logits if "raw" in slips else logits.log_softmax(1 if "token axis" in slips else -1)
    table = table.exp() if "no log" in slips else table
    picked = table.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    real = targets > 0 if "token 0" in slips else targets != IGNORE
    real = ~real if "inverted" in slips else real
    totals = (picked if "no mask" in slips else picked * real).sum(dim=1)
    totals = totals.sum() if "one number" in slips else totals
    totals = totals / real.sum(dim=1) if "averaged" in slips else totals
    totals = totals / targets.shape[1] if "over the width" in slips else totals
    return -totals if "negated" in slips else totals


reply_logp = Exercise(
    title="a reply's log-probability",
    reference=lambda logits, targets: -F.cross_entropy(logits.mT, targets, reduction="none").sum(1),
    cases=_replies,
    flawed=_flawed_reply,
    mistakes={
        "averaged": "You average over the reply's tokens. Its probability is the product of "
        "theirs, so the logarithms are summed.",
        "no mask": "You count the prompt and the padding, so a reply's score depends on the rest "
        "of its batch. Leave out each position whose target is `IGNORE`.",
        "inverted": "Your mask is the wrong way round: you keep the prompt and the padding, and "
        "drop the reply. Keep the positions where `targets != IGNORE`.",
        "negated": "You return the cross-entropy, which is minus the log-probability.",
        "one number": "You add up the whole batch. Sum along each row, with `dim=1`.",
        "over the width": "You divide by the width of the batch, padding included. Just sum.",
        "shifted": "You shift the targets, and they arrive already shifted: `targets[b, t]` "
        "belongs with `logits[b, t]`.",
        "raw": "You add up raw logits. Apply `log_softmax` first.",
        "no log": "You add up probabilities. Add up their logarithms.",
        "token axis": "Your softmax runs over the tokens. It should run over the vocabulary.",
        "token 0": "You skip the targets whose id is 0, which is a real token. Skip only `IGNORE`, "
        "and make the mask before you replace it.",
        "softmax twice": "You apply softmax twice. `cross_entropy` and `log_softmax` take logits.",
    },
    errors={
        r"index -100 is out of bounds": "`IGNORE` is no token, so it cannot be looked up. Look up "
        "any real id in its place, and mask the result.",
        r"same number of dimensions as input": "`gather` needs an index with as many axes as the "
        "logits. Give the targets a last axis of size 1, with `targets[..., None]`.",
        r"Expected target size": "`F.cross_entropy` wants the vocabulary on axis 1. Transpose the "
        "logits to (B, V, T), or flatten B and T.",
    },
)


def _pairs() -> Iterator[Case]:
    names = ("chosen", "rejected", "ref_chosen", "ref_rejected")
    for axes, beta in [(Axes(B=5), 0.3), (Axes(B=4), 1.7)]:
        args = {name: -6 * torch.rand(axes["B"]) for name in names}
        yield Case("random log-probabilities", {**args, "beta": beta}, axes)
    far = dict(zip(names, torch.tensor([[-300.0], [-2.0], [-1.0], [-3.0]]), strict=True))
    yield Case("a pair that is very wrong", {**far, "beta": 1.0}, diagnosis=UNDERFLOW)


def flawed_loss(
    slips: Slips,
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
) -> Tensor:
    def reward(policy: Tensor, reference: Tensor) -> Tensor:
        gain = policy / reference if "divided" in slips else policy - reference
        gain = policy if "no reference" in slips else gain
        if slips & {"no beta", "beta outside"}:
            return gain
        return gain / beta if "over beta" in slips else beta * gain

    ref_rejected = -ref_rejected if "brackets" in slips else ref_rejected
    if "crossed" in slips:
        ref_chosen, ref_rejected = ref_rejected, ref_chosen
    if "beta on the policy" in slips:
        ref_chosen, ref_rejected = ref_chosen / beta, ref_rejected / beta
    if "beta on the reference" in slips:
        chosen, rejected = chosen / beta, rejected / beta
    if "beta on the chosen" in slips:
        rejected, ref_rejected = rejected / beta, ref_rejected / beta
    result = flawed_pair_loss(slips, reward(chosen, ref_chosen), reward(rejected, ref_rejected))
    return beta * result if "beta outside" in slips else result


def _with_a_frozen_reference(
    answer: Callable[..., Tensor], chosen: Tensor, rejected: Tensor, *rest: Tensor
) -> Tensor:
    ref_chosen, ref_rejected, beta = rest
    return answer(chosen, rejected, ref_chosen.detach(), ref_rejected.detach(), beta)


LOSS_MISTAKES = {
    "no reference": "You leave the reference out. A reward is how much likelier a reply has "
    "become, so subtract the reference's log-probability from each.",
    "divided": "You divide one log-probability by another. The logarithm of a ratio is a "
    "difference.",
    "brackets": "You subtract `ref_rejected`, where two minus signs should add it. Put "
    "brackets round each reply's gain.",
    "no beta": "You never use beta. Each reward is beta times the gain.",
    "over beta": "You divide by beta. Solving for the reward puts it on top: multiply.",
    "beta on the chosen": "Beta multiplies only the chosen reply's gain. Put brackets round the "
    "whole margin.",
    "beta on the policy": "Beta multiplies only the policy's log-probabilities. Subtract the "
    "reference's first, and multiply the difference.",
    "beta on the reference": "Beta multiplies only the reference's log-probabilities. Subtract "
    "them from the policy's first, and multiply the difference.",
    "crossed": "You add the reference's lead to the policy's. Subtract from each reply the "
    "reference's log-probability of that same reply.",
    "beta outside": "You multiply the loss by beta, which only rescales it. Beta belongs "
    "inside the sigmoid.",
} | PAIR_MISTAKES

loss = Exercise(
    title="the DPO loss",
    reference=lambda *args: flawed_loss(Slips(), *args),
    cases=_pairs,
    flawed=flawed_loss,
    mistakes=LOSS_MISTAKES,
    observe=_with_a_frozen_reference,
)


def _batches() -> Iterator[Case]:
    for about, axes, beta, scale, diagnosis in [
        ("a policy whose adapters have been trained", Axes(B=6, T=5), 0.3, 1, ""),
        ("two pairs", Axes(B=4, T=7), 0.8, 1, ""),
        ("a pair that is very wrong", Axes(B=16, T=5), 5000.0, 1, UNDERFLOW),
        ("a model with very large logits", Axes(B=4, T=7), 0.01, 200, LARGE_LOGITS),
    ]:
        inputs, targets = torch.randint(11, (2, axes["B"], axes["T"]))
        targets[:, :2], targets[::2, -1] = IGNORE, IGNORE
        args = {"inputs": inputs, "targets": targets, "beta": beta, "logit_scale": scale}
        yield Case(about, args, axes, diagnosis=diagnosis, tolerance=1e-3)


def _flawed_batch(
    slips: Slips, policy: nn.Module, inputs: Tensor, targets: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    def halves(off: bool) -> tuple[Tensor, ...]:
        with adapters_off(policy) if off else nullcontext():
            both = _flawed_reply(Slips(), policy(inputs), targets)
        return (both[::2], both[1::2]) if "alternating" in slips else both.chunk(2)

    chosen, rejected = halves(off=bool(slips & {"always off", "roles swapped"}))
    with torch.no_grad():
        ref_chosen, ref_rejected = halves(off=not slips & {"never off", "roles swapped"})
    if "halves swapped" in slips:
        chosen, rejected, ref_chosen, ref_rejected = rejected, chosen, ref_rejected, ref_chosen
    beta = 0.1 if "fixed beta" in slips else beta
    value = flawed_loss(slips & {"crossed"}, chosen, rejected, ref_chosen, ref_rejected, beta)
    chosen = ref_chosen if "reference returned" in slips else chosen
    chosen = rejected if "rejected returned" in slips else chosen
    chosen = torch.cat([chosen, rejected]) if "all returned" in slips else chosen
    return value, chosen.mean() if "mean" in slips else chosen


def _with_adapters(
    answer: Callable[..., Any], inputs: Tensor, targets: Tensor, beta: float, scale: float
) -> Any:
    policy = small_llama(boldness=scale)
    add_lora(policy, rank=2)
    for layer in adapters(policy).values():
        nn.init.normal_(layer.lora_B.weight, std=0.2)
    return answer(policy, inputs, targets, beta)


def _can_be_trained(answer: Callable[..., Any], case: Case) -> str | None:
    with torch.enable_grad():
        result = _with_adapters(answer, *case.args.values())
    if isinstance(result, tuple | list) and not all(x.requires_grad for x in result):
        return (
            "No gradient reaches the adapters from one of your two results. Return the policy's "
            "log-probabilities, not the reference's. Only the reference's pass belongs under "
            "`no_grad`, and nothing needs `.detach()`."
        )
    return None


batch_loss = Exercise(
    title="the loss of a batch",
    reference=lambda *args: _flawed_batch(Slips(), *args),
    cases=_batches,
    flawed=_flawed_batch,
    mistakes={
        "never off": "The adapters are on in both passes, so the reference is the policy and the "
        "loss is always ln 2. Call the model again inside `with adapters_off(policy):`.",
        "always off": "The adapters are off in both passes. Run the policy's pass outside the "
        "`with` block.",
        "roles swapped": "The policy and the reference have changed places. The reference is the "
        "one with the adapters off.",
        "alternating": "You take every other row. The chosen replies are the first half of the "
        "rows, and the rejected the second: use `chunk(2)`.",
        "halves swapped": "You take the second half of the rows as the chosen. They are the first.",
        "crossed": "The reference's two halves have changed places. `dpo_loss` takes the chosen "
        "and then the rejected, for each model.",
        "reference returned": "Your second result is the reference's log-probabilities. Return "
        "the policy's, which have gradients.",
        "rejected returned": "You return the rejected replies' log-probabilities. The chosen are "
        "the first half.",
        "all returned": "You return the log-probabilities of all the rows. Return those of the "
        "chosen, the first half.",
        "fixed beta": "You always use a beta of 0.1. Use the argument.",
        "mean": "You return the mean of the chosen replies' log-probabilities. Return them all.",
    },
    properties=[_can_be_trained],
    observe=_with_adapters,
    gradients=False,
)
