"""A toy model on played ranks, and the mistakes of training it, for "Project: data parallelism"."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.exercise import Case, Slips
from companion.course.exercises._ranks import HANG, Collective, Program, together

Row = tuple[Tensor, Tensor]
V, D = 7, 3
UNLIKE = "The ranks bring tensors of different shapes or dtypes to one call."
SAME_CALLS = (
    "Every rank must make the same calls in the same order, whatever its number, and however many "
    "rows it has."
)
ERRORS = {
    HANG: f"One rank calls `all_reduce` less often than another, which would hang. {SAME_CALLS}",
    UNLIKE: f"{UNLIKE} {SAME_CALLS} Check what a rank with no rows sends.",
    r"send only a tensor": "`all_reduce` takes one tensor, and not a number, a list or None. On a "
    "rank with no rows, a sum is a plain 0 and each `.grad` is None: send zeros in a tensor.",
    r"leaf Variable that requires grad": "Autograd refuses to let you change a weight that it is "
    "watching. Do it inside `with torch.no_grad():`.",
    r"NoneType.*\n.*\bgrad\b|attribute '(flatten|view|reshape|numel)'": "A `.grad` is None until "
    "a backward pass fills it, and a rank with no rows makes none. Give that rank zeros.",
    r"'(int|float)' object has no attribute '(backward|detach|item)'": "On a rank with no rows "
    "this is still a plain number, and not a tensor.",
    r"No loss was returned": "Return the loss: one number from `backward`, and from `train` a list "
    "with one number for each batch.",
    r"A weight has no gradient": "A weight's `.grad` is None when you return. Store the result "
    "there on every rank, even one with no rows.",
    r"Expected target size|Expected input batch_size": "`cross_entropy` wants logits of shape "
    "(T, V) and targets of shape (T,). A row has a batch axis of 1 in front: drop it from both.",
}


class Toy(nn.Module):
    """Tokens in and logits out, with the weights that it is given."""

    SIZE = 2 * V * D + V

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        table, head, bias = weights.split([V * D, V * D, V])
        self.table = nn.Parameter(table.view(V, D).clone())
        self.head = nn.Parameter(head.view(D, V).clone())
        self.bias = nn.Parameter(bias.clone())
        self.rows_read = 0

    def forward(self, tokens: Tensor) -> Tensor:
        self.rows_read += len(tokens)
        return self.table[tokens] @ self.head + self.bias


class Descent:
    """Plain gradient descent. PyTorch's own imports its compiler, which takes seconds."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.param_groups = [{"params": list(model.parameters()), "lr": 0.5}]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.model.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self) -> None:
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=0.5)


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


def on_ranks(program: Program, ranks: int) -> tuple[Any, list[list[Tensor]]]:
    """As with real ranks, the tensors must be alike, and autograd cannot follow them."""

    def summed(sent: list[Tensor], rank: int) -> Tensor:
        if len({(x.shape, x.dtype) for x in sent}) > 1:
            raise ValueError(UNLIKE)
        return torch.stack(sent).detach().sum(dim=0, dtype=sent[0].dtype)

    return together(program, ranks, summed)


@torch.no_grad()
def broadcast(slips: Slips, model: nn.Module, rank: int, all_reduce: Collective) -> None:
    brings = bool(slips & {"sum", "mean"}) or (rank == 0) != ("others" in slips)
    own = flat(model.parameters())
    sent = own if brings else torch.full_like(own, "ones" in slips)
    total = all_reduce(sent) / (all_reduce(torch.ones(())) if slips & {"mean", "divided"} else 1)
    total = sent if "left at zero" in slips else total + own if "added" in slips else total
    if "weights kept" not in slips:
        nn.utils.vector_to_parameters(total, model.parameters())


def _row(length: int, unscored: int) -> Row:
    tokens = torch.randint(V, (1, length + 1))
    tokens[0, -2:] = 0
    targets = tokens[:, 1:].clone()
    targets[:, :unscored] = -100
    return tokens[:, :-1], targets


def shares() -> Iterator[Case]:
    def case(
        about: str, rows: list[list[Row]], diagnosis: str = "", size: float = 1, old: float = 0
    ) -> Case:
        args = {"weights": size * torch.randn(Toy.SIZE), "shares": rows, "old gradient": old}
        return Case(about, args, diagnosis=diagnosis)

    def usual() -> list[list[Row]]:
        return [[_row(6, 1), _row(4, 2)], [_row(9, 3), _row(5, 0)]]

    yield case("two ranks with two rows each", usual())
    yield case("a lone rank with three rows", [[_row(4, 1), _row(5, 0), _row(2, 1)]])
    yield case("gradients that are left from the step before", usual(), _STALE, old=0.7)
    yield case(
        "three ranks with two rows, none and one",
        [[_row(6, 1), _row(4, 2)], [], [_row(5, 0)]],
        "You go wrong when the ranks have different numbers of rows, and one has none. That rank "
        "must bring zeros to the same calls as the others, and keep the same result.",
    )
    yield case(
        "a row with no targets",
        [[_row(4, 4)], [_row(5, 1)]],
        "You go wrong on a row with no targets, whose mean loss is 0 / 0. Add up the losses with "
        '`reduction="sum"`, and divide only by the count over all ranks.',
    )
    yield case(
        "large logits",
        usual(),
        "With large logits a probability rounds to 0 before you take its logarithm. Use "
        "`F.cross_entropy`, or `log_softmax`.",
        size=12,
    )


def _number(loss: Any) -> Tensor:
    if not isinstance(loss, int | float | Tensor):
        raise TypeError("No loss was returned.")
    return torch.as_tensor(loss).detach().float().reshape(1)


def observe_backward(answer: Any, weights: Tensor, shares: list[list[Row]], old: float) -> Tensor:
    """For each rank, the loss and then the gradient."""

    def program(rank: int, all_reduce: Collective) -> Tensor:
        model = Toy(weights)
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, old) if old else None
        loss = _number(answer(model, list(shares[rank]), all_reduce))
        grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
        if len(grads) < len(list(model.parameters())):
            raise ValueError("A weight has no gradient.")
        return flat([loss, *grads])

    return torch.stack(on_ranks(program, len(shares))[0])


def backward(slips: Slips, model: nn.Module, rows: list[Row], all_reduce: Collective) -> float:
    weights = list(model.parameters())
    old = flat(torch.zeros_like(w) if w.grad is None else w.grad for w in weights)
    grad, loss, count = old * ("stale" in slips), torch.zeros(()), torch.zeros(())
    for inputs, targets in rows:
        reduction = "mean" if slips & {"mean of rows", "default mean"} else "sum"
        part = F.cross_entropy(model(inputs)[0], targets[0], reduction=reduction)
        grad = grad * ("last row" not in slips) + flat(torch.autograd.grad(part, weights))
        scored = targets > 0 if "token 0" in slips else targets != -100
        found = targets.numel() if "unscored" in slips else int(scored.sum())
        loss = loss * ("last loss" not in slips) + part.detach()
        count = count * ("last count" not in slips)
        count += 1 if slips & {"mean of rows", "counts rows"} else found
    if "mean of ranks" in slips:
        grad, loss, count = grad / count.clamp(min=1), loss / count.clamp(min=1), torch.ones(())

    summed = all_reduce(flat([loss, count, grad]))
    total = count if "own count" in slips else summed[1]
    if "ranks as well" in slips:
        summed[2:] /= all_reduce(torch.ones(()))
    grad = grad if "own gradient" in slips else summed[2:]
    grad = grad if "summed gradient" in slips else grad / total
    for weight, piece in zip(weights, grad.split([w.numel() for w in weights]), strict=True):
        weight.grad = piece.view_as(weight).clone()
    if "own loss" in slips:
        return float(loss / count.clamp(min=1))
    loss = loss if "share of the loss" in slips else summed[0]
    return float(loss if "summed loss" in slips else loss / total)


def which_half_is_wrong(answer: Any, case: Case) -> str | None:
    got = observe_backward(answer, *case.args.values())
    right = observe_backward(lambda *args: backward(Slips(), *args), *case.args.values())
    agree = torch.isclose(got, right, rtol=1e-3, atol=1e-3)
    if agree[:, 1:].all() and not agree.all():
        return (
            "Your gradients are right, and the loss that you return is not. It is the sum of "
            "every rank's losses, over the count of every rank's targets."
        )
    if agree[:, 0].all() and not agree.all():
        return (
            "Your loss is right, and the gradients are not. Each `.grad` should be the sum over "
            "every rank's rows, divided once by the count of every rank's targets."
        )
    return None


_STALE = "The gradients of the step before are added to this step's. Clear them first."
BACKWARD_MISTAKES = {
    "mean of ranks": "You take each rank's own mean and then average those, so a target on a rank "
    "with few counts for more. Add up the sums, add up the counts, and divide once.",
    "mean of rows": "You average the rows' mean losses, so a target in a short row counts for "
    'more. Use `reduction="sum"`, and divide by the number of targets.',
    "own count": "You divide by this rank's own count. The counts need an `all_reduce` too.",
    "own gradient": "Each rank keeps its own gradient. Store what `all_reduce` returns in `.grad`.",
    "own loss": "You return this rank's own mean loss. Return the mean over every rank's targets.",
    "share of the loss": "You return only this rank's share of the loss. Add up the ranks' shares.",
    "unscored": "You count the targets of -100, which are not scored. Count `targets != -100`.",
    "stale": _STALE,
    "last row": "Only each rank's last row is in the gradient. Clear the gradients once, before "
    "the loop, and call `backward` for every row.",
    "summed gradient": "You leave the gradient of the summed loss. Divide it by the count too.",
    "summed loss": "You return the summed loss. Divide it by the count too.",
    "last loss": "Only each rank's last row is in the loss that you return. Add up the rows' "
    "losses, with `+=`.",
    "last count": "You count only the targets of each rank's last row. Add up the rows' counts, "
    "with `+=`.",
    "default mean": "Each row's loss is already a mean, and you divide by the count again. Ask "
    "`cross_entropy` for the sum, with its argument `reduction`.",
    "counts rows": "You divide by the number of rows. Divide by the number of scored targets.",
    "ranks as well": "You divide the gradient by the number of ranks as well as by the total "
    "count. The total already covers every rank.",
    "token 0": "You do not count targets of 0, which is a token like any other. Count "
    "`targets != -100`.",
}


def runs() -> Iterator[Case]:
    for about, ranks, sizes in [
        ("two ranks, and batches of three rows and of four", 2, [3, 4]),
        ("three ranks, and batches of four rows and of two", 3, [4, 2]),
        ("a lone rank", 1, [2, 1]),
    ]:
        batches = [[_row(3 + 2 * i, i) for i in range(size)] for size in sizes]
        yield Case(about, {"weights": 2 * torch.randn(ranks, Toy.SIZE), "batches": batches})


def _run_train(answer: Any, weights: Tensor, batches: list[list[Row]]) -> list[tuple[Tensor, int]]:
    def program(rank: int, all_reduce: Collective) -> tuple[Tensor, int]:
        model, own = Toy(weights[rank]), [list(batch) for batch in batches]
        losses = answer(model, Descent(model), own, rank, len(weights), all_reduce)
        if not isinstance(losses, list | tuple) or len(losses) != len(batches):
            raise TypeError("No loss was returned for some batch.")
        return flat([*map(_number, losses), *model.parameters()]), model.rows_read

    results: list[tuple[Tensor, int]] = on_ranks(program, len(weights))[0]
    return results


def observe_train(answer: Any, weights: Tensor, batches: list[list[Row]]) -> Tensor:
    """For each rank, its losses and then its last weights."""
    return torch.stack([numbers for numbers, _ in _run_train(answer, weights, batches)])


def shares_the_work(answer: Any, case: Case) -> str | None:
    results = _run_train(answer, *case.args.values())
    read, rows = sum(count for _, count in results), sum(map(len, case.args["batches"]))
    if read > rows:
        return (
            f"The batches have {rows} rows, and your ranks read {read} between them, so more "
            "ranks would save no time. Give each rank only its share."
        )
    if not all(torch.allclose(numbers, results[0][0], atol=1e-5) for numbers, _ in results):
        return (
            "Your ranks end with different weights or losses. They must start from the same "
            "weights, and apply the same gradient at every step."
        )
    return None


def train(
    slips: Slips,
    model: nn.Module,
    optimizer: Descent,
    batches: list[list[Row]],
    rank: int,
    world_size: int,
    all_reduce: Collective,
) -> list[float]:
    if not slips & {"no broadcast", "late broadcast"}:
        broadcast(slips, model, rank, all_reduce)
    losses = []
    for batch in batches:
        batch = batches[0] if "first batch" in slips else batch
        losses.append(backward(slips, model, batch[rank::world_size], all_reduce))
        if "by value" in slips:
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
        elif "no clipping" not in slips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if not slips & {"no step", "one step"}:
            optimizer.step()
    if "one step" in slips:
        optimizer.step()
    if "late broadcast" in slips:
        broadcast(slips, model, rank, all_reduce)
    return losses


TRAIN_MISTAKES = {
    "no broadcast": "Each rank starts from its own weights, so the copies never agree. Give them "
    "all rank 0's before the first step.",
    "no clipping": "The optimizer gets a gradient that is not clipped. Call `clip_grad_norm_` "
    "after the ranks have added their gradients, and before `optimizer.step()`.",
    "no step": "The weights never change. Call `optimizer.step()` for each batch, while the "
    "gradients are still there.",
    "one step": "You call `optimizer.step()` only once, after the loop. Call it for each batch.",
    "late broadcast": "You copy rank 0's weights only after training. Do it before the first step.",
    "first batch": "Every step reads the first batch. Take the share of each batch inside the "
    "loop.",
    "by value": "You clip each number of the gradient. Clip its norm, with `clip_grad_norm_`.",
} | {
    slip: BACKWARD_MISTAKES[slip]
    for slip in ("mean of ranks", "mean of rows", "own loss", "stale", "unscored", "own gradient")
}
