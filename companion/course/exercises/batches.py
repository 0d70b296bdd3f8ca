"""The exercises of "From files to batches"."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._loop_observed import Observed


def _batches_of_lengths() -> Iterator[Case]:
    yield Case("three short documents", {"lengths": [3, 7, 2], "seq_len": 10})
    yield Case("documents of which two are too long", {"lengths": [4, 19, 1, 9, 6], "seq_len": 8})
    yield Case("four documents, of which one just fits", {"lengths": [5, 1, 7, 2], "seq_len": 5})
    yield Case(
        "an empty document",
        {"lengths": [0, 3], "seq_len": 4},
        diagnosis="An empty document gets a row too, and all of that row is padding.",
    )


def _flawed_padding(slips: Slips, lengths: list[int], seq_len: int) -> float:
    kept = [min(length, seq_len) for length in lengths]
    if "not cut" in slips:
        kept = lengths
    if "max" in slips:
        kept = [max(length, seq_len) for length in lengths]
    if "dropped" in slips:
        kept = [length for length in lengths if length <= seq_len]
    cells = len(kept) * (max(kept) if "longest" in slips else seq_len)
    padding = sum(kept) if "real" in slips else cells - sum(kept)
    if "abs" in slips:
        padding = sum(abs(seq_len - length) for length in lengths)
    if "remainder" in slips:
        padding = sum(-length % seq_len for length in lengths)
    if "count" in slips:
        return padding
    if slips & {"all tokens", "per document"}:
        return padding / (sum(lengths) if "all tokens" in slips else len(lengths))
    return padding / (sum(kept) if "per token" in slips else seq_len if "row" in slips else cells)


padding = Exercise(
    title="the share of padding",
    reference=lambda lengths, seq_len: _flawed_padding(Slips(), lengths, seq_len),
    cases=_batches_of_lengths,
    flawed=_flawed_padding,
    mistakes={
        "not cut": "A document that is too long counts as negative padding in your sum. It fills "
        "its own row and no more: count `min(length, seq_len)`.",
        "real": "You return the share of real tokens. The padding is the rest.",
        "count": "You return the number of padded cells. Divide by the number of cells.",
        "row": "You divide by the cells of one row. There is a row for each document.",
        "per token": "You divide by the real tokens. Divide by all the cells, padding included.",
        "longest": "You pad to the longest document. Here every row is `seq_len` wide.",
        "dropped": "You leave out the documents that are too long. They are cut, and each still "
        "makes a row with no padding.",
        "abs": "You count the tokens that are cut off as padding. A document that is too long "
        "has none: count `max(0, seq_len - length)`.",
        "max": "You take the larger of `length` and `seq_len`. A row holds the smaller.",
        "all tokens": "You divide by the documents' tokens. Divide by the cells: `seq_len` for "
        "each document.",
        "per document": "You divide by the number of documents. Each has `seq_len` cells, so "
        "divide by that too.",
        "remainder": "You pad a long document up to the end of a further row. It gets only one, "
        "and is cut there, with no padding.",
    },
)


def _documents() -> Iterator[Case]:
    yield Case("three documents", {"documents": [[41, 7, 93], [18], [65, 20]], "end": 2})
    yield Case("one document", {"documents": [[12, 9]], "end": 5})
    yield Case(
        "a token whose id is 0",
        {"documents": [[0, 7], [18, 0]], "end": 2},
        diagnosis="0 is a token like any other. Keep it in the stream.",
    )
    yield Case(
        "an end token whose id is 0",
        {"documents": [[5, 6], [7]], "end": 0},
        diagnosis="`end` may be 0, which `if` and `or` take for False. Add it whatever its id.",
    )
    yield Case(
        "an empty document",
        {"documents": [[8], [], [3]], "end": 2},
        diagnosis="An empty document gets its end token too.",
    )
    yield Case(
        "no documents",
        {"documents": [], "end": 2},
        diagnosis="With no documents, the stream is an empty list.",
    )


def _flawed_join(slips: Slips, documents: list[list[int]], end: int) -> list[Any]:
    mark = [] if "no end" in slips else [0 if "zero" in slips else end]
    stream: list[Any] = []
    for ids in documents[:1] if "early return" in slips else documents:
        if "overwrites" in slips:
            stream = []
        piece = mark + ids if "before" in slips else ids + mark * ("once" not in slips)
        if "each token" in slips:
            piece = [item for token in ids for item in [token, *mark]]
        stream += [piece] if "nested" in slips else piece
    if "once" in slips:
        stream += mark
    return stream[:-1] if "between" in slips else stream


join = Exercise(
    title="one long stream",
    reference=lambda documents, end: [token for ids in documents for token in [*ids, end]],
    cases=_documents,
    flawed=_flawed_join,
    mistakes={
        "between": "You put the end token only between documents. The last one ends too, and "
        "the model should learn that it does.",
        "no end": "Nothing marks where a document ends, so the model could never learn to stop. "
        "Add `end` after each.",
        "nested": "You return a list for each document. Return one flat list: use `extend` or "
        "`+=`, and not `append`.",
        "before": "Your end token comes before each document. It should follow it.",
        "once": "You add the end token once, after the loop. Each document needs its own.",
        "zero": "You use 0 as the end token. Its id depends on the tokenizer: use `end`.",
        "overwrites": "Only the last document is left: your loop overwrites the stream.",
        "each token": "You add the end token after every token. Add it once for each document, "
        "outside the inner loop.",
        "early return": "Only the first document is there. Is `return` inside the loop?",
    },
    errors={
        r"can only concatenate list|'int' object is not iterable": "`end` is one id, and not a "
        "list. Write `[end]`, or use `append(end)`.",
    },
)


def _streams() -> Iterator[Case]:
    stream = [41, 7, 93, 18, 65, 20, 5, 80, 33, 0, 9, 54, 76, 28, 61, 3, 47]
    yield Case("row 2, of 4 tokens", {"stream": stream, "index": 2, "seq_len": 4})
    yield Case("the first row", {"stream": stream, "index": 0, "seq_len": 5})
    yield Case("the last row", {"stream": stream, "index": 7, "seq_len": 2})


def _flawed_window(slips: Slips, stream: list[int], index: int, seq_len: int) -> Any:
    stride = 1 if "stride 1" in slips else seq_len + ("gap" in slips)
    start = (index - ("from 1" in slips)) * stride
    length = seq_len - ("short" in slips)
    inputs, targets = stream[start : start + length], stream[start + 1 : start + length + 1]
    if "no shift" in slips:
        targets = inputs
    if "rolled" in slips:
        targets = inputs[1:] + inputs[:1]
    if "one target" in slips:
        return inputs, stream[start + length]
    if "next row" in slips:
        targets = stream[start + length : start + 2 * length]
    return (targets, inputs) if "swapped" in slips else (inputs, targets)


window = Exercise(
    title="a row and its targets",
    reference=lambda stream, index, seq_len: _flawed_window(Slips(), stream, index, seq_len),
    cases=_streams,
    flawed=_flawed_window,
    mistakes={
        "stride 1": "Your row starts at token `index`, so neighbouring rows are nearly the same. "
        "It should start at `index * seq_len`.",
        "short": "Your row is one token short. To get `seq_len` inputs and as many targets, read "
        "`seq_len + 1` tokens.",
        "no shift": "Your targets are the inputs themselves, which a model can simply copy. Each "
        "should be the token that comes next.",
        "gap": "Your rows start `seq_len + 1` apart, so one token in every row is never a target. "
        "A row's last target is the next row's first input.",
        "swapped": "Your inputs and targets are swapped, which asks for the previous token.",
        "rolled": "Your last target wraps round to the start of the row. Take it from the stream.",
        "one target": "You give one target for the whole row. Every position has its own.",
        "next row": "Your targets are a whole row later. They should be one token later.",
        "from 1": "You count the rows from 1. Row 0 starts at the start of the stream.",
    },
)


Shuffle = Callable[[int], list[int]]


def _epochs() -> Iterator[Case]:
    for about, length, seq_len, batch_size in [
        ("six rows, which make three batches", 20, 3, 2),
        ("seven rows, of which one is left over", 15, 2, 3),
        ("a stream whose last row would lack its last target", 12, 3, 2),
        ("a stream that is too short for one batch", 6, 4, 2),
        ("an empty stream", 0, 4, 2),
    ]:
        yield Case(
            about, {"stream": [*range(length)], "seq_len": seq_len, "batch_size": batch_size}
        )


def _flawed_epoch(
    slips: Slips, stream: list[int], seq_len: int, batch_size: int, shuffled: Shuffle
) -> list[Any]:
    n_rows = (len(stream) - ("no last target" not in slips)) // seq_len
    if "rows apart" in slips:
        n_rows = len(stream) // (seq_len + 1)
    if "shuffles tokens" in slips:
        n_rows = len(stream)
    order = list(range(n_rows)) if "unshuffled" in slips else shuffled(n_rows)
    stop = n_rows if "short batch" in slips else n_rows - batch_size + ("last lost" not in slips)
    batches = []
    for first in range(0, stop, 1 if "overlap" in slips else batch_size):
        if "reshuffled" in slips and first:
            order = shuffled(n_rows)
        start = first // batch_size if "batch number" in slips else first
        chosen = order[start : start + batch_size]
        rows = [window.reference(stream, i, seq_len) for i in chosen]
        pair = torch.tensor(rows, dtype=torch.float if "floats" in slips else None).unbind(dim=1)
        batches.append([side.tolist() for side in pair] if "lists" in slips else pair)
    return batches[:1] if "first only" in slips else batches


def _batches_made(
    answer: Callable[..., Any], stream: list[int], seq_len: int, batch_size: int
) -> Any:
    dice, asked, n_rows = random.Random(0), [], max(0, len(stream) - 1) // seq_len

    def shuffled(n: int) -> list[int]:
        asked.append(max(0, n))
        return dice.sample(range(n), max(0, n))

    try:
        batches = answer(stream, seq_len, batch_size, shuffled)
        batches = None if batches is None else list(batches)
    except (ValueError, IndexError, RuntimeError):  # a wrong count is the better thing to report
        if not asked or asked[0] == n_rows:
            raise
    if asked and asked[0] != n_rows:
        return Observed(f"made from shuffled({asked[0]}), though there are {n_rows} rows", asked[0])
    if batches is None:
        return None
    if not all(isinstance(side, Tensor) for batch in batches for side in batch):
        return Observed("batches that do not hold tensors", "lists")
    if any(side.dtype != torch.long for batch in batches for side in batch):
        return Observed("tensors whose dtype is not torch.long", "floats")
    return [[side.tolist() for side in batch] for batch in batches]


epoch = Exercise(
    title="the batches of an epoch",
    reference=lambda *args: _flawed_epoch(Slips(), *args),
    cases=_epochs,
    flawed=_flawed_epoch,
    mistakes={
        "no last target": "You count `len(stream) // seq_len` rows, and the last of them may lack "
        "its last target. The first token is never a target, so take 1 from the length first.",
        "short batch": "Your last batch has fewer than `batch_size` rows. Leave those rows out.",
        "unshuffled": "Your rows are in the stream's order. Take their numbers from `shuffled`.",
        "lists": "A batch should be a pair of tensors, `(inputs, targets)`. `torch.tensor` makes "
        "one from a list of rows.",
        "floats": "Your ids are not 64-bit integers, which the loss needs. `torch.tensor`, with a "
        "small t and no `dtype`, gives those.",
        "reshuffled": "You shuffle again for each batch, so some rows come twice and others never. "
        "Call `shuffled` once.",
        "last lost": "You leave out the last batch even when it is full.",
        "overlap": "Your batches move on by one row, so they overlap. Move on by `batch_size`.",
        "batch number": "Your batch number `b` starts at place `b` of the order, so the batches "
        "overlap. It should start at `b * batch_size`.",
        "rows apart": "You count `seq_len + 1` tokens for each row. Neighbouring rows share a "
        "token, so there are `(len(stream) - 1) // seq_len` of them.",
        "shuffles tokens": "You give `shuffled` the number of tokens. Give it the number of rows.",
        "first only": "Only the first batch is there. Is `return` inside the loop?",
    },
    observe=_batches_made,
    gradients=False,
)
