"""Embeddings: the lookup, its gradient, and the cosine between rows."""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips


def _batches() -> Iterator[tuple[str, Tensor, Axes]]:
    """Ids that repeat within a text and across texts, and that leave the last row unused."""
    tokens = torch.tensor([[3, 0, 7, 3, 1], [8, 3, 2, 0, 6]])
    yield "two texts in which ids repeat", tokens, Axes(B=2, T=5, V=11, D=12)
    tokens = torch.tensor([[6, 1], [0, 0], [4, 1]])
    yield "a narrow table, used up to its last row", tokens, Axes(B=3, T=2, V=7, D=4)
    yield "a single token", torch.tensor([[2]]), Axes(V=5, D=3)


# The lookup


def look_up(table: Float[Tensor, "V D"], tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B T D"]:
    """What the model's `embed_tokens` does with its weight."""
    return F.embedding(tokens, table)


def _lookup_cases() -> Iterator[Case]:
    for about, tokens, axes in _batches():
        yield Case(about, {"table": axes.randn("V D"), "tokens": tokens}, axes)


def _flawed_lookup(slips: Slips, table: Tensor, tokens: Tensor) -> Tensor:
    V, D = table.shape
    if "one-hot" in slips:
        return F.one_hot(tokens, V).float()
    if "short one-hot" in slips:
        return F.one_hot(tokens).float() @ table
    if "columns" in slips:
        return table[:, tokens]
    if "transposed table" in slips:
        return table.T[tokens]
    if "positions" in slips:
        tokens = torch.arange(tokens.shape[1]).expand_as(tokens)
    table = nn.Embedding(V, D).weight if "new table" in slips else table
    tokens = tokens + ("next row" in slips) - int("previous row" in slips)
    tokens = tokens.T if "tokens first" in slips else tokens
    tokens = tokens[0] if "first text" in slips else tokens

    rows = table[tokens.flatten() if "flat" in slips else tokens]
    rows = rows * D**0.5 if "scaled" in slips else rows
    rows = F.normalize(rows, dim=-1) if "unit length" in slips else rows
    rows = rows.sum(dim=-2) if "summed" in slips else rows
    rows = rows.mean(dim=-2) if "averaged" in slips else rows
    return rows.squeeze() if "squeezed" in slips else rows


lookup = Exercise(
    title="the lookup",
    reference=look_up,
    cases=_lookup_cases,
    flawed=_flawed_lookup,
    mistakes={
        "columns": "You pick columns of the table. A token owns a row, so index the first axis.",
        "transposed table": "You transpose the table, and so pick its columns. It is already "
        "(V, D), with a row for each token.",
        "previous row": "You take the row before the right one. Ids start at 0, as rows do, so "
        "subtract nothing.",
        "next row": "You take the row after the right one. Ids start at 0, as rows do, so add "
        "nothing.",
        "flat": "You have the right rows in one long list, (B·T, D). Reshape it to (B, T, D).",
        "first text": "You look up only the first text. Keep all B of them.",
        "tokens first": "Your result is (T, B, D). Keep the axes of `tokens` in their order.",
        "one-hot": "You return the one-hot vectors. Multiply them by the table to get its rows.",
        "short one-hot": "Your one-hot vectors stop at the largest id in the batch. They need a "
        "place for every row: pass `num_classes=table.shape[0]`.",
        "new table": "You make a new `nn.Embedding`, which has random rows of its own. Read the "
        "rows of the `table` that you are given.",
        "positions": "You pick rows by each token's position in the text. Pick them by its id.",
        "scaled": "You multiply the rows by √D, as the first Transformer did. A Llama uses them "
        "as they are.",
        "unit length": "You rescale each row to length 1. Return the rows as they are.",
        "summed": "You add up the vectors of a text. Each token keeps its own.",
        "averaged": "You average the vectors of a text. Each token keeps its own.",
        "squeezed": "You squeeze the result, which loses B or T whenever it is 1. Keep both.",
    },
    errors={
        r"tensors used as indices must be.*\n.*tokens\[": "You index the tokens with the table. "
        "It goes the other way: the ids pick rows of the table.",
        r"'indices' to have one of|'weight' must be 2-D": "`F.embedding` takes the ids first and "
        "the table second.",
        r"same dtype.*(long|Long)|expected scalar type (Long|Float) but": "`one_hot` gives whole "
        "numbers, and a matrix product needs floats on both sides. Convert with `.float()`.",
        r"Index is supposed to be a vector": "`index_select` takes a flat list of ids. Flatten "
        "`tokens`, and reshape the result to (B, T, D).",
        r"\n.*gather\(": "`gather` picks single numbers, and you want whole rows. Index the table "
        "with the tensor of ids.",
        r"'Tensor' object is not callable": "`table` is a plain tensor, not a layer. Index it "
        "with square brackets.",
    },
)

# Its gradient


def table_gradient(
    tokens: Int[Tensor, "B T"], upstream: Float[Tensor, "B T D"], vocab_size: int
) -> Float[Tensor, "V D"]:
    """What autograd leaves in the table's `grad`."""
    D = upstream.shape[-1]
    return upstream.new_zeros(vocab_size, D).index_add(0, tokens.flatten(), upstream.reshape(-1, D))


def _gradient_cases() -> Iterator[Case]:
    for about, tokens, axes in _batches():
        upstream = torch.randn(*tokens.shape, axes["D"])
        yield Case(about, {"tokens": tokens, "upstream": upstream, "vocab_size": axes["V"]}, axes)


def _flawed_gradient(slips: Slips, tokens: Tensor, upstream: Tensor, vocab_size: int) -> Tensor:
    B, T, D = upstream.shape
    if "first text" in slips:
        tokens, upstream = tokens[:1], upstream[:1]
    if "first token" in slips:
        tokens, upstream = tokens[:1, :1], upstream[:1, :1]
    if "last position" in slips:
        upstream = upstream * (torch.arange(upstream.shape[1]) < T - 1)[:, None]
    if "id 0" in slips:
        upstream = upstream * (tokens != 0)[..., None]
    if "last id" in slips:
        upstream = upstream * (tokens != vocab_size - 1)[..., None]
    if "summed over D" in slips:
        upstream = upstream.sum(dim=-1, keepdim=True).expand_as(upstream)
    if "positions" in slips:
        tokens = torch.arange(T).expand_as(tokens)
    upstream = torch.ones_like(upstream) if "counts" in slips else upstream
    rows = int(tokens.max()) + 1 if "short" in slips else vocab_size

    each_text = torch.zeros(len(tokens), rows, D)
    for text, ids, arrivals in zip(each_text, tokens.tolist(), upstream, strict=True):
        for token, arrival in zip(ids, arrivals, strict=True):
            if "overwritten" in slips:
                each_text[:, token] = 0
            text[token] = arrival if "overwritten in a text" in slips else text[token] + arrival

    result = each_text if "each text" in slips else each_text.sum(dim=0)
    uses = tokens.flatten().bincount(minlength=rows)[:, None]
    result = result / uses.clamp(min=1) if "averaged" in slips else result
    result = result / uses if "averaged, with NaN" in slips else result
    result = result / (B * T) if "batch mean" in slips else result
    result = result / B if "text mean" in slips else result
    result = result + 1 if "from ones" in slips else result
    result = result + (uses == 0) if "unused ones" in slips else result
    result = 0 * result if "zeros" in slips else result
    result = -result if "negated" in slips else result
    return result.mT if "transposed" in slips else result


gradient = Exercise(
    title="the table's gradient",
    reference=table_gradient,
    cases=_gradient_cases,
    flawed=_flawed_gradient,
    mistakes={
        "overwritten": "A repeated id keeps only its last gradient, and should get the sum. `=` "
        "overwrites, and so does `grad[tokens] += ...`, which reads every row before it writes "
        "any. Add one position at a time, or use `index_add`.",
        "overwritten in a text": "An id that repeats within one text keeps only its last gradient "
        "there: `grad[ids] += ...` reads every row before it writes any. Add one position at a "
        "time, or use `index_add`.",
        "averaged": "You average the gradients of a repeated id. Each use changes the loss, so "
        "they add up.",
        "averaged, with NaN": "You divide each row by how often its id occurs, which is 0 / 0 for "
        "an unused id. The gradients add up: divide by nothing.",
        "counts": "You count how often each id occurs, and never use `upstream`. Each use adds "
        "its own vector, `upstream[b, t]`.",
        "short": "Your result stops at the largest id in the batch. It needs all `vocab_size` "
        "rows, with zeros for the unused ones.",
        "each text": "You have a gradient for each text, (B, V, D). The texts share one table, so "
        "sum over B.",
        "first text": "Only the first text reaches your result. Add up all B of them, and check "
        "that your `return` comes after the loop.",
        "first token": "Only the first token reaches your result. Is your `return` inside a loop?",
        "summed over D": "You add up the D numbers of a gradient too, so each row holds one number "
        "repeated. Sum over the places only: give `sum` a `dim`.",
        "zeros": "Your result is still all zeros. `index_add`, `scatter_add` and `+` make a new "
        "tensor and leave the old one as it was: keep what they return.",
        "positions": "You add to row `t`, the position. Add to row `tokens[b, t]`, the id.",
        "batch mean": "You divide by the number of tokens, B·T. Any such factor is already in "
        "`upstream`, so just add.",
        "text mean": "You average over the B texts. Sum over them.",
        "transposed": "Your result is (D, V). A gradient has the shape of the table, (V, D).",
        "negated": "You subtract. The gradient is the plain sum, and the minus sign belongs to "
        "the training step.",
        "from ones": "Your sum starts from ones. Start from zeros, so that an unused row gets 0.",
        "unused ones": "The rows of unused ids hold ones. They had no effect on the loss, so start "
        "from zeros.",
        "last position": "You miss each text's last token. `range(T)` already stops at T − 1.",
        "id 0": "Row 0 gets no gradient. Ids start at 0, and that one is a token like any other.",
        "last id": "The last row gets no gradient. `range(vocab_size)` already stops at V − 1.",
    },
    errors={
        r"Index is supposed to be a vector|Number of indices.*should be equal": "`index_add` "
        "takes a flat list of ids and one row for each. Flatten `tokens` to (B·T,) and `upstream` "
        "to (B·T, D).",
        r"same dtype.*(long|Long)|expected scalar type (Long|Float) but": "One tensor here holds "
        "whole numbers, as `one_hot` gives. Convert it with `.float()`.",
    },
    gradients=False,
)

# The cosine


def cosines(table: Float[Tensor, "V D"], vector: Float[Tensor, " D"]) -> Float[Tensor, " V"]:
    return F.normalize(table, dim=-1) @ F.normalize(vector, dim=-1)


def _cosine_cases() -> Iterator[Case]:
    for axes in (Axes(V=11, D=6), Axes(V=5, D=12)):
        args = {"table": axes.randn("V D"), "vector": axes.randn("D")}
        yield Case("a random table and vector", args, axes)


def _flawed_cosines(slips: Slips, table: Tensor, vector: Tensor) -> Tensor:
    def length(x: Tensor) -> Tensor:
        if "no root" in slips:
            return x.pow(2).sum(dim=-1)
        return x.norm(p=1 if "absolute values" in slips else 2, dim=-1)

    if "distance" in slips:
        return (table - vector).norm(dim=-1)
    if "no keepdim" in slips:
        return table / length(table) @ vector
    if "down the columns" in slips:
        return F.normalize(table, dim=0) @ vector / length(vector)
    if "column lengths" in slips:
        return table @ vector / (length(table.T) * length(vector))
    if "no sum" in slips:
        return table * vector / (length(table)[:, None] * length(vector))

    dots = table @ vector / (len(vector) if "mean" in slips else 1)
    rows = length(table.flatten() if "whole table" in slips else table)
    rows = table.norm(1) if "norm(1)" in slips else table.norm(-1) if "norm(-1)" in slips else rows
    rows = rows[:, None] if "square" in slips else rows
    divisors = {
        "dot product": torch.tensor(1.0),
        "rows only": rows,
        "vector only": length(vector),
        "precedence": rows / length(vector),
        "len": torch.tensor(len(table) * len(vector)),
        "len of a row": torch.tensor(len(vector) ** 2),
        "lengths added": rows + length(vector),
    }
    result = dots / next((divisors[s] for s in divisors if s in slips), rows * length(vector))
    endings: dict[str, Callable[[Tensor], Tensor]] = {
        "one minus": lambda x: 1 - x,
        "no sign": torch.abs,
        "sorted": lambda x: x.sort(descending=True).values,
    }
    return next((endings[s](result) for s in endings if s in slips), result)


similarity = Exercise(
    title="cosine similarity",
    reference=cosines,
    cases=_cosine_cases,
    flawed=_flawed_cosines,
    mistakes={
        "dot product": "You return plain dot products, so a long row wins whichever way it "
        "points. Divide by both lengths.",
        "rows only": "You divide by each row's length, but not by the length of `vector`.",
        "vector only": "You divide by the length of `vector`, but not by each row's length.",
        "whole table": "You take one length for the whole table. Each row needs its own: give "
        "`dim=-1`.",
        "down the columns": "You measure lengths down the columns. A token's vector is a row: "
        "use `dim=-1`.",
        "column lengths": "You take a length for each column, which gives D of them. Each of the "
        "V rows needs its own: use `dim=-1`.",
        "norm(1)": "In `norm(1)`, the 1 picks a kind of length and is no axis. Write `dim=1`.",
        "norm(-1)": "In `norm(-1)`, the -1 picks a kind of length and is no axis. Write `dim=-1`.",
        "len": "You divide by `len`, which counts entries. A vector's length is its `norm`.",
        "len of a row": "You divide by D twice. `len` counts entries: a length is a `norm`.",
        "precedence": "You multiply by the length of `vector`: `a / b * c` means `(a / b) * c`. "
        "Put both lengths in brackets.",
        "no root": "You divide by squared lengths. A length is the root of the sum of squares.",
        "square": "Your dot products are (V,) and your lengths (V, 1), which broadcast to (V, V). "
        "Leave out `keepdim=True` here.",
        "no keepdim": "You divide the table, (V, D), by lengths of shape (V,), which line up with "
        "D. Use `keepdim=True`, or divide after the dot product.",
        "no sum": "You multiply number by number and never add up. A dot product sums over D.",
        "lengths added": "You divide by the sum of the two lengths. Divide by their product.",
        "absolute values": "Your length is the sum of absolute values. Use the root of the sum "
        "of squares.",
        "mean": "You average the products over D. A dot product sums them.",
        "distance": "You return distances between the vectors. The cosine compares directions: "
        "it is the dot product over both lengths.",
        "one minus": "You return 1 minus the cosine. Return the cosine, which is 1 for a match.",
        "no sign": "You drop the sign, so opposite directions count as alike.",
        "sorted": "You sort the result, which loses track of the tokens. Keep the rows' order.",
    },
    errors={
        r"Dimension out of range.*\n.*(normalize|cosine_similarity|norm)\(": "`vector` has only "
        "one axis, so it has no `dim=1`, which is also the default of `F.normalize`. Use `dim=-1`.",
    },
    gradients=False,  # searching a table needs none
)
