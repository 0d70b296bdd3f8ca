"""The exercises of "The Transformer and its three families"."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips

Layer = Callable[..., Tensor]


def _positions(T: int, D: int) -> Tensor:
    angles = torch.arange(T)[:, None] / 10000 ** (torch.arange(0, D, 2) / D)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def _tables() -> Iterator[Case]:
    yield Case("five positions", {"T": 5, "D": 8}, Axes(T=5, D=8))
    yield Case("more positions than columns", {"T": 19, "D": 6}, Axes(T=19, D=6))
    yield Case("an even number of positions", {"T": 4, "D": 10}, Axes(T=4, D=10))


def _flawed_positions(slips: Slips, T: int, D: int) -> Tensor:
    t = torch.arange(T)[:, None] + ("from 1" in slips)
    twice_i = torch.arange(0, D, 2)
    factor = 0.5 if "bare i" in slips else 2 if "doubled twice" in slips else 1

    def angles(columns: Tensor) -> Tensor:
        columns = factor * (columns + 2.0 * ("i from 1" in slips))
        base = 1000 if "thousand" in slips else 100000 if "extra zero" in slips else 10000
        exponent = columns // D if "floor" in slips else columns / (T if "by T" in slips else D)
        divisor = base**exponent
        if "no brackets" in slips:
            return t / base**2 * (columns / 2) / D
        if "outside" in slips:
            return t / base**columns / D
        if "whole fraction" in slips:
            return (t / base) ** exponent
        if "times" in slips:
            divisor = base * exponent
        return t * divisor if "multiplied" in slips else t / divisor

    pair = [angles(twice_i).sin(), angles(twice_i + ("own angle" in slips)).cos()]
    if "two sines" in slips:
        pair[1] = pair[0]
    if "swapped" in slips:
        pair.reverse()
    if "columns i" in slips:
        return torch.cat([pair[0], pair[1][:, -1:], torch.zeros(T, D // 2 - 1)], dim=-1)
    return torch.cat(pair, dim=-1) if "halves" in slips else torch.stack(pair, dim=-1).flatten(1)


positions = Exercise(
    title="sinusoidal positions",
    reference=_positions,
    cases=_tables,
    flawed=_flawed_positions,
    mistakes={
        "halves": "You put all the sines first, and then all the cosines. A model could learn from "
        "that too, but here they take turns: sines go in the even columns.",
        "bare i": "Your exponent is i / D, so the slow angles grow too fast. It should be 2i / D.",
        "doubled twice": "Your exponent is 4i / D. An even column's number is already 2i, so do "
        "not double it again.",
        "own angle": "Your cosine has a different angle from the sine beside it. Columns 2i and "
        "2i + 1 describe one angle, so both use the exponent 2i / D.",
        "swapped": "Your cosines are in the even columns. The sine comes first.",
        "from 1": "You count the positions from 1. The first row is position 0.",
        "multiplied": "You multiply by the power of 10000, so later angles grow faster. Divide.",
        "thousand": "Your base is 1000. It should be 10000.",
        "no brackets": "You raise 10000 to the power 2, since `**` comes before `*` and `/`. Put "
        "the whole exponent in brackets: `10000 ** (2 * i / D)`.",
        "floor": "Your exponent is always 0, so all the angles are the same. Divide with `/`, not "
        "`//`.",
        "outside": "Your division by D is outside the exponent. Write `10000 ** (2 * i / D)`.",
        "whole fraction": "You raise t / 10000 to the power. Raise only the 10000.",
        "times": "You multiply 10000 by the exponent. A power is written `**`.",
        "by T": "Your exponent divides by T. It should divide by D.",
        "i from 1": "You count the angles from 1. The first has i = 0.",
        "extra zero": "Your base is 100000. It should be 10000.",
        "two sines": "Your odd columns hold sines too. They should hold the cosines.",
        "columns i": "You write angle i into columns i and i + 1, so each sine overwrites the last "
        "cosine. Use columns 2i and 2i + 1.",
    },
    errors={
        r"(sin|cos)\(\): argument 'input'": "`torch.sin` and `torch.cos` take tensors. For one "
        "plain number, use `math.sin` and `math.cos`.",
        r"for \^|bitwise_xor": "In Python a power is written `**`, not `^`.",
    },
)


def _mask(T: int, prefix: int) -> Tensor:
    t, s = torch.arange(T)[:, None], torch.arange(T)[None, :]
    return (s <= t) | (s < prefix)


def _prefixes() -> Iterator[Case]:
    yield Case("a prefix of three tokens", {"T": 6, "prefix": 3})
    yield Case("no prefix", {"T": 4, "prefix": 0})
    yield Case("a text that is all prefix", {"T": 5, "prefix": 5})
    yield Case("one token", {"T": 1, "prefix": 0})


def _flawed_mask(slips: Slips, T: int, prefix: int) -> Tensor:
    t, s = torch.arange(T)[:, None], torch.arange(T)[None, :]
    past = s >= t if "future" in slips else s < t if "not itself" in slips else s <= t
    given = (t if "rows" in slips else s) < prefix + ("one more" in slips) - ("one fewer" in slips)
    if "one column" in slips:
        given = s == prefix
    if "shifted" in slips:
        given = s <= t + prefix
    if "next token" in slips:
        past = s <= t + 1
    if "only itself" in slips:
        past = s == t
    if "no past" in slips:
        past = torch.zeros_like(past)
    allowed = past if "no prefix" in slips else past & given if "and" in slips else past | given
    allowed = ~allowed if "inverted" in slips else allowed
    return allowed.float() if "numbers" in slips else allowed


mask = Exercise(
    title="the mask",
    reference=_mask,
    cases=_prefixes,
    flawed=_flawed_mask,
    mistakes={
        "numbers": "Your mask holds numbers. It should hold booleans: end with `.bool()`.",
        "one more": "Your prefix is one token too long, which gives away the first token to be "
        "written. Positions start at 0, so the prefix is `s < prefix`.",
        "not itself": "A token cannot see itself in your mask. Include the diagonal, with `<=`.",
        "future": "Your tokens see what comes after them. The row looks and the column is looked "
        "at, so the past is below the diagonal.",
        "rows": "You let the prefix see everything, even the text still to be written. It is the "
        "other way round: everything may see the prefix, so fill its columns, and not its rows.",
        "and": "You ask that a token be both earlier and in the prefix. Either is enough: use `|`.",
        "no prefix": "Your mask is causal whatever the prefix. Every token may also see the first "
        "`prefix` tokens.",
        "inverted": "Your mask is True where a token may not look. It should be the opposite.",
        "one fewer": "Your prefix is one token too short. It is every `s < prefix`.",
        "one column": "You open only column `prefix`. Open all those before it: `[:, :prefix]`.",
        "shifted": "You move the diagonal by `prefix`, so every token sees that far ahead. Keep "
        "the diagonal, and open the first `prefix` columns.",
        "next token": "Each token sees the one after it, which is its answer. Stop at the "
        "diagonal.",
        "only itself": "Beyond the prefix, a token sees only itself. It may see all that came "
        "before.",
        "no past": "Your tokens see only the prefix. Each may also see itself, and what came "
        "before.",
    },
    errors={
        r"Boolean value of Tensor": "Python's `or` works on one value. For tensors, use `|`, with "
        "brackets around each comparison.",
    },
)


def _attention(D: int) -> Layer:
    """A one-headed stand-in for the lesson's layer, called in the same way."""
    query, key, value = torch.randn(3, D, D) / math.sqrt(D)

    def layer(x: Tensor, read: Tensor, allowed: Tensor | None = None) -> Tensor:
        scores = (x @ query) @ (read @ key).mT / math.sqrt(D)
        if allowed is not None:
            scores = scores.masked_fill(~allowed, -math.inf)
        return scores.softmax(dim=-1) @ read @ value

    return layer


def _blocks() -> Iterator[Case]:
    def case(about: str, axes: Axes) -> Case:
        D, matrix = axes["D"], axes.randn("D D") / 3
        texts = {"x": axes.randn("B T D"), "memory": axes.randn("B S D")}
        layers = {"own": _attention(D), "cross": _attention(D), "mlp": lambda x: x.relu() @ matrix}
        return Case(about, {**texts, "causal": _mask(axes["T"], 0), **layers}, axes)

    yield case("a source that is longer than the target", Axes(B=2, T=4, S=7, D=6))
    yield case("a source as long as the target", Axes(B=2, T=5, S=5, D=6))


def _decoder_block(
    x: Tensor, memory: Tensor, causal: Tensor, own: Layer, cross: Layer, mlp: Layer
) -> Tensor:
    x = x + own(x, x, causal)
    x = x + cross(x, memory)
    return x + mlp(x)


def _flawed_block(
    slips: Slips, x: Tensor, memory: Tensor, causal: Tensor, own: Layer, cross: Layer, mlp: Layer
) -> Tensor:
    def look_across(x: Tensor) -> Tensor:
        if "memory asks" in slips:
            return cross(memory, x)
        if "no memory" in slips:
            return cross(x, x)
        return cross(x, memory, causal if "masked source" in slips else None)

    def look_back(x: Tensor) -> Tensor:
        read = memory if "own reads memory" in slips else x
        return own(x, read, None if "no mask" in slips else causal)

    if "layers swapped" in slips:
        own, cross = cross, own
    if "own twice" in slips:
        cross = own
    if "inverted" in slips:
        causal = ~causal
    steps: list[tuple[str, Layer]] = [("own", look_back), ("cross", look_across)]
    if "across first" in slips:
        steps.reverse()
    start = x
    for name, step in steps if "no mlp" in slips else [*steps, ("mlp", mlp)]:
        if f"no {name}" in slips:
            continue
        result = step(start if {"side by side", f"{name} reads input"} & slips else x)
        kept = start if {"old x", f"{name} adds to input"} & slips else x
        x = result if {"no residual", f"{name} replaces"} & slips else kept + result
    return x


decoder_block = Exercise(
    title="the decoder's block",
    reference=_decoder_block,
    cases=_blocks,
    flawed=_flawed_block,
    mistakes={
        "no mask": "Your self-attention has no mask, so each token can read the answer that comes "
        "after it. Pass `causal` to `own`.",
        "masked source": "You mask the cross-attention. The whole source is given, and the first "
        "token to be written may need its very end. Only `own` takes the mask.",
        "memory asks": "Your cross-attention has the memory asking and the target being read. It "
        "is the target that asks: `cross(x, memory)`.",
        "no memory": "You never read `memory`, so the decoder cannot know what to translate.",
        "no residual": "Each of your steps replaces `x`. Add its result to `x`.",
        "side by side": "All three steps read the block's input. Each should read `x` as the step "
        "before left it.",
        "old x": "You add each result to the block's input, which drops the earlier results. Add "
        "it to the newest `x`.",
        "across first": "You look across before you look back. Self-attention comes first, so that "
        "a token knows what has been written when it asks the source.",
        "no mlp": "You leave out the third step, the MLP.",
        "own replaces": "Your self-attention has no residual connection. Add its result to `x`.",
        "cross replaces": "Your cross-attention has no residual connection. Add its result to `x`.",
        "mlp replaces": "Your MLP has no residual connection. Return `x + mlp(x)`.",
        "cross reads input": "Your cross-attention asks with the block's input. It should ask "
        "with `x` as the self-attention left it.",
        "mlp reads input": "Your MLP reads the block's input. Give it `x` as the cross-attention "
        "left it.",
        "cross adds to input": "You add the cross-attention's result to the block's input, which "
        "drops the self-attention's. Add it to the newest `x`.",
        "mlp adds to input": "You add the MLP's result to the block's input, which drops what the "
        "two attentions fetched. Add it to the newest `x`.",
        "no own": "The self-attention's result is never used. Begin with `x = x + own(x, x, "
        "causal)`.",
        "no cross": "The cross-attention's result is never used. Add `cross(x, memory)` to `x`.",
        "own reads memory": "Your self-attention reads the memory. It should read `x` itself.",
        "layers swapped": "You swap the two layers. `own` reads `x`, and `cross` reads the memory.",
        "own twice": "You read the memory with `own`. That step has its own layer, `cross`.",
        "inverted": "You invert the mask. `causal` is already True where a token may look.",
    },
    errors={
        r"missing 1 required positional argument: 'read'": "An attention layer needs to be told "
        "what to read. For self-attention that is `x` again: `own(x, x, causal)`.",
    },
)


def _translator(V: int) -> Layer:
    """A stand-in for the lesson's model. Its scores depend on the source and on all before."""
    embedding, scores = torch.randn(V, 16), torch.randn(16, V)

    def model(source: Tensor, written: Tensor) -> Tensor:
        x = embedding[written].cumsum(dim=1) + embedding[source].mean(dim=1, keepdim=True)
        return (3 * x).sin() @ scores

    return model


def _beginnings() -> Iterator[Case]:
    def case(about: str, axes: Axes, steps: int, diagnosis: str = "") -> Case:
        B, V = axes["B"], axes["V"]
        source, written = (torch.randint(V, (B, axes[letter])) for letter in "ST")
        written[0, 0] = 0
        args = {"model": _translator(V), "source": source, "written": written, "steps": steps}
        return Case(about, args, axes, diagnosis=diagnosis)

    yield case("two tokens written, and four to add", Axes(B=3, T=2, S=7, V=9), 4)
    yield case("one token written, and three to add", Axes(B=2, T=1, S=6, V=5), 3)
    yield case(
        "a batch of one text",
        Axes(B=1, T=2, S=4, V=7),
        3,
        "Your code fails on a batch of one. A bare `squeeze()` removes every axis of size 1, the "
        "batch's too.",
    )
    yield case(
        "no steps", Axes(B=3, T=2, S=7, V=9), 0, "With no steps to take, return `written` as it is."
    )


def _greedy(model: Layer, source: Tensor, written: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        likeliest = model(source, written)[:, -1].argmax(dim=-1, keepdim=True)
        written = torch.cat([written, likeliest], dim=1)
    return written


def _flawed_greedy(
    slips: Slips, model: Layer, source: Tensor, written: Tensor, steps: int
) -> Tensor:
    T, start = written.shape[1], written
    steps += ("one more" in slips) - ("one fewer" in slips) - T * ("total length" in slips)
    for step in range(min(steps, 1) if "early return" in slips else steps):
        shown = start if "stale" in slips else written[:, -1:] if "last token" in slips else written
        scores = model(shown, source) if "swapped" in slips else model(source, shown)
        scores = scores[:, 0 if "first position" in slips else step if "step" in slips else -1]
        new = (-scores if "lowest" in slips else scores).argmax(dim=-1, keepdim=True)
        if "first row" in slips:
            new = new[:1].expand_as(new)
        if "joins the start" in slips:
            written = start
        if "slides" in slips:
            written = written[:, 1:]
        written = torch.cat([new, written] if "in front" in slips else [written, new], dim=1)
    return written[:, T:] if "only new" in slips else written


greedy = Exercise(
    title="greedy decoding",
    reference=_greedy,
    cases=_beginnings,
    flawed=_flawed_greedy,
    mistakes={
        "only new": "You return only the new tokens. Return `written` with them on its end.",
        "last token": "You give the model only the newest token. It remembers nothing between "
        "calls, so give it all that has been written.",
        "stale": "The model never sees the tokens that you add, so it repeats one guess. Call it "
        "each time round, on the longer text.",
        "first position": "You take the scores at the first position. Those for the next token are "
        "at the last: `scores[:, -1]`.",
        "step": "You take the scores at position `step`, which is the last only if `written` began "
        "with one token. Use `scores[:, -1]`.",
        "early return": "You add only one token. Is `return` inside the loop?",
        "one fewer": "You add one token too few. Add `steps` of them.",
        "one more": "You add one token too many. Add `steps` of them.",
        "total length": "You stop when the whole text has `steps` tokens. `steps` counts only the "
        "new ones.",
        "swapped": "You call the model with its arguments swapped. It is `model(source, written)`.",
        "lowest": "You take the token with the lowest score. Use `argmax`.",
        "first row": "Every text gets the first text's token. Choose one for each row.",
        "in front": "You put each new token in front of the text. It goes on the end.",
        "joins the start": "You join each new token to the text that you began with, and lose "
        "those in between. Join it to the growing text.",
        "slides": "You drop the first token each time that you add one. Keep the whole text.",
    },
    errors={
        r"same number of dimensions": "`torch.cat` needs both tensors to have two axes. Take the "
        "scores at the last position, `scores[:, -1]`, and keep the ids as a column, with "
        "`keepdim=True`.",
        r"Sizes of tensors must match except in dimension 0": "You join along the batch, which is "
        "what `torch.cat` does by default. The tokens lie along `dim=1`.",
        r"tensors used as indices must be": "The model needs ids, and gets other numbers. `max` "
        "gives the highest score, and `argmax` gives its token's id.",
    },
    gradients=False,
)
