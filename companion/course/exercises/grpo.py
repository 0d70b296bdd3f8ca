"""The exercises of "Policy gradients, PPO and GRPO"."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _grpo_rollout
from companion.course.exercises._dpo_model import LARGE_LOGITS
from companion.train.objectives.grpo import advantages_of


def _draws() -> Iterator[Case]:
    for axes in (Axes(B=7, V=4), Axes(B=2, V=5)):
        drawn = torch.randint(1, axes["V"], (axes["B"],))
        drawn[0] = 0
        args = {"logits": axes.randn("V"), "drawn": drawn, "rewards": axes.randn("B")}
        yield Case("random draws", args, axes)
    large = {"logits": torch.tensor([150.0, 0.0, -150.0]), "drawn": torch.tensor([0, 2])}
    large["rewards"] = torch.tensor([1.0, 0.5])
    yield Case("very large logits", large, diagnosis=LARGE_LOGITS)


def _flawed_reinforce(slips: Slips, logits: Tensor, drawn: Tensor, rewards: Tensor) -> Tensor:
    table = logits if "raw" in slips else logits.log_softmax(dim=0)
    picked = (table.exp() if "no log" in slips else table)[drawn]
    picked = logits[drawn].log_softmax(dim=0) if "among the drawn" in slips else picked
    rewards = rewards - rewards.mean() if "baseline" in slips else rewards
    rewards = rewards.mean() if "mean reward" in slips else rewards
    terms = picked if "no rewards" in slips else rewards * picked
    total = terms.sum() if "summed" in slips else terms.mean()
    total = terms.sum() / len(logits) if "over V" in slips else total
    total = terms if "not reduced" in slips else total
    return total if "no minus" in slips else -total


reinforce = Exercise(
    title="REINFORCE",
    reference=lambda *args: _flawed_reinforce(Slips(), *args),
    cases=_draws,
    flawed=_flawed_reinforce,
    mistakes={
        "no minus": "An optimizer lowers what you return, so this would lower the reward. Put a "
        "minus in front.",
        "no log": "You weight the probabilities. Likely replies are already drawn more often, so "
        "that counts them twice. Use the logarithms.",
        "raw": "You weight the raw logits, so raising one reply never lowers the others. Apply "
        "`log_softmax` first.",
        "summed": "You add the draws up. An expectation is their mean.",
        "over V": "You divide by V, the number of possible replies. Divide by B, the number of "
        "draws.",
        "not reduced": "You return a term for each draw. Return one number, their mean.",
        "no rewards": "You never use the rewards, so this is SFT on whatever was drawn.",
        "mean reward": "Every draw gets the mean reward, so none is favoured. Multiply each by "
        "its own, and then average.",
        "among the drawn": "You pick the drawn logits and then take the softmax. Take it over all "
        "the replies first, and then pick.",
        "baseline": "You subtract the mean reward. That is a good idea, and comes next. Here, use "
        "the rewards as they are given.",
    },
    observe=lambda answer, logits, drawn, rewards: answer(logits, drawn, rewards.detach()),
)


def _tokens() -> Iterator[Case]:
    ratios = torch.tensor([0.4, 0.95, 1.1, 1.9]).repeat(2)
    advantages = torch.tensor([0.5, 1.5, 2.0, 0.7, -1.2, -0.3, -0.9, -2.0])
    for clip in (0.2, 0.35):
        old = -1 - torch.rand(8)
        args = {"new": old + ratios.log(), "old": old, "advantages": advantages, "clip": clip}
        yield Case("good and bad tokens, each made more and less likely", args)


def _flawed_clipped(
    slips: Slips, new: Tensor, old: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    change = old - new if "upside down" in slips else new - old
    ratio = new / old if "divided" in slips else change if "no exp" in slips else change.exp()
    ratio = new.exp() - old.exp() if "difference" in slips else ratio
    clip = 0.2 if "fixed clip" in slips else clip
    held = ratio.clamp(-clip, clip) if "round zero" in slips else ratio.clamp(1 - clip, 1 + clip)
    if "ratios first" in slips:
        gain = torch.minimum(ratio, held) * advantages
    elif slips & {"clamp alone", "no clip"}:
        gain = (ratio if "no clip" in slips else held) * advantages
    else:
        pick = torch.maximum if "maximum" in slips else torch.minimum
        limit = held if "bare limit" in slips else held * advantages
        if "product clamped" in slips:
            limit = (ratio * advantages).clamp(1 - clip, 1 + clip)
        gain = pick(ratio * advantages, limit)
    gain = gain.mean() if "averaged" in slips else gain
    return -gain if "negated" in slips else gain


def _with_a_fixed_past(
    answer: Callable[..., Tensor], new: Tensor, old: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    return answer(new, old.detach(), advantages.detach(), clip)


clipped = Exercise(
    title="the clipped objective",
    reference=lambda *args: _flawed_clipped(Slips(), *args),
    cases=_tokens,
    flawed=_flawed_clipped,
    mistakes={
        "clamp alone": "You only clamp, so a token that has moved too far the wrong way gets no "
        "gradient to bring it back. Take the smaller of the clamped and the plain gain.",
        "ratios first": "You take the smaller ratio and then multiply, which is backwards for a "
        "negative advantage. Multiply first, and take the smaller product.",
        "maximum": "You take the larger of the two gains. PPO takes the smaller.",
        "negated": "You return a loss. Return the gain: the minus sign comes later.",
        "divided": "You divide two logarithms. The ratio of the probabilities is `exp(new - old)`.",
        "no exp": "Your ratio is `new - old`, which is its logarithm. Take `exp` of it.",
        "upside down": "Your ratio is old over new. It should grow with the new probability.",
        "round zero": "You clamp between `-clip` and `clip`. The ratio starts at 1, so clamp it "
        "between `1 - clip` and `1 + clip`.",
        "no clip": "Nothing is clipped, so the gain grows without limit.",
        "fixed clip": "You always clip at 0.2. Use the argument `clip`.",
        "product clamped": "You clamp the ratio times the advantage. Clamp the ratio alone, and "
        "then multiply it by the advantage.",
        "bare limit": "Your clamped ratio is never multiplied by the advantage. Both sides of the "
        "minimum need it.",
        "difference": "You subtract the probabilities. Their ratio is `exp(new - old)`.",
        "averaged": "You return the mean gain. Return one for each token: the mean comes later.",
    },
    errors={
        r"Boolean value of Tensor": "Python's `min` compares whole tensors. `torch.minimum` "
        "compares them entry by entry.",
    },
    observe=_with_a_fixed_past,
)


def _groups() -> Iterator[Case]:
    for prompts, group in [(3, 5), (2, 4)]:
        rewards = 3 * torch.randn(prompts, group) + 4 * torch.randn(prompts, 1)
        yield Case("random rewards", {"rewards": rewards}, tolerance=1e-3)
    yield Case(
        "a group whose replies all score the same",
        {"rewards": torch.tensor([[1.0, 1.0, 1.0], [0.0, 4.0, 0.0]])},
        diagnosis="When a group's rewards are all equal, you divide 0 by 0. Add 1e-4 to the "
        "standard deviation.",
        tolerance=1e-3,
    )


def _flawed_advantages(slips: Slips, rewards: Tensor) -> Tensor:
    axis = 0 if "prompt axis" in slips else 1
    mean = rewards.mean() if "batch mean" in slips else rewards.mean(axis, keepdim=True)
    spread = rewards.std(axis, correction=int("population" not in slips), keepdim=True)
    spread = rewards.std() if "batch spread" in slips else spread
    spread = spread**2 if "variance" in slips else spread
    if "no brackets" in slips:
        return rewards - mean / (spread + 1e-4)
    centred = rewards if "not centred" in slips else rewards - mean
    return centred if "not scaled" in slips else centred / (spread + 1e-4)


advantages = Exercise(
    title="group advantages",
    reference=advantages_of,
    cases=_groups,
    flawed=_flawed_advantages,
    mistakes={
        "batch mean": "You subtract the mean of the whole batch, so every reply to an easy prompt "
        "looks good. Subtract each prompt's own mean.",
        "batch spread": "You divide by the spread of the whole batch. Some trainers do, but GRPO "
        "uses each group's own.",
        "prompt axis": "You compare replies to different prompts. A group is a row: use `dim=1`.",
        "not scaled": "You do not divide by the standard deviation. That is Dr. GRPO's choice, "
        "and a fair one, but GRPO divides.",
        "not centred": "You never subtract the group's mean, so there is no baseline.",
        "no brackets": "You divide only the mean. Put brackets round `rewards - mean`.",
        "variance": "You divide by the variance. Use its root, the standard deviation.",
        "population": "Your standard deviation divides by n. Use `torch.std` as it comes, which "
        "divides by n - 1.",
    },
    errors={
        r"must match the size of tensor": "A mean over the group has lost its axis, and no "
        "longer lines up with the rows. Pass `keepdim=True`.",
    },
    gradients=False,
)

rollout = _grpo_rollout.rollout
