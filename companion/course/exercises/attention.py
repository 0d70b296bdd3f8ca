"""Causal attention: the scores, the weights, the whole function, and the layer with its heads."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._attention_mistakes import (
    ATTEND_MISTAKES,
    SCORE_ERRORS,
    SCORE_MISTAKES,
    WEIGHT_MISTAKES,
    flawed_attend,
    flawed_scores,
    flawed_weights,
)
from companion.course.properties import causal, independent, unchanged_by
from companion.model.llama import causal_mask, plain_attention

# Scores


def attention_scores(
    q: Float[Tensor, "B H T d"], k: Float[Tensor, "B H S d"]
) -> Float[Tensor, "B H T S"]:
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def _score_cases() -> Iterator[Case]:
    for about, axes in {
        "random queries and keys": Axes(B=2, H=3, T=5, S=7, d=12),
        "as many keys as queries": Axes(B=3, H=2, T=6, S=6, d=16),
    }.items():
        yield Case(about, {"q": axes.randn("B H T d"), "k": axes.randn("B H S d")}, axes)
    axes = Axes(B=1, H=2, T=1, S=4, d=6)
    yield Case("a single query", {"q": axes.randn("B H T d"), "k": axes.randn("B H S d")}, axes)


def _flawed_scores_alone(slips: Slips, q: Tensor, k: Tensor) -> Tensor:
    found = flawed_scores(slips, q, k)
    return found.softmax(-1) if "softmax" in slips else found


scores = Exercise(
    title="attention scores",
    reference=attention_scores,
    cases=_score_cases,
    flawed=_flawed_scores_alone,
    mistakes=SCORE_MISTAKES
    | {"softmax": "You have gone a step too far. Return the scores, before any softmax."},
    errors=SCORE_ERRORS,
    properties=[independent(0, "rows of the batch"), independent(1, "heads")],
)

# Weights


def causal_weights(scores: Float[Tensor, "B H T T"]) -> Float[Tensor, "B H T T"]:
    T = scores.shape[-1]
    return scores.masked_fill(~causal_mask(T, T, scores.device), -math.inf).softmax(dim=-1)


LARGE_SCORES = (
    "Your code is right for small scores and fails on large ones, where `exp` overflows, a "
    "whole row rounds to 0, or a finite stand-in for −inf is outbid. Put a true −inf in the "
    "future, and then call `softmax`, which subtracts each row's maximum for you."
)
ZERO_SCORES = (
    "Your code fails where a score is exactly 0. If you find the future by looking for zeros "
    "after `tril`, honest zeros are hidden too. Build the mask from positions alone."
)


def _weight_cases() -> Iterator[Case]:
    for axes in (Axes(B=2, H=3, T=5, S=5), Axes(B=4, H=2, T=9, S=9)):
        yield Case("random scores", {"scores": axes.randn("B H T S")}, axes)
    yield Case("a single token", {"scores": torch.randn(2, 3, 1, 1)}, Axes(B=2, H=3))
    axes = Axes(B=2, H=3, T=5, S=5)
    whole = axes.randn("B H T S").round()
    yield Case("scores with zeros among them", {"scores": whole}, axes, diagnosis=ZERO_SCORES)
    large = 200 * axes.randn("B H T S")
    yield Case("very large scores", {"scores": large}, axes, diagnosis=LARGE_SCORES)
    weak_mask = "Your mask is a number that real scores can fall below. Use −inf."
    yield Case(
        "very low scores", {"scores": whole - 30_000}, axes, diagnosis=weak_mask, tolerance=1e-2
    )


BY_HAND_MISTAKES = {
    "no keepdim": "Your row totals have lost their last axis, so they no longer line up with the "
    "rows. Give `sum` the argument `keepdim=True`.",
    "totals across": "You divide column j by the total of row j. The totals must stand in a "
    "column, (B, H, T, 1): use `sum(dim=-1, keepdim=True)`.",
    "one total": "You divide by one total for the whole tensor. Each row needs its own: use "
    "`sum(dim=-1, keepdim=True)`.",
    "no total": "You take `exp`, and never divide by each row's total.",
    "top before mask": "You subtract a maximum that includes the future. When that is far above "
    "the rest, every `exp` in the row rounds to 0, and you divide 0 by 0. Mask first.",
}


def _flawed_weights_alone(slips: Slips, scores: Tensor) -> Tensor:
    scores = scores / scores.shape[-1] ** 0.5 if "rescaled" in slips else scores
    if not slips & BY_HAND_MISTAKES.keys():
        return flawed_weights(slips, scores)
    masked = flawed_weights(Slips(slips | {"no softmax"}), scores)
    top = (scores if "top before mask" in slips else masked).amax(-1, keepdim=True)
    shares = (masked if slips & {"one total", "no total"} else masked - top).exp()
    totals = shares.sum(-1, keepdim="no keepdim" not in slips)
    totals = totals.mT if "totals across" in slips else totals
    totals = shares.sum() if "one total" in slips else totals
    return shares if "no total" in slips else shares / totals


def _rows_sum_to_one(answer: Any, case: Case) -> str | None:
    sums = answer(*case.args.values()).sum(-1)
    return None if (sums - 1).abs().max() < 1e-4 else "Each row of weights should sum to 1."


def _future_is_zero(answer: Any, case: Case) -> str | None:
    leak = answer(*case.args.values()).triu(1).abs().max()
    return "Some weight falls above the diagonal, on the future." if leak > 1e-12 else None


weights = Exercise(
    title="causal weights",
    reference=causal_weights,
    cases=_weight_cases,
    flawed=_flawed_weights_alone,
    mistakes=WEIGHT_MISTAKES
    | {"rescaled": "You divide the scores by √T. They arrive already scaled: leave them as is."}
    | BY_HAND_MISTAKES,
    properties=[
        _future_is_zero,
        _rows_sum_to_one,
        unchanged_by(
            lambda scores: scores + 3,
            "Adding one number to every score should leave the weights alone, as softmax does.",
        ),
    ],
)

# The whole function


def _attend_cases() -> Iterator[Case]:
    def random(axes: Axes) -> dict[str, Tensor]:
        return {name: axes.randn("B H T d") for name in "qkv"}

    usual = Axes(B=2, H=3, T=5, S=5, d=12)
    for axes in (usual, Axes(B=3, H=2, T=9, S=9, d=4)):
        yield Case("random queries, keys and values", random(axes), axes)
    single = Axes(B=2, H=3, T=1, d=8)
    yield Case("a single token", random(single), single)
    zeros = random(usual) | {"q": torch.zeros(2, 3, 5, 12)}
    yield Case("queries that are all zero", zeros, usual, diagnosis=ZERO_SCORES)
    # A head's scores are all near 460 or all near −460. Scores that were as far apart would
    # saturate the softmax, and leave a gradient that is mostly rounding.
    large = random(usual)
    large["q"][..., 0] = 40
    large["k"][..., 0] = torch.tensor([[40.0], [-40.0], [40.0]])
    yield Case("very large scores", large, usual, diagnosis=LARGE_SCORES, tolerance=2e-3)


attend = Exercise(
    title="causal attention",
    reference=plain_attention,
    cases=_attend_cases,
    flawed=flawed_attend,
    mistakes=ATTEND_MISTAKES,
    errors=SCORE_ERRORS,
    properties=[causal(), independent(0, "rows of the batch"), independent(1, "heads")],
)

# The layer


class MultiHeadAttention(nn.Module):
    """`companion.model.llama.Attention`, before RoPE, shared heads and the cache are added."""

    def __init__(self, dim: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.q_proj = nn.Linear(dim, dim, bias=False)
        self.k_proj = nn.Linear(dim, dim, bias=False)
        self.v_proj = nn.Linear(dim, dim, bias=False)
        self.o_proj = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        B, T, D = x.shape
        q = self.q_proj(x).view(B, T, self.n_heads, -1).transpose(1, 2)
        k = self.k_proj(x).view(B, T, self.n_heads, -1).transpose(1, 2)
        v = self.v_proj(x).view(B, T, self.n_heads, -1).transpose(1, 2)
        heads = plain_attention(q, k, v)
        joined = heads.transpose(1, 2).reshape(B, T, D)
        return self.o_proj(joined)


def _layer_cases() -> Iterator[Case]:
    for about, axes in {
        "random vectors": Axes(B=2, T=5, D=12, H=3, d=4),
        "another number of heads": Axes(B=3, T=7, D=20, H=2, d=10),
        "a single token": Axes(B=2, T=1, D=12, H=4, d=3),
    }.items():
        yield Case(about, {"x": axes.randn("B T D")}, axes, init=(axes["D"], axes["H"]))


LAYER_MISTAKES = {
    "split by view": "You reshape straight to (B, H, T, d), which deals pieces of different "
    "tokens into one head. Reshape to (B, T, H, d), which cuts up each token, and then transpose.",
    "join by view": "You join the heads with a reshape alone, which glues different tokens "
    "together. First transpose back to (B, T, H, d).",
    "heads attend": "You never swap T and H, so within each token the heads attend to one "
    "another. `attend` wants (B, H, T, d).",
    "one head": "You attend once, over the whole width. Cut q, k and v into heads first.",
    "interleaved split": "You cut each vector as (d, H), so a head gets every H-th number. A head "
    "owns d numbers in a row: cut it as (H, d).",
    "interleaved join": "You join the heads as (d, H), which shuffles their numbers together. "
    "Lay them side by side, as (H, d).",
    "sizes swapped": "You make d heads of width H. It should be H heads of width d = D // H.",
    "no o_proj": "You never apply `o_proj`, which mixes what the heads found.",
    "not joined": "The heads are never joined. `o_proj` needs (B, T, D): transpose back to "
    "(B, T, H, d), and then reshape.",
    "keys by q_proj": "Your keys come from `q_proj`. They need their own matrix, `k_proj`.",
    "values by k_proj": "Your values come from `k_proj`. They need their own matrix, `v_proj`.",
    "values by q_proj": "Your values come from `q_proj`. They need their own matrix, `v_proj`.",
    "queries by k_proj": "Your queries come from `k_proj`. They need their own matrix, `q_proj`.",
    "keys by v_proj": "Your keys come from `v_proj`. They need their own matrix, `k_proj`.",
    "join by last axes": "To join the heads you swap T and d, which mixes different tokens. Swap H "
    "and T, with `transpose(1, 2)`, and then reshape.",
    "raw values": "Your values are `x` itself. They should go through `v_proj`.",
    "no projections": "You cut `x` itself into heads. First make q, k and v from it, with "
    "`q_proj`, `k_proj` and `v_proj`.",
    "residual": "You add `x` to the result. The block around this layer does that, so here it "
    "would happen twice.",
    "scaled twice": "You divide by √d, and `attend` does so again.",
} | {
    slip: ATTEND_MISTAKES[slip]
    for slip in ("keys for values", "keys first", "no mask", "unscaled", "root D", "query axis")
}


def _flawed_layer(slips: Slips, layer: MultiHeadAttention, x: Tensor) -> Tensor:
    B, T, D = x.shape
    H = D // layer.n_heads if "sizes swapped" in slips else layer.n_heads
    H = 1 if "one head" in slips else H

    def split(x: Tensor) -> Tensor:
        if "split by view" in slips:
            return x.view(B, H, T, -1)
        if "interleaved split" in slips:
            return x.view(B, T, -1, H).permute(0, 3, 1, 2)
        return (
            x.view(B, T, H, -1) if "heads attend" in slips else x.view(B, T, H, -1).transpose(1, 2)
        )

    q, k, v = (
        (x, x, x)
        if "no projections" in slips
        else (layer.q_proj(x), layer.k_proj(x), layer.v_proj(x))
    )
    sources = {"values by k_proj": k, "values by q_proj": q, "raw values": x}
    v = next((sources[slip] for slip in sources if slip in slips), v)
    q = k if "queries by k_proj" in slips else q
    k = q if "keys by q_proj" in slips else layer.v_proj(x) if "keys by v_proj" in slips else k
    q = q / (D // H) ** 0.5 if "scaled twice" in slips else q
    heads = flawed_attend(slips, split(q), split(k), split(v))

    if "not joined" in slips:
        joined = heads
    elif "join by last axes" in slips:
        joined = heads.mT.reshape(B, T, D)
    elif "interleaved join" in slips:
        joined = heads.permute(0, 2, 3, 1).reshape(B, T, D)
    elif ("join by view" in slips) != ("heads attend" in slips):
        joined = heads.reshape(B, T, D)
    else:
        joined = heads.transpose(1, 2).reshape(B, T, D)
    result = joined if "no o_proj" in slips else layer.o_proj(joined)
    return result + x if "residual" in slips else result


layer = Exercise(
    title="multi-head attention",
    reference=MultiHeadAttention,
    cases=_layer_cases,
    flawed=_flawed_layer,
    mistakes=LAYER_MISTAKES,
    errors={
        r"TypeError: (view|reshape)\(\).*float": "A size must be a whole number, and `/` always "
        "gives a float. Use `D // H`.",
        r"mat1 and mat2.*\n(?!.*o_proj).*[qkv]_proj": "`q_proj`, `k_proj` and `v_proj` take "
        "whole vectors of D numbers. Apply them to `x` first, and cut the results into heads.",
        r"^TypeError.*\bLinear\b": "A `Linear` is a module and not a matrix. Call it: "
        "`self.q_proj(x)`.",
    },
    properties=[causal(), independent(0, "rows of the batch")],
)
