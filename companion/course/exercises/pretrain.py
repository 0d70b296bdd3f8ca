"""The exercises of "Pretrain, watch, interrupt, resume"."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._loop_observed import Observed


def _texts() -> Iterator[Case]:
    yield Case(
        "an English text", {"loss": 2.5, "tokens": 7, "text": "Mia took her red banjo home."}
    )
    yield Case("a Chinese text", {"loss": 4.0, "tokens": 5, "text": "米娅 拿起了琴。"})


def _flawed_bits(slips: Slips, loss: float, tokens: int, text: str) -> float:
    size = len(text) if "characters" in slips else len(text.encode())
    if "bits of text" in slips:
        size *= 8
    bits = loss if "nats" in slips else loss / math.log(2)
    if "times ln 2" in slips:
        bits = loss * math.log(2)
    if "log of the loss" in slips:
        bits = math.log2(loss)
    if "per token" in slips:
        return bits
    if "upside down" in slips:
        return bits * size / tokens
    return bits / size if "no total" in slips else bits * tokens / size


bits_per_byte = Exercise(
    title="bits per byte",
    reference=lambda loss, tokens, text: loss * tokens / math.log(2) / len(text.encode()),
    cases=_texts,
    flawed=_flawed_bits,
    mistakes={
        "characters": "You count characters, and outside ASCII a character is several bytes. Take "
        "the length of `text.encode()`.",
        "nats": "Your result is in nats, the unit of the natural logarithm. Divide by ln 2.",
        "times ln 2": "You multiply by ln 2. A bit is less than a nat, so there are more: divide.",
        "no total": "`loss` is the mean for one token. Multiply by `tokens` to get the whole "
        "text's loss, and then share that among the bytes.",
        "upside down": "You multiply by bytes per token. A token's loss is shared among its "
        "bytes, so divide by that.",
        "per token": "These are bits per token, which still depend on the tokenizer. Multiply by "
        "the tokens, and divide by the bytes.",
        "log of the loss": "You take the logarithm of the loss, which is a logarithm already. To "
        "change its base, divide by ln 2.",
        "bits of text": "You divide by the text's size in bits. Divide by its size in bytes.",
    },
)

Order = Callable[[int], list[int]]


@dataclass(frozen=True, repr=False)
class _Order:
    n_rows: int

    def __call__(self, epoch: int) -> list[int]:
        return random.Random(epoch).sample(range(self.n_rows), self.n_rows)

    def __repr__(self) -> str:
        return f"<{self(0)} in epoch 0, and so on>"


def _places() -> Iterator[Case]:
    for about, step, batch_size, n_rows in [
        ("the second step", 2, 4, 11),
        ("the first step", 1, 4, 11),
        ("a step that crosses the end of an epoch", 3, 4, 11),
        ("a step in a later epoch", 7, 4, 11),
        ("a batch that is larger than the data", 2, 25, 11),
        ("a step that ends exactly with an epoch", 2, 3, 6),
    ]:
        args = {"step": step, "batch_size": batch_size, "n_rows": n_rows, "order": _Order(n_rows)}
        yield Case(about, args)


def _flawed_rows(slips: Slips, step: int, batch_size: int, n_rows: int, order: Order) -> list[int]:
    before = step if "step from 0" in slips else step - 1
    first = before if "overlap" in slips else before * batch_size
    if "short batch" in slips:
        return order(first // n_rows)[first % n_rows :][:batch_size]
    rows = []
    for place in range(first, first + batch_size):
        epoch = (first if "one epoch" in slips else place) // n_rows + ("epoch from 1" in slips)
        if "same order" in slips:
            epoch = 0
        if "order by step" in slips:
            epoch = step
        index = place if "no wrap" in slips else place % n_rows
        if "swapped" in slips:
            epoch, index = index, epoch
        rows.append(index if "unshuffled" in slips else order(epoch)[index])
    return rows


rows_for = Exercise(
    title="the rows of a step",
    reference=lambda *args: _flawed_rows(Slips(), *args),
    cases=_places,
    flawed=_flawed_rows,
    mistakes={
        "step from 0": "You skip the first batch. Steps count from 1, so `step - 1` batches have "
        "gone before this one.",
        "short batch": "Your batch is cut short at the end of an epoch. Fill it from the next.",
        "one epoch": "A batch that crosses the end of an epoch goes back to the start of the same "
        "order. Work out the epoch for each place, and not once for the batch.",
        "same order": "Every epoch has the order of epoch 0. Ask for the order of the epoch that "
        "the place falls in.",
        "unshuffled": "You return places in the epoch. Look each one up in `order(epoch)`.",
        "overlap": "Your batches move on by one row a step, so they overlap. Each earlier step "
        "used `batch_size` places.",
        "epoch from 1": "You count epochs from 1. They count from 0.",
        "order by step": "You shuffle afresh at each step, so some rows come twice before others "
        "come once. `order` takes the epoch.",
        "swapped": "The epoch and the place within it are swapped. The epoch is `place // n_rows`, "
        "which `divmod` gives first, and the place within it is `place % n_rows`.",
        "no wrap": "You run off the end of an epoch. The place within it is `place % n_rows`.",
    },
)


class _Checkpoint:
    slips = Slips()

    def __init__(self, path: Path) -> None:
        self.path = path

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state | {"dice": torch.get_rng_state(), "seed": torch.initial_seed()}, self.path)

    def load(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int | None:
        state = torch.load(self.path, weights_only=True)
        if "no weights" not in self.slips:
            model.load_state_dict(state["model"])
        if "state assigned" in self.slips:
            optimizer.state = state["optimizer"]["state"]
        elif "no optimizer" not in self.slips:
            optimizer.load_state_dict(state["optimizer"])
        if "seed only" in self.slips:
            torch.default_generator.manual_seed(state["seed"])
        elif "no dice" not in self.slips:
            torch.set_rng_state(state["dice"])
        return None if "no step" in self.slips else state["step"] + ("next step" in self.slips)


def _flawed_checkpoint(slips: Slips, path: Path) -> _Checkpoint:
    made = _Checkpoint(path)
    made.slips = slips
    return made


def _restored(answer: Callable[[Path], Any], steps: int) -> Observed:
    """Save from one object and load into another, as a new process would."""

    def start(seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.default_generator.manual_seed(seed)
        model = nn.Linear(5, 3, bias=False)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(count: int) -> None:
        for _ in range(count):
            model(torch.ones(5)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "checkpoint.pt")
        model, optimizer = start(1)
        train(steps)
        answer(path).save(model, optimizer, steps)
        model, optimizer = start(2)
        step = answer(path).load(model, optimizer)
        next_draw = torch.rand(4)
        if any(key is not next(model.parameters()) for key in optimizer.state):
            words = "an optimizer whose state belongs to no weight of the model"
            return Observed(words, [step, next_draw, None])
        train(2)
    weight = model.state_dict()["weight"]
    words = f"step {step}, then the random number {next_draw[0]:.3f}, and weights of norm "
    return Observed(f"{words}{weight.norm():.4f}", [step, next_draw, weight])


checkpoint = Exercise(
    title="a checkpoint",
    reference=_Checkpoint,
    cases=lambda: [Case("a save after three steps, and two more steps", {"steps": 3})],
    flawed=_flawed_checkpoint,
    mistakes={
        "no dice": "After loading, the random numbers are not the ones that were due, so dropout "
        "would differ. Save `torch.get_rng_state()`, and put it back with `torch.set_rng_state`.",
        "no optimizer": "The optimizer starts afresh, without its averages `m` and `v`. It has a "
        "`state_dict()` and a `load_state_dict` too.",
        "state assigned": "You fill `optimizer.state` yourself. Its keys must be this model's own "
        "weight tensors, and what comes out of a file has numbers or copies in their place, so no "
        "weight finds its averages. Save `optimizer.state_dict()`, and give all of it to "
        "`optimizer.load_state_dict`, which matches them up.",
        "no weights": "The model that you were given keeps its random weights. Fill it in place, "
        "with `model.load_state_dict`.",
        "no step": "`load` returns None. Return the step: the data and the schedule depend on it.",
        "next step": "You return the next step. Return the one that was saved.",
        "seed only": "You restore the seed, which replays the random numbers from the run's start. "
        "Save the generator's place, `torch.get_rng_state()`.",
    },
    errors={
        r"Weights only load failed": "You saved a whole object, such as a model, `optimizer.state` "
        "or a method. Loading one can run any code, so PyTorch refuses. Save only tensors, numbers "
        "and what `state_dict()` returns, with the brackets.",
        r"AttributeError: '\w*Checkpoint' object has no attribute": "`self` has no such attribute. "
        "If `save` set it, it is gone: `load` runs in a new process, so it all has to go through "
        "the file.",
    },
    observe=_restored,
    gradients=False,
    seconds=60,  # the first optimizer of a process imports much of PyTorch
)
