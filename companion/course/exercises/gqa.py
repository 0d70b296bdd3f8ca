"""Grouped-query attention and online softmax: the cache's size, shared heads, and one block."""

import math
from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._attention_mistakes import ATTEND_MISTAKES, flawed_attend
from companion.course.properties import causal, independent
from companion.model import LlamaConfig
from companion.model.llama import plain_attention

# The size of the cache


def kv_cache_bytes(config: LlamaConfig, tokens: int, bytes_per_number: int) -> int:
    return 2 * config.n_layers * config.n_kv_heads * tokens * config.head_dim * bytes_per_number


def _size_cases() -> Iterator[Case]:
    for layers, H, G, d, S, size in [
        (5, 12, 3, 16, 7, 4),
        (11, 10, 2, 6, 13, 2),
        (3, 4, 4, 8, 9, 1),
    ]:
        config = LlamaConfig(100, dim=H * d, n_layers=layers, n_heads=H, n_kv_heads=G, head_dim=d)
        args = {"config": config, "tokens": S, "bytes_per_number": size}
        yield Case(f"a model of {layers} layers", args, Axes(H=H, G=G, d=d, S=S))


SIZE_MISTAKES = {
    "keys only": "You count one vector for each head. There are two: a key and a value.",
    "query heads": "You count a key and a value for every query head. Only the key/value heads "
    "are kept: use `n_kv_heads` heads, each `head_dim` wide.",
    "one layer": "You count one layer. Every layer has keys and values of its own.",
    "numbers": "You count numbers. Multiply by `bytes_per_number` to get bytes.",
    "one token": "You count one token. The cache holds every one of the `tokens`.",
    "model width": "You count H times too much, by using `dim` or by multiplying by `n_heads`. "
    "There are `n_kv_heads` heads, each `head_dim` wide.",
    "one head": "You count one head. There are `n_kv_heads` of them.",
    "no width": "You count vectors. Each one holds `head_dim` numbers.",
    "group size": "You multiply by H / G, which is how many query heads share one key. The number "
    "of key/value heads is G itself, `n_kv_heads`.",
    "queries too": "You count three vectors for each head. A query is used once and never kept.",
    "whole context": "You count `max_seq_len` tokens. Use the argument `tokens`.",
    "squared": "Your size grows with the square of `tokens`. That is the table of scores: the "
    "cache holds one key and one value for each token.",
    "bits": "You divide by 8, but `bytes_per_number` is already in bytes.",
    "two bytes": "You assume 2 bytes for each number. Use `bytes_per_number`.",
    "four bytes": "You assume 4 bytes for each number. Use `bytes_per_number`.",
}


def _flawed_size(slips: Slips, config: LlamaConfig, tokens: int, size: int) -> int:
    H, G = config.n_heads, config.n_kv_heads
    factors = {
        "keys only": 1 / 2,
        "query heads": H / G,
        "one layer": 1 / config.n_layers,
        "numbers": 1 / size,
        "one token": 1 / tokens,
        "model width": H,
        "one head": 1 / G,
        "no width": 1 / config.head_dim,
        "group size": H / G / G,
        "queries too": 3 / 2,
        "whole context": config.max_seq_len / tokens,
        "squared": tokens,
        "bits": 1 / 8,
        "two bytes": 2 / size,
        "four bytes": 4 / size,
    }
    return round(kv_cache_bytes(config, tokens, size) * math.prod(factors[s] for s in slips))


cache_bytes = Exercise(
    title="the size of the cache",
    reference=kv_cache_bytes,
    cases=_size_cases,
    flawed=_flawed_size,
    mistakes=SIZE_MISTAKES,
    errors={
        r"'LlamaConfig' object (has no attribute|is not subscriptable)": "The sizes that you need "
        "are `config.n_layers`, `config.n_kv_heads` and `config.head_dim`.",
    },
)

# Shared heads


def grouped_attention(
    q: Float[Tensor, "B H T d"], k: Float[Tensor, "B G T d"], v: Float[Tensor, "B G T d"]
) -> Float[Tensor, "B H T d"]:
    """The middle of `companion.model.llama.Attention`."""
    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, dim=1)
    v = v.repeat_interleave(group, dim=1)
    return plain_attention(q, k, v)


def _attend_cases() -> Iterator[Case]:
    for about, axes in {
        "three query heads to a group": Axes(B=5, H=6, G=2, T=7, d=8),
        "two query heads to a group": Axes(B=3, H=8, G=4, T=5, d=6),
        "one key/value head": Axes(B=2, H=3, G=1, T=5, d=4),
        "no sharing": Axes(B=2, H=3, G=3, T=4, d=6),
        "a single token": Axes(B=3, H=4, G=2, T=1, d=6),
    }.items():
        q, k, v = axes.randn("B H T d"), axes.randn("B G T d"), axes.randn("B G T d")
        yield Case(about, {"q": q, "k": k, "v": v}, axes)


SHARING_MISTAKES = {
    "tiled": "You deal the key/value heads out in turn, 0 1 0 1 0 1, as `repeat` and `h % G` do. "
    "Neighbours share: 0 0 0 1 1 1. Use `repeat_interleave`, or `h // (H // G)`.",
    "keys tiled": "Your values are shared rightly, but your keys go 0 1 0 1 0 1, so a head "
    "searches one group's keys and fetches another's values. Repeat both in the same way.",
    "values tiled": "Your keys are shared rightly, but your values go 0 1 0 1 0 1, so a head "
    "searches one group's keys and fetches another's values. Repeat both in the same way.",
    "first head": "Every query head reads key/value head 0. Head h should read h // (H // G).",
    "averaged": "You average the key/value heads into one. Keep all G, each for its own group.",
    "queries picked": "You keep one query head from each group. All H keep their own queries: it "
    "is the keys and values that are repeated.",
    "queries averaged": "You average each group's queries. All H heads keep their own: it is the "
    "keys and values that are repeated.",
    "queries cut": "You use only the first G query heads. All H attend, H / G to each key.",
    "results shuffled": "Each head's result is right, but the heads come out in the wrong order. "
    "A group's heads are neighbours: join them as (G, H/G), not (H/G, G).",
    "not joined": "Your result still has an axis for the groups. Flatten (G, H/G) back into H.",
    "root G": "You divide the scores by √G. It should be √d, the last axis of `q`.",
} | {
    slip: ATTEND_MISTAKES[slip]
    for slip in (
        *("no mask", "unscaled", "over d", "root H", "root D", "root T", "query axis"),
        *("hides past", "inverted", "hides self", "one ahead", "zero fill", "mask after"),
        *("mixes keys", "keys for values", "keys first", "returns weights"),
    )
}


def _flawed_grouped(slips: Slips, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    H, G, d = q.shape[1], k.shape[1], q.shape[3]

    def share(x: Tensor, name: str) -> Tensor:
        x = x[:, :1] if "first head" in slips else x
        x = x.mean(1, keepdim=True) if "averaged" in slips else x
        times = q.shape[1] // x.shape[1]
        if slips & {"tiled", f"{name} tiled"}:
            return x.repeat(1, times, 1, 1)
        return x.repeat_interleave(times, dim=1)

    q = q * (d / G) ** 0.5 if "root G" in slips else q
    groups = q.unflatten(1, (G, H // G))
    fewer = {
        "queries picked": groups[:, :, 0],
        "queries averaged": groups.mean(2),
        "queries cut": q[:, :G],
    }
    q = next((fewer[slip] for slip in fewer if slip in slips), q)
    found = flawed_attend(slips, q, share(k, "keys"), share(v, "values"))
    if "results shuffled" in slips:
        return found.unflatten(1, (G, -1)).transpose(1, 2).flatten(1, 2)
    return found.unflatten(1, (G, -1)) if "not joined" in slips else found


def _heads_clash(count: int) -> str:
    """The error when the first case's 6 query heads meet this many others."""
    return rf"tensor a \(6\) must match the size of tensor b \({count}\) at non-singleton \w+ 1"


attend = Exercise(
    title="grouped-query attention",
    reference=grouped_attention,
    cases=_attend_cases,
    flawed=_flawed_grouped,
    mistakes=SHARING_MISTAKES,
    errors={
        _heads_clash(2): "`k` or `v` still has G heads when it meets the H query heads. Repeat "
        "both of them, along the head axis, `dim=1`, and keep the results.",
        _heads_clash(4): "You repeat each key/value head G times. Each serves H // G query heads.",
        _heads_clash(12): "You repeat each key/value head H times. Each serves H // G query heads.",
        _heads_clash(0): "You repeat each key/value head G // H times, which is 0. Use H // G.",
        r"must match the size of tensor b \(\d+\) at non-singleton dimension 1": "The queries and "
        "the keys end up with different numbers of heads. Read H from `q` and G from `k`, and "
        "repeat each head of `k` and `v` H // G times.",
        r"range of \[-1, 0\]|at least 2 dimensional|Got 1-D": "Without `dim=`, "
        "`repeat_interleave` flattens the whole tensor. Give it the head axis, `dim=1`.",
        r"TypeError: (repeat\w*|view|reshape|expand)\(\)[^\n]*float": "A count must be a whole "
        "number, and `/` always gives a float. Use `H // G`.",
        r"expanded size of the tensor \(6\) must match the existing size \(2\)": "`expand` can "
        "stretch only an axis of size 1. Use `repeat_interleave`, or add an axis after G first.",
        r"IndexError: index \d+ is out of bounds for dimension \d with size 2": "You ask for a "
        "key/value head that does not exist, as `h` and `h // G` do. A group holds H // G "
        "query heads, so head h reads number h // (H // G).",
    },
    properties=[causal(), independent(0, "rows of the batch")],
)

# One block of the online softmax


def online_update(
    top: Float[Tensor, "B H T 1"],
    total: Float[Tensor, "B H T 1"],
    mix: Float[Tensor, "B H T d"],
    scores: Float[Tensor, "B H T S"],
    values: Float[Tensor, "B H S d"],
) -> tuple[Tensor, Tensor, Tensor]:
    new_top = torch.maximum(top, scores.amax(dim=-1, keepdim=True))
    shrink = (top - new_top).exp()
    shares = (scores - new_top).exp()
    total = shrink * total + shares.sum(dim=-1, keepdim=True)
    return new_top, total, shrink * mix + shares @ values


def _update_cases() -> Iterator[Case]:
    def random(axes: Axes) -> dict[str, Tensor]:
        column = axes.randn("B H T")[..., None]
        return {
            "top": column + 1,  # some rows of the block beat it, and some do not
            "total": 1 + torch.rand_like(column),
            "mix": axes.randn("B H T d"),
            "scores": axes.randn("B H T S"),
            "values": axes.randn("B H S d"),
        }

    usual = Axes(B=2, H=3, T=5, S=4, d=6)
    for axes in (usual, Axes(B=3, H=2, T=4, S=7, d=5), Axes(B=2, H=3, T=1, S=1, d=4)):
        yield Case("a block in the middle of a row", random(axes), axes)

    args = random(usual)
    empty = {name: torch.zeros_like(args[name]) for name in ("total", "mix")}
    empty["top"] = torch.full_like(args["top"], -math.inf)
    diagnosis = (
        "Your code fails on the first block, where `top` is −inf and the sums are 0. It needs no "
        "special case: `exp(top - new_top)` is then 0. Do not divide by the old `total`."
    )
    yield Case("the first block", args | empty, usual, diagnosis=diagnosis)

    masked = args["scores"].masked_fill(torch.ones(5, 4).triu(1).bool(), -math.inf)
    diagnosis = "Your code fails when a score is −inf. Its share should be exp(−inf), which is 0."
    yield Case("a masked block", args | {"scores": masked}, usual, diagnosis=diagnosis)

    diagnosis = (
        "Your code is right for scores near 0, and fails far from it, where `exp` overflows or "
        "gives 0. Subtract first and then take `exp`: `exp(a - b)`, never `exp(a) / exp(b)`."
    )
    for about, shift in {"very large scores": 200, "very negative scores": -200}.items():
        moved = {name: args[name] + shift for name in ("top", "scores")}
        yield Case(about, args | moved, usual, diagnosis=diagnosis, tolerance=1e-3)


UPDATE_MISTAKES = {
    "never shrunk": "You add to the old sums as they are, but they were measured against the old "
    "`top`. Multiply both by `exp(top - new_top)` first. If you do, check that `top` still holds "
    "its old value at that line.",
    "mix not shrunk": "You shrink `total` but not `mix`. Both were measured against the old `top`.",
    "total not shrunk": "You shrink `mix` but not `total`. Both were measured against the old "
    "`top`.",
    "grown": "Your correction is upside down: it grows the old sums. A higher top makes them "
    "smaller, by `exp(top - new_top)`.",
    "block top": "Your new top is the largest score of this block alone. It must be the largest so "
    "far: take `torch.maximum` of that and the old `top`.",
    "old top in shares": "You subtract the old `top` from this block's scores. Subtract the new "
    "one, so that old and new shares are measured against the same number.",
    "block top in shares": "You subtract this block's own maximum from its scores. Subtract the "
    "new top, so that old and new shares are measured against the same number.",
    "nothing subtracted": "You take `exp` of the scores as they are. Subtract the new top first.",
    "divided": "You divide `mix` by `total`. That happens once, after the last block: here, "
    "return the plain sum.",
    "softmax": "You take a softmax within the block, which makes every block count the same. Use "
    "`exp(scores - new_top)`, undivided.",
    "softmax for mix": "You weigh the values by a softmax within the block. Use the same undivided "
    "shares that you add to `total`.",
    "shrunk late": "You shrink after adding, so this block's shares shrink too. They already use "
    "the new top: shrink only the old sums.",
    "old top returned": "You return the old `top`. The sums are now measured against the new one, "
    "so return that.",
    "no exp": "You multiply the old sums by `top - new_top`. The factor is `exp` of that.",
    "ratio": "You multiply the old sums by `top / new_top`. The factor is `exp(top - new_top)`.",
    "total forgotten": "Your `total` holds this block alone. Add the old one, shrunk.",
    "mix forgotten": "Your `mix` holds this block alone. Add the old one, shrunk.",
    "scores for mix": "You weigh the values by the raw scores. Use their shares, "
    "`exp(scores - new_top)`.",
    "scores for total": "You add up the raw scores. `total` adds up their shares, "
    "`exp(scores - new_top)`.",
    "one top": "You take one maximum over the whole block. Each query has its own: use `dim=-1`, "
    "with `keepdim=True`.",
    "one total": "You add up the whole block at once. Each query has its own total: use `dim=-1`, "
    "with `keepdim=True`.",
    "scaled": "You divide the scores by √d. They arrive already scaled.",
    "block top in shrink": "You shrink by `exp(top - this block's maximum)`, which grows the sums "
    "when the old top is higher. Use the new top: `exp(top - new_top)`.",
    "lower top": "You keep the lower of the two tops. Use `torch.maximum`.",
    "shares negated": "You take `exp(new_top - scores)`, so the lowest score gets the largest "
    "share. It is `exp(scores - new_top)`.",
    "mean total": "You average this block's shares. `total` is their sum.",
    "wrong order": "Your results are in the wrong order. Return `top, total, mix`.",
}


def _flawed_update(
    slips: Slips, top: Tensor, total: Tensor, mix: Tensor, scores: Tensor, values: Tensor
) -> tuple[Tensor, ...]:
    def pick(right: Tensor, wrong: dict[str, Tensor]) -> Tensor:
        return next((wrong[slip] for slip in wrong if slip in slips), right)

    scores = pick(scores, {"scaled": scores / values.shape[-1] ** 0.5})
    highest = pick(scores.amax(-1, keepdim=True), {"one top": scores.max()})
    tops = {"block top": highest, "lower top": torch.minimum(top, highest)}
    new_top = pick(torch.maximum(top, highest), tops)
    gap, one, zero = top - new_top, torch.tensor(1.0), torch.tensor(0.0)
    gap = pick(gap, {"block top in shrink": top - highest})
    shrink = pick(
        gap.exp(),
        {"never shrunk": one, "grown": (-gap).exp(), "no exp": gap, "ratio": top / new_top},
    )
    base = pick(
        new_top,
        {"old top in shares": top, "block top in shares": highest, "nothing subtracted": zero},
    )
    shares = pick((scores - base).exp(), {"softmax": scores.softmax(-1)})
    shares = pick(shares, {"shares negated": (base - scores).exp()})
    late = pick(one, {"shrunk late": shrink})

    added = pick(shares, {"scores for total": scores, "mean total": shares / shares.shape[-1]})
    added = pick(added.sum(-1, keepdim=True), {"one total": added.sum()})
    total = total * pick(shrink, {"total not shrunk": one, "total forgotten": zero}) + late * added
    added = pick(shares, {"scores for mix": scores, "softmax for mix": scores.softmax(-1)}) @ values
    mix = mix * pick(shrink, {"mix not shrunk": one, "mix forgotten": zero}) + late * added

    new_top, mix = pick(new_top, {"old top returned": top}), pick(mix, {"divided": mix / total})
    return (new_top, mix, total) if "wrong order" in slips else (new_top, total, mix)


update = Exercise(
    title="one block of the online softmax",
    reference=online_update,
    cases=_update_cases,
    flawed=_flawed_update,
    mistakes=UPDATE_MISTAKES,
    errors={
        r"\n.*math\.exp": "`math.exp` takes one number, and every query has its own top. Use "
        "`torch.exp`.",
        r"\n.*\.item\(\)": "`.item()` gives one number, and every query has its own top. Keep "
        "tensors throughout: `scores.amax(dim=-1, keepdim=True)` has a maximum for each query.",
        r"Boolean value of Tensor": "Python's `max` and `if` want single numbers, and every query "
        "has its own top. Use `torch.maximum`.",
        r"must match the size of tensor.*\n.*(shares|weights|\bp|\)) \* values": "You multiply "
        "the shares and the values with `*`. A weighted sum over keys is a matrix product, `@`.",
        r"tensor a \((3|5)\) must match the size of tensor b \((2|3|5)\)": "A maximum or a sum has "
        "lost its last axis, and no longer lines up with (B, H, T, 1). Give it `keepdim=True`.",
    },
    gradients=False,  # FlashAttention has a backward pass of its own
)
