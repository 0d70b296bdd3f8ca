"""The rollout of GRPO: from prompts to rows that are ready to train on."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips
from companion.data.batches import IGNORE
from companion.train.objectives.grpo import advantages_of

Ids = list[int]
Write = Callable[[list[Ids]], list[Ids]]
Reward = Callable[[Ids, Ids], float]


def _cases() -> Iterator[Case]:
    for about, prompts, group in [
        ("two prompts, with three replies to each", [[5, 0, 7], [3, 8]], 3),
        ("three prompts, one of a single token", [[4], [6, 2], [1, 9, 9]], 4),
        ("one prompt", [[2, 5]], 2),
    ]:
        yield Case(about, {"prompts": prompts, "group": group}, tolerance=1e-3)


class _Writer:
    """Its nth reply to a prompt is always the same, however the calls are divided."""

    def __init__(self) -> None:
        self.calls = 0
        self.asked: Counter[tuple[int, ...]] = Counter()

    def __call__(self, prompts: list[Ids]) -> list[Ids]:
        self.calls += 1
        if not all(isinstance(prompt, list | tuple) for prompt in prompts):
            raise TypeError("write takes a list of prompts")
        return [self._reply(tuple(prompt)) for prompt in prompts]

    def _reply(self, prompt: tuple[int, ...]) -> Ids:
        n = self.asked[prompt]
        self.asked[prompt] += 1
        return [(prompt[0] + 3 * n + 4 * i) % 8 for i in range(1 + (n + len(prompt)) % 3)]


def _reward(prompt: Ids, reply: Ids) -> float:
    return float(prompt[0] * sum(reply) + 7 * len(reply) ** 2)


def _observe(answer: Callable[..., Any], prompts: list[Ids], group: int) -> Any:
    result = answer(prompts, _Writer(), _reward, group)
    try:  # a row may be made of lists or of tensors
        rows, advantage = result
        return [[list(map(int, part)) for part in row] for row in rows], advantage
    except (TypeError, ValueError):
        return result


def _writes_once(answer: Callable[..., Any], case: Case) -> str | None:
    write = _Writer()
    answer(case.args["prompts"], write, _reward, case.args["group"])
    if write.calls == 1:
        return None
    return (
        "You call `write` more than once. Writing is the slow part, and a batch takes little "
        "longer than one reply. Repeat the prompts first, and call it once for them all."
    )


def _row(slips: Slips, prompt: Ids, reply: Ids) -> tuple[Ids, Ids]:
    ids, labels = prompt + reply, [IGNORE] * len(prompt) + reply
    labels = ids if "prompt trained" in slips else labels
    labels = [token or IGNORE for token in labels] if "token 0" in slips else labels
    if "unshifted" in slips:
        return ids, labels
    inputs = ids if "last kept" in slips else ids[:-1]
    if "first lost" in slips:
        return inputs, [IGNORE] * len(prompt) + reply[1:]
    if "both cut" in slips:
        return inputs, labels[:-1]
    return inputs, labels if "one too many" in slips else labels[1:]


def _flawed(
    slips: Slips, prompts: list[Ids], write: Write, reward: Reward, group: int
) -> tuple[list[tuple[Ids, Ids]], Tensor]:
    tiled = slips & {"tiled", "tiled and regrouped"}
    repeated = prompts * group if tiled else [prompt for prompt in prompts for _ in range(group)]
    repeated = prompts if "no group" in slips else repeated
    pairs = list(zip(repeated, write(repeated), strict=True))
    rewards = torch.tensor([reward(prompt, reply) for prompt, reply in pairs])
    if "tiled and regrouped" in slips:
        by_reply = advantages_of(rewards.view(group, -1).T).T
    elif "one group" in slips:
        by_reply = advantages_of(rewards[None])
    else:
        by_reply = advantages_of(rewards.view((group, -1) if "columns" in slips else (-1, group)))
    by_reply = rewards if "raw rewards" in slips else by_reply.flatten()
    rows = [_row(slips, prompt, reply) for prompt, reply in pairs]
    if "by reply" in slips:
        return rows, by_reply
    lengths = [len(p + r) - 1 if "whole row" in slips else len(r) for p, r in pairs]
    return rows, by_reply.repeat_interleave(torch.tensor(lengths))


rollout = Exercise(
    title="the rollout",
    reference=lambda *args: _flawed(Slips(), *args),
    cases=_cases,
    flawed=_flawed,
    mistakes={
        "tiled": "You go through all the prompts and then start again, as `prompts * group` does, "
        "so each of your groups mixes prompts. Put the copies of one prompt side by side.",
        "one too many": "Your targets start with one `IGNORE` too many. The prompt's last token "
        "predicts the reply's first, so there are `len(prompt) - 1` of them.",
        "unshifted": "Each target is the input at the same position, and should be the token after "
        "it. Drop the last input and the first target.",
        "by reply": "You return an advantage for each reply. The loss needs one for each token of "
        "each reply: use `repeat_interleave`.",
        "first lost": "The reply's first token is never a target. It is predicted from the "
        "prompt's last token, so use `len(prompt) - 1` of `IGNORE`, and then the whole reply.",
        "last kept": "Your inputs keep the reply's last token, which has no target. Drop it.",
        "both cut": "You drop the last target as well as the last input, so nothing is shifted. "
        "Drop the last input and the first target.",
        "prompt trained": "The prompt's tokens are targets too. The policy did not write them, so "
        "put `IGNORE` in their place.",
        "raw rewards": "You return the rewards themselves, with no baseline. Give them a row for "
        "each prompt, and put them through `advantages`.",
        "one group": "You treat the whole batch as one group. Give the rewards a row for each "
        "prompt, with `view(-1, group)`.",
        "columns": "You shape the rewards as `(group, prompts)`, which cuts the groups in the "
        "wrong places. Use `view(-1, group)`.",
        "whole row": "You repeat each advantage for its whole row. Only the reply's tokens get "
        "one: repeat it `len(reply)` times.",
        "token 0": "You turn a target of 0 into `IGNORE`, and 0 is a real token.",
        "no group": "You write one reply to each prompt, so there is no group to compare it with. "
        "Repeat each prompt `group` times before you call `write`.",
        "tiled and regrouped": "Your advantages are right, but your rows go through all the "
        "prompts and then start again. Put the rows of one prompt side by side.",
    },
    errors={
        r"write takes a list of prompts": "You give `write` a single prompt. It takes a list of "
        "prompts: call it once, with every copy of every prompt.",
        r"Dimension out of range.*\n.*\brewards\.(mean|std)": "The rewards are in one flat row. "
        "Give them a row for each prompt, with `view(-1, group)`.",
    },
    properties=[_writes_once],
    observe=_observe,
    gradients=False,
)
