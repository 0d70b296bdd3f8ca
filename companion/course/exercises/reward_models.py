"""The exercises of "Preferences and reward models"."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips

UNDERFLOW = (
    "When the rejected reply leads by a lot, the sigmoid rounds to 0 and its logarithm is "
    "infinite. `F.logsigmoid` does both in one safe step."
)
PAIR_MISTAKES = {
    "swapped": "Your lead is rejected minus chosen, so training would favour the worse reply. It "
    "should be chosen minus rejected.",
    "no minus": "You return the log-probability, which should be high. The loss is minus that.",
    "minus inside": "Your minus sign is inside the sigmoid. It belongs in front: "
    "`-F.logsigmoid(lead)`.",
    "no log": "You use the sigmoid with no logarithm, so a pair that is badly wrong gives almost "
    "no gradient. Use `F.logsigmoid`.",
    "summed": "You add the pairs up, so the loss grows with the batch. Take their mean.",
    "not reduced": "You return a loss for each pair. Return one number, their mean.",
    "mean first": "You average the leads before the sigmoid, so one easy pair can hide several "
    "wrong ones. Find each pair's loss, and then average.",
}


def flawed_pair_loss(slips: Slips, chosen: Tensor, rejected: Tensor) -> Tensor:
    lead = rejected - chosen if "swapped" in slips else chosen - rejected
    lead = lead.mean() if "mean first" in slips else lead
    losses = -lead.sigmoid() if "no log" in slips else -F.logsigmoid(lead)
    if "minus inside" in slips:
        losses = F.logsigmoid(-lead)
    if "each alone" in slips:
        losses = F.logsigmoid(rejected) - F.logsigmoid(chosen)
    losses = -losses if "no minus" in slips else losses
    if "not reduced" in slips:
        return losses
    return losses.sum() if "summed" in slips else losses.mean()


def _scores() -> Iterator[Case]:
    for axes in (Axes(B=5), Axes(B=4), Axes(B=1)):
        scores = {"chosen": 2 * axes.randn("B"), "rejected": 2 * axes.randn("B")}
        yield Case("random scores", scores, axes)
    far = {"chosen": torch.tensor([-150.0, 1.0]), "rejected": torch.tensor([150.0, 0.0])}
    yield Case("a pair that is very wrong", far, diagnosis=UNDERFLOW)


loss = Exercise(
    title="the Bradley–Terry loss",
    reference=lambda chosen, rejected: -F.logsigmoid(chosen - rejected).mean(),
    cases=_scores,
    flawed=flawed_pair_loss,
    mistakes=PAIR_MISTAKES
    | {
        "each alone": "You take the sigmoid of each score, and subtract afterwards. Only the "
        "difference has a meaning: subtract first."
    },
)


def _rows() -> Iterator[Case]:
    for about, axes, lengths in [
        ("a row with no padding, and a row of one token", Axes(B=2, T=5, D=6), [5, 1]),
        ("rows of different lengths", Axes(B=3, T=7, D=4), [4, 6, 2]),
    ]:
        args = {"hidden": axes.randn("B T D"), "lengths": torch.tensor(lengths)}
        yield Case(about, args | {"weight": axes.randn("D")}, axes)


def _flawed_head(slips: Slips, hidden: Tensor, lengths: Tensor, weight: Tensor) -> Tensor:
    scores = hidden.sum(dim=-1) if "no weight" in slips else hidden @ weight
    scores = hidden * weight if "not summed" in slips else scores
    last = lengths if "one past" in slips else lengths - 1
    last = last - 1 if "one early" in slips else last
    if "last column" in slips or "first token" in slips:
        last = torch.full_like(last, -1 if "last column" in slips else 0)
    read = scores[:, last] if "every row" in slips else scores[torch.arange(len(scores)), last]
    if "averaged" in slips:
        read = (scores * (torch.arange(scores.shape[1]) < lengths[:, None])).sum(dim=1) / lengths
    return read.sigmoid() if "squashed" in slips else read


head = Exercise(
    title="the reward head",
    reference=lambda *args: _flawed_head(Slips(), *args),
    cases=_rows,
    flawed=_flawed_head,
    mistakes={
        "last column": "You read the last column, which in a short row is padding. Its score "
        "would change with the rest of the batch. Read position `lengths - 1`.",
        "one past": "You read position `lengths`, which is one past the end. Positions count "
        "from 0, so the last token is at `lengths - 1`.",
        "one early": "You read the token before the last. Subtract 1 from the length just once: "
        "`head` takes lengths, not positions.",
        "every row": "`[:, last]` takes every row's last position from every row. Pair each row "
        "with its own: `[torch.arange(B), last]`.",
        "first token": "You read the first token. Attention is causal, so that one has seen "
        "nothing of the reply.",
        "averaged": "You average over the tokens, and most of them have not seen the reply. Read "
        "the last one alone.",
        "squashed": "You put the score through a sigmoid. The loss does that to the difference, "
        "so leave the score as it is.",
        "not summed": "You multiply by `weight` entry by entry, and never add up. A dot product is "
        "`vectors @ weight`.",
        "no weight": "You add up the vector's numbers, and never use `weight`. Take the dot "
        "product with it.",
    },
    errors={
        r"index 5 is out of bounds for dimension \d with size 5": "You read position `lengths`, "
        "which is one past the end. Positions count from 0, so the last token is at `lengths - 1`.",
    },
)


class _Trunk(nn.Module):
    """Causal, as a real one is: each vector depends on the tokens up to its own, in order."""

    def __init__(self, vocab_size: int, dim: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(1, tokens.shape[1] + 1)[:, None]
        return (self.embed_tokens(tokens) / positions).cumsum(dim=1).tanh()


class RewardModel(nn.Module):
    def __init__(self, trunk: nn.Module, dim: int) -> None:
        super().__init__()
        self.trunk, self.weight = trunk, nn.Parameter(torch.zeros(dim))

    def forward(self, rows: list[list[int]]) -> Tensor:
        return _flawed_model(Slips(), self, rows)


def _conversations() -> Iterator[Case]:
    for about, axes, rows in [
        ("rows of different lengths", Axes(B=3, T=5, D=4), [[3, 0, 7, 2], [5, 1, 8, 4, 6], [2, 0]]),
        ("a row of one token", Axes(B=2, T=3, D=6), [[4, 8, 1], [7]]),
        ("one row", Axes(B=1, T=2, D=6), [[0, 5]]),
    ]:
        yield Case(about, {"rows": rows}, axes, init=(_Trunk(9, axes["D"]), axes["D"]))


def _flawed_model(slips: Slips, module: RewardModel, rows: list[list[int]]) -> Tensor:
    width = max(map(len, rows))
    gaps = [[0] * (width - len(row)) for row in rows]
    tokens = torch.tensor(
        [gap + row if "left" in slips else row + gap for row, gap in zip(rows, gaps, strict=True)]
    )
    lengths = (tokens != 0).sum(dim=1) if "token 0" in slips else torch.tensor([*map(len, rows)])
    if "left" in slips and "one past" not in slips:
        slips |= {"last column"}
    return _flawed_head(slips, module.trunk(tokens), lengths, module.weight)


def _starts_at_zero(module: nn.Module) -> str | None:
    if any(weight.any() for weight in module.parameters() if weight.ndim == 1):
        return "`weight` should start at zero, so that every pair starts as a coin toss."
    return None


_AS_IN_THE_HEAD = ("one early", "every row", "first token", "averaged", "squashed")

model = Exercise(
    title="the reward model",
    reference=RewardModel,
    cases=_conversations,
    flawed=_flawed_model,
    mistakes={
        "last column": "You read the last column, which in a short row is padding. Take each "
        "row's length before you pad it, and read position `length - 1`.",
        "token 0": "You find the lengths by counting the ids that are not 0, and 0 is a real token "
        "too. Use `len(row)`.",
        "left": "You pad on the left, where the real tokens attend to the padding. Pad on the "
        "right.",
        "one past": "You read one position past the end. The last token is at `length - 1`, and "
        "`head` subtracts the 1 for you.",
    }
    | {slip: head.mistakes[slip] for slip in _AS_IN_THE_HEAD},
    errors={
        r"expected sequence of length": "A tensor's rows must have the same length. Pad them on "
        "the right.",
        r"index out of range in self": "The trunk is given an id that is no token. Pad with a real "
        "id, such as 0.",
        r"indexing tensors could not be broadcast together with shapes \[5\], \[3\]": "Your batch "
        "is (T, B), and the trunk needs (B, T). `pad_sequence` needs `batch_first=True`.",
        r"for -: 'list' and 'int'": "`lengths` must be a tensor: use `torch.tensor(lengths)`.",
    },
    at_start=_starts_at_zero,
)
