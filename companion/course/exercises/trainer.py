"""The exercises of "Transformers Trainer with DeepSpeed"."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips
from companion.data.batches import IGNORE

Example = tuple[list[int], list[bool]]


def _example(ids: list[int], trained: str) -> Example:
    return ids, [mark == "x" for mark in trained]


def _examples() -> Iterator[Case]:
    uneven = [
        _example([11, 12, 13, 14, 15], "..xxx"),
        _example([21, 22, 23, 24, 25, 26, 27], "...xxxx"),
        _example([31, 32, 33], ".xx"),
    ]
    yield Case("three conversations of uneven length", {"examples": uneven, "pad_id": 9})
    turns = [_example([41, 42, 43, 44, 45, 46], ".xx..x"), _example([51, 52, 53, 54], "..xx")]
    yield Case("a conversation with two answers", {"examples": turns, "pad_id": 7})
    ending = [_example([61, 2, 63, 2], "..xx"), _example([71, 72, 2, 74, 75, 2], "...xxx")]
    yield Case("turns that end in the token that also pads", {"examples": ending, "pad_id": 2})
    zeros = [_example([0, 81, 0, 82], "..xx"), _example([91, 92, 0], "...")]
    yield Case("the token 0, and a row with no answer", {"examples": zeros, "pad_id": 5})
    yield Case("0 as the padding", {"examples": zeros, "pad_id": 0})
    yield Case("a single conversation", {"examples": uneven[:1], "pad_id": 9})


def _collate(examples: list[Example], pad_id: int) -> tuple[Tensor, Tensor]:
    shape = (len(examples), max(len(ids) for ids, _ in examples))
    input_ids, labels = torch.full(shape, pad_id), torch.full(shape, IGNORE)
    for i, (ids, trained) in enumerate(examples):
        row = torch.tensor(ids)
        input_ids[i, : len(ids)] = row
        labels[i, : len(ids)] = row.where(torch.tensor(trained), IGNORE)
    return input_ids, labels


def _flawed_collate(slips: Slips, examples: list[Example], pad_id: int) -> tuple[Tensor, Tensor]:
    ignore = 0 if "zero" in slips else -1 if "minus one" in slips else IGNORE
    lengths = [len(ids) for ids, _ in examples]
    width = min(lengths) if "shortest" in slips else max(lengths)

    def padded(row: list[int], filler: int) -> list[int]:
        gap = [filler] * (width - len(row))
        return gap + row if "left" in slips else (row + gap)[:width]

    input_rows, label_rows = [], []
    for ids, trained in examples:
        if "inverted" in slips:
            trained = [not kept for kept in trained]
        if "from the first answer" in slips:
            trained = [any(trained[: i + 1]) for i in range(len(ids))]
        if "prompt" in slips:
            trained = [True] * len(ids)
        row = [token if kept else ignore for token, kept in zip(ids, trained, strict=True)]
        if "drops id 0" in slips:
            row = [token or ignore for token in row]
        if "shifted" in slips:
            row = [*row[1:], ignore]
        input_rows.append(padded(ids, 0 if "pads with 0" in slips else pad_id))
        filler = pad_id if "padding" in slips else 0 if "labels padded with 0" in slips else ignore
        label_rows.append(padded(row, filler))

    input_ids, labels = torch.tensor(input_rows), torch.tensor(label_rows)
    if "by id" in slips:
        labels[labels == pad_id] = ignore
    if "shared" in slips:
        input_ids = labels
    if "sliced" in slips:
        input_ids, labels = input_ids[:, :-1], labels[:, 1:]
    return (labels, input_ids) if "swapped" in slips else (input_ids, labels)


collate = Exercise(
    title="a batch for Trainer",
    reference=_collate,
    cases=_examples,
    flawed=_flawed_collate,
    mistakes={
        "shifted": "You shift the labels by one, and the model shifts them again, so it would "
        "learn the token after next. Put each label under its own token.",
        "sliced": "You cut a token off the inputs and one off the labels, as our own loop does. "
        "This model shifts by itself: return both whole.",
        "by id": "You find the padding by its id, so a real end token with that id is ignored too, "
        "and the model never learns to stop. Go by each row's length.",
        "padding": "Your labels are padded with `pad_id`, so the model would be trained to write "
        "padding. Pad the labels with -100.",
        "labels padded with 0": "Your labels are padded with 0, which is a real token, and would "
        "be learned. Pad them with -100: `pad_sequence` and `F.pad` use 0 unless told otherwise.",
        "prompt": "Every token has a label, so the model would learn to write the questions too. "
        "Put -100 wherever `trained` is false.",
        "inverted": "You train on the prompts and ignore the answers. Keep a token as its label "
        "where `trained` is true.",
        "shared": "Your inputs hold -100 as well, which no embedding has a row for. `labels = "
        "input_ids` makes no copy: use `.clone()`.",
        "zero": "You mark what is ignored with 0, but 0 is a real token, and would be learned. "
        "Multiplying by the mask does that. Use -100.",
        "drops id 0": "A trained token with the id 0 loses its label. 0 is false in Python, so "
        "`kept and token or -100` drops it. Write `token if kept else -100`.",
        "minus one": "You mark what is ignored with -1. The loss skips only -100.",
        "from the first answer": "You train on everything from the first answer on, and so on the "
        "user's later turns. Follow `trained` token by token.",
        "left": "You pad on the left, where every real token would attend to the padding. Pad on "
        "the right, where none can see it.",
        "pads with 0": "You pad the inputs with 0, and not with the `pad_id` that you were given.",
        "shortest": "You cut every row to the shortest, which loses the ends of the answers. Pad "
        "to the longest.",
        "swapped": "You return the labels first. The order is `input_ids, labels`.",
    },
    errors={
        r"expected sequence of length|stack expects each tensor": "The rows differ in length, so "
        "they do not make a tensor yet. Pad each to the longest first.",
    },
)


def _batches() -> Iterator[Case]:
    for name, batch_size, processes, most in [
        ("64 rows on 2 processes, 4 at a time", 64, 2, 4),
        ("one process", 30, 1, 5),
        ("a limit that does not divide a process's share", 36, 3, 5),
        ("a limit above a process's share", 24, 4, 16),
        ("a share that is a prime number", 14, 2, 4),
        ("a limit just under a process's share", 90, 2, 40),
    ]:
        yield Case(name, {"batch_size": batch_size, "processes": processes, "most": most})


def _split(batch_size: int, processes: int, most: int) -> tuple[int, int]:
    share = batch_size // processes
    rows = max(size for size in range(1, most + 1) if share % size == 0)
    return rows, share // rows


def _flawed_split(slips: Slips, batch_size: int, processes: int, most: int) -> tuple[int, int]:
    share = batch_size if "no processes" in slips else batch_size // processes
    whole = batch_size if "divides the batch" in slips else share
    sizes = [size for size in range(1, most + ("below" not in slips)) if whole % size == 0]
    rows = min(sizes) if "smallest" in slips else max(sizes)
    if "gcd" in slips:
        rows = math.gcd(share, most)
    if "rounds down" in slips or "rounds up" in slips:
        rows = min(most, share)
    if "counts down the batch" in slips:
        rows = max(size for size in range(1, min(most, share) + 1) if batch_size % size == 0)
    if "always the limit" in slips:
        rows = most
    if "no limit" in slips:
        rows = share
    passes = math.ceil(share / rows) if "rounds up" in slips else share // rows
    if slips & {"passes first", "passes first, rounded up"}:
        passes = math.ceil(share / most)
        rows = share // passes if "passes first" in slips else math.ceil(share / passes)
    if "counts up the passes" in slips:
        passes = share // (most + 1) + 1
        rows = share // passes
    if "all passes" in slips:
        passes = batch_size // rows
    return (passes, rows) if "swapped" in slips else (rows, passes)


def _whole_numbers(answer: Callable[..., Any], case: Case) -> str | None:
    if any(isinstance(number, float) for number in answer(*case.args.values())):
        return "You return a float, and `Trainer` counts in ints. Divide with `//`."
    return None


split = Exercise(
    title="splitting the batch",
    reference=_split,
    cases=_batches,
    flawed=_flawed_split,
    mistakes={
        "no processes": "You give every process the whole batch, so the real batch grows with the "
        "number of GPUs. Divide by `processes` first.",
        "all passes": "You count the passes of all the processes together. They work side by side, "
        "so count one process's.",
        "rounds down": "Where the limit does not divide a process's share, you drop the rows left "
        "over, and the batch shrinks. Take fewer rows at a time, a number that divides it.",
        "rounds up": "Where the limit does not divide a process's share, you add a pass. Trainer "
        "fills every pass, so the batch grows. Take a number of rows that divides the share.",
        "always the limit": "You always take `most` rows, even where that does not divide a "
        "process's share, or exceeds it. It is only a limit.",
        "no limit": "You take a process's whole share at once, which may not fit in memory. Take "
        "at most `most` rows, in several passes.",
        "gcd": "The greatest common divisor must divide `most` too, which is not needed, so you "
        "make more passes than you must. Take the largest divisor of the share up to `most`.",
        "smallest": "You take the smallest number of rows that works, which is the slowest. Take "
        "the largest.",
        "below": "You never try `most` itself. `range` stops one short of its end.",
        "divides the batch": "Your number of rows divides the whole batch. It must divide one "
        "process's share.",
        "counts down the batch": "You lower the rows until they divide the whole batch. They must "
        "divide one process's share, or some rows are left over.",
        "swapped": "You return the passes first. The order is rows, then passes.",
        "counts up the passes": "You add passes until the rows fit the limit, but `//` rounds "
        "down, so rows are left over. The passes must also divide a process's share.",
        "passes first": "You take the fewest passes that fit, even if they do not divide a "
        "process's share, so rows are left over. Add passes until they divide it.",
        "passes first, rounded up": "You take the fewest passes that fit and round their rows up, "
        "so the batch grows. Add passes until they divide a process's share.",
    },
    properties=[_whole_numbers],
)
