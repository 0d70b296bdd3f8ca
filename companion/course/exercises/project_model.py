"""The project of Part 2: a whole Llama from a blank page, checked in six stages."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._model_wiring import WIRING_MISTAKES, flawed_wiring
from companion.course.properties import causal, independent
from companion.model import llama as ours
from companion.model.config import LlamaConfig

ERRORS = {
    r"'LlamaConfig' object": "Read the config with a dot, and by the names in the specification.",
    r"forward\(\) missing \d required": "In this project every `forward` takes one tensor. "
    "Attention calls `rope` itself, so no angles are passed in.",
    r"name 'config' is not defined": "`config` is an argument of `__init__` alone. Store what "
    "`forward` needs on `self`.",
}
DEFAULT_EPS = "A norm runs with its default `eps`. Build each one with `config.norm_eps`."


def _config(axes: Axes, tied: bool = False) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=axes.get("V", 1),
        dim=axes["D"],
        n_layers=axes.get("L", 1),
        n_heads=axes["H"],
        n_kv_heads=axes["G"],
        head_dim=axes["d"],
        hidden_dim=axes.get("F", 1),
        norm_eps=0.1,
        rope_theta=50.0,
        tie_embeddings=tied,
    )


def _with_default_eps(norm: ours.RMSNorm, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, eps=1e-5)


# RMSNorm


def _norm_cases() -> Iterator[Case]:
    for about, axes, eps in [
        ("random vectors, with a large eps", Axes(B=2, T=5, D=12), 0.1),
        ("a single token", Axes(B=3, T=1, D=7), 1e-5),
    ]:
        yield Case(about, {"x": 2 * axes.randn("B T D") + 1}, axes, init=(axes["D"], eps))


def _flawed_norm(slips: Slips, norm: ours.RMSNorm, x: Tensor) -> Tensor:
    eps = 1e-5 if "fixed eps" in slips else norm.eps
    x = x - x.mean(-1, keepdim=True) if "centred" in slips else x
    axes = (0, 1, 2) if "everything" in slips else (1,) if "token axis" in slips else (2,)
    square = x.square().mean(axes, keepdim=True) * (x.shape[-1] if "sum" in slips else 1)
    square = x.mean(axes, keepdim=True).square() if "mean squared" in slips else square
    square = x.var(axes, keepdim=True) if "variance" in slips else square
    size = square.sqrt() + eps if "eps outside" in slips else (square + eps).sqrt()
    size = square + eps if "no root" in slips else size
    size = square.sqrt() if "eps last" in slips else size
    unit = x * size if "multiplied" in slips else x / size
    unit = unit + eps if "eps last" in slips else unit
    if "gain added" in slips:
        return norm.weight + unit
    return unit if "no gain" in slips else norm.weight * unit


def _starts_at_one(norm: nn.Module) -> str | None:
    if list(dict(norm.named_parameters())) != ["weight"]:
        return "Call the gain `weight`: real weights are loaded by name."
    return None if (norm.get_parameter("weight") == 1).all() else "Start every gain at 1."


norm = Exercise(
    title="stage 1, RMSNorm",
    reference=ours.RMSNorm,
    cases=_norm_cases,
    flawed=_flawed_norm,
    mistakes={
        "eps outside": "You add `eps` after the square root. Add it to the mean square, inside.",
        "sum": "You add up the squares. Take their mean.",
        "no gain": "You never multiply by `weight`.",
        "no root": "You divide by the mean square. Divide by its square root.",
        "centred": "You subtract the mean, as LayerNorm does. RMSNorm only rescales.",
        "everything": "You take one mean of the whole tensor. Each token has its own: use "
        "`dim=-1, keepdim=True`.",
        "token axis": "Your mean runs over the tokens. It should run over the last axis.",
        "multiplied": "You multiply by the root mean square. Divide by it: `rsqrt` is 1 / sqrt.",
        "mean squared": "You square the mean. Square each number first, and then take the mean.",
        "variance": "You use `var` or `std`, which measure from the mean. Take the mean of the "
        "squares.",
        "eps last": "You add `eps` after dividing. It belongs under the root, with the mean "
        "square.",
        "gain added": "You add `weight`. It holds gains, so multiply by it.",
        "fixed eps": "You use a tiny `eps` of your own, or none. Use the one given to `__init__`.",
    },
    at_start=_starts_at_one,
)

# RoPE


def rotate(x: Float[Tensor, "B H T d"], theta: float) -> Float[Tensor, "B H T d"]:
    angles = ours.rope_angles(torch.arange(x.shape[2], device=x.device), x.shape[3], theta)
    return ours.apply_rope(x, angles.cos(), angles.sin())


def _rope_cases() -> Iterator[Case]:
    for about, axes, theta in [
        ("five tokens", Axes(B=2, H=3, T=5, d=8), 50.0),
        ("four tokens", Axes(B=3, H=2, T=4, d=10), 10_000.0),
        ("a single token", Axes(B=2, H=3, T=1, d=4), 50.0),
    ]:
        yield Case(about, {"x": axes.randn("B H T d"), "theta": theta}, axes)


def _flawed_rope(slips: Slips, x: Tensor, theta: float) -> Tensor:
    T, d = x.shape[2:]
    exponents = torch.arange(d // 2) * (1 if "half exponent" in slips else 2) / d
    exponents = 2 * exponents if "double exponent" in slips else exponents
    exponents = exponents.floor() if "floored" in slips else exponents
    theta = 10_000.0 if "fixed theta" in slips else theta
    speeds = theta ** (exponents if "growing" in slips else -exponents)
    speeds = d / theta ** (exponents * d) if "brackets" in slips else speeds
    angles = (torch.arange(T) + ("from one" in slips))[:, None] * speeds
    cos, sin = angles.cos(), -angles.sin() if "backwards" in slips else angles.sin()
    cos, sin = (sin, cos) if "sin and cos" in slips else (cos, sin)
    a, b = (x[..., 0::2], x[..., 1::2]) if "neighbours" in slips else x.chunk(2, dim=-1)
    first = a * cos + b * sin if "no minus" in slips else a * cos - b * sin
    second = b * cos + (first if "overwritten" in slips else a) * sin
    second = b * cos - a * sin if "two minuses" in slips else second
    second = a * cos + b * sin if "second mixed" in slips else second
    if slips & {"neighbours", "interleaved"}:
        return torch.stack([first, second], dim=-1).flatten(-2)
    return torch.cat([first, second], dim=-1)


ROPE_MISTAKES = {
    "neighbours": "Your RoPE pairs each number with its neighbour. SmolLM2's weights pair number i "
    "with number i + d/2.",
    "fixed theta": "Your RoPE always uses a theta of 10,000. Use the one that is given.",
    "backwards": "Your RoPE rotates the wrong way. The pair (a, b) becomes "
    "(a cos − b sin, b cos + a sin).",
    "half exponent": "Your RoPE's exponent is i / d. It should be 2i / d.",
    "double exponent": "Your RoPE's exponent is 4i / d. It should be 2i / d, and "
    "`arange(0, d, 2)` is 2i already.",
    "floored": "Your RoPE rotates every pair at the same speed. In the exponent 2i / d, divide "
    "with `/`, and not `//`.",
    "brackets": "Your RoPE divides the power by d. The whole of 2i / d is the exponent, so put it "
    "in brackets.",
    "two minuses": "Your RoPE subtracts in both halves. The second is b cos + a sin.",
    "second mixed": "Your RoPE's second half is a cos + b sin. It should be b cos + a sin.",
    "growing": "Your RoPE multiplies the position by theta^(2i/d). Divide by it.",
    "no minus": "Your RoPE has no minus sign, so it is not a rotation. The first half is "
    "a cos − b sin.",
    "sin and cos": "In your RoPE, the sines and the cosines have changed places.",
    "interleaved": "Your RoPE rotates the right pairs, but interleaves the results. Join the "
    "two halves with `torch.cat`, and not `stack`.",
    "overwritten": "Your RoPE makes the second half from the new first half. Use the old one.",
}

rope = Exercise(
    title="stage 2, RoPE",
    reference=rotate,
    cases=_rope_cases,
    flawed=_flawed_rope,
    mistakes=ROPE_MISTAKES | {"from one": "Your positions start at 1. They start at 0."},
)

# Attention


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        D, d = config.dim, config.head_dim
        self.q_proj = nn.Linear(D, config.n_heads * d, bias=False)
        self.k_proj = nn.Linear(D, config.n_kv_heads * d, bias=False)
        self.v_proj = nn.Linear(D, config.n_kv_heads * d, bias=False)
        self.o_proj = nn.Linear(config.n_heads * d, D, bias=False)

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        q, k, v = (
            proj(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, self.config.rope_theta), rotate(k, self.config.rope_theta)
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        return self.o_proj(ours.plain_attention(q, k, v).transpose(1, 2).flatten(2))


def _attention_cases() -> Iterator[Case]:
    for about, axes in {
        "six query heads on two key/value heads": Axes(B=3, T=5, D=24, H=6, G=2, d=4),
        "as many key/value heads as query heads": Axes(B=2, T=4, D=18, H=3, G=3, d=6),
        "a single token": Axes(B=3, T=1, D=16, H=4, G=2, d=4),
    }.items():
        yield Case(about, {"x": axes.randn("B T D")}, axes, init=(_config(axes),))


def _flawed_attention(slips: Slips, layer: Attention, x: Tensor) -> Tensor:
    (B, T, D), config = x.shape, layer.config
    d, group = config.head_dim, config.n_heads // config.n_kv_heads

    def split(y: Tensor) -> Tensor:
        return y.view(B, -1, T, d) if "split" in slips else y.view(B, T, -1, d).transpose(1, 2)

    def repeat(y: Tensor) -> Tensor:
        return y.repeat(1, group, 1, 1) if "tiled" in slips else y.repeat_interleave(group, dim=1)

    turn = partial(_flawed_rope, slips, theta=config.rope_theta)
    q, k, v = split(layer.q_proj(x)), split(layer.k_proj(x)), split(layer.v_proj(x))
    v = k if "values from keys" in slips else v
    q = q if slips & {"no rope", "keys only"} else turn(q)
    k = k if slips & {"no rope", "queries only"} else turn(k)
    v = turn(v) if "values" in slips else v

    scale = 1 if "unscaled" in slips else d if "by d" in slips else math.sqrt(d)
    scores = q @ repeat(k).mT / (math.sqrt(D) if "by width" in slips else scale)
    future = torch.ones(T, T, dtype=torch.bool).triu(0 if "hides self" in slips else 1)
    future = future.T if "upside down" in slips else future
    if "no mask" not in slips:
        scores = scores.masked_fill(future, 0 if "zero fill" in slips else -math.inf)
    weights = scores.softmax(-2 if "query axis" in slips else -1)
    if "masked late" in slips:
        weights = (q @ repeat(k).mT / scale).softmax(-1).masked_fill(future, 0)
    heads = weights @ repeat(v)
    joined = (heads if "joined" in slips else heads.transpose(1, 2)).reshape(B, T, -1)
    return joined if "no o_proj" in slips else layer.o_proj(joined)


attention = Exercise(
    title="stage 3, attention",
    reference=Attention,
    cases=_attention_cases,
    flawed=_flawed_attention,
    mistakes={
        "no mask": "You have no causal mask, so each token sees the ones after it.",
        "tiled": "You repeat the key/value heads as 0, 1, 0, 1. Neighbouring query heads share "
        "one, so it should be 0, 0, 1, 1: use `repeat_interleave`.",
        "no rope": "You never apply RoPE. Rotate the queries and the keys.",
        "unscaled": "Your scores are not divided by √d.",
        "by width": "You divide the scores by √D. Use one head's width, `head_dim`.",
        "by d": "You divide the scores by d. Divide by its square root.",
        "split": "You reshape straight to (B, H, T, d), which mixes tokens. Reshape to "
        "(B, T, H, d), and then transpose.",
        "joined": "You join the heads without moving T back before H. Transpose, and then reshape.",
        "values": "You rotate the values too. Only queries and keys carry position.",
        "queries only": "You rotate only the queries. Rotate the keys too.",
        "keys only": "You rotate only the keys. Rotate the queries too.",
        "no o_proj": "You never apply `o_proj` to the joined heads.",
        "query axis": "Your softmax runs over the queries. It should run over the keys, the last "
        "axis.",
        "zero fill": "You set the future's scores to 0, which still gets weight. Use −inf.",
        "hides self": "Your mask hides each token from itself, so the first has nothing to see.",
        "masked late": "You mask after the softmax, so the weights no longer add up to 1. Set the "
        "future's scores to −inf before it.",
        "values from keys": "Your values come from `k_proj`. They have a matrix of their own, "
        "`v_proj`.",
        "upside down": "Your mask hides the past and shows the future.",
    }
    | {slip: ROPE_MISTAKES[slip] for slip in ("neighbours", "fixed theta", "backwards")},
    errors=ERRORS,
    properties=[causal(), independent(0, "rows of the batch")],
)

# The MLP


def _mlp_cases() -> Iterator[Case]:
    for about, axes in {
        "random vectors": Axes(B=2, T=5, D=6, F=11),
        "a single token": Axes(B=3, T=1, D=7, F=4),
    }.items():
        yield Case(about, {"x": 2 * axes.randn("B T D")}, axes, init=(axes["D"], axes["F"]))


def _flawed_mlp(slips: Slips, mlp: ours.SwiGLU, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    gate, up = (up, gate) if "swapped" in slips else (gate, up)
    up = gate if "gate twice" in slips else F.silu(up) if "both" in slips else up
    others = {"sigmoid": gate.sigmoid(), "relu": gate.relu(), "gelu": F.gelu(gate), "bare": gate}
    opened = next((others[slip] for slip in others if slip in slips), F.silu(gate))
    hidden = opened + up if "added" in slips else opened * up
    result = mlp.down_proj(F.silu(gate * up) if "late" in slips else hidden)
    return x + result if "residual" in slips else result


mlp = Exercise(
    title="stage 4, SwiGLU",
    reference=ours.SwiGLU,
    cases=_mlp_cases,
    flawed=_flawed_mlp,
    mistakes={
        "swapped": "You apply SiLU to `up_proj`. It belongs on `gate_proj`.",
        "late": "You apply SiLU to the product. Apply it to the gate alone, and then multiply.",
        "sigmoid": "Your activation is the sigmoid. SiLU is z times the sigmoid of z.",
        "relu": "Your activation is ReLU. A Llama uses SiLU.",
        "gelu": "Your activation is GELU. A Llama uses SiLU.",
        "gate twice": "Both of your branches come from `gate_proj`. The second needs `up_proj`.",
        "both": "You apply SiLU to both branches. Leave the result of `up_proj` as it is.",
        "bare": "You have no activation. Apply SiLU to the gate.",
        "added": "You add the two branches. Multiply them.",
        "residual": "You add `x` to the result. The block does that, so it would be added twice.",
    },
)

# The block


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = ours.RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = ours.RMSNorm(config.dim, config.norm_eps)
        self.mlp = ours.SwiGLU(config.dim, config.hidden_dim)

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def _block_cases() -> Iterator[Case]:
    for about, axes in {
        "random vectors": Axes(B=3, T=5, D=24, H=4, G=2, d=6, F=28),
        "another shape": Axes(B=2, T=6, D=12, H=3, G=1, d=4, F=20),
    }.items():
        yield Case(about, {"x": 2 * axes.randn("B T D")}, axes, init=(_config(axes),))


def _flawed_block(slips: Slips, block: Block, x: Tensor) -> Tensor:
    first, second = (
        partial(_with_default_eps, each) if "default eps" in slips else each
        for each in (block.input_layernorm, block.post_attention_layernorm)
    )
    return flawed_wiring(slips, x, (first, second), block.self_attn, block.mlp)


block = Exercise(
    title="stage 5, the block",
    reference=Block,
    cases=_block_cases,
    flawed=_flawed_block,
    mistakes={"default eps": DEFAULT_EPS} | WIRING_MISTAKES,
    errors=ERRORS,
)

# The model


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = ours.RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B T V"]:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


def _llama_cases() -> Iterator[Case]:
    for about, axes, tied in [
        ("a head with its own weights", Axes(B=2, T=5, V=17, D=24, H=4, G=1, d=6, F=9, L=3), False),
        ("a tied head", Axes(B=5, T=6, V=11, D=12, H=3, G=1, d=4, F=10, L=2), True),
    ]:
        tokens = torch.randint(axes["V"], (axes["B"], axes["T"]))
        tokens[0, 1] = 0
        yield Case(about, {"tokens": tokens}, axes, init=(_config(axes, tied),))


def _flawed_llama(slips: Slips, model: Llama, tokens: Tensor) -> Tensor:
    x = start = model.embed_tokens(tokens)
    for layer in list(model.layers)[: 1 if "first block" in slips else None]:
        result = layer(start if "not chained" in slips else x)
        x = x + result if "added twice" in slips else result
        x = model.norm(x) if "norm in the loop" in slips else x
    if not slips & {"no final norm", "norm in the loop"}:
        x = _with_default_eps(model.norm, x) if "default eps" in slips else model.norm(x)
    if "no head" in slips:
        return x
    logits = x @ model.embed_tokens.weight.T if "always tied" in slips else model.lm_head(x)
    logits = logits[:, -1] if "last token" in slips else logits
    return logits.softmax(-1) if "softmax" in slips else logits


def _has_the_names(model: nn.Module) -> str | None:
    names = dict(model.named_parameters(remove_duplicate=False))
    for name in ("embed_tokens.weight", "norm.weight", "lm_head.weight"):
        if name not in names:
            return f"Your model has no `{name}`, and real weights are loaded by name."
    return None


llama = Exercise(
    title="stage 6, the whole model",
    reference=Llama,
    cases=_llama_cases,
    flawed=_flawed_llama,
    mistakes={
        "no final norm": "You never apply `norm`. It goes between the last block and the head.",
        "default eps": DEFAULT_EPS,
        "added twice": "You add each block's result to `x`. The block has made its own sums, so "
        "write `x = block(x)`.",
        "softmax": "You return probabilities. Return the logits.",
        "last token": "You return logits for the last position only. Keep all T.",
        "no head": "You return vectors of width D. `lm_head` turns them into logits.",
        "not chained": "Every block gets the embeddings. Feed each block's result to the next.",
        "norm in the loop": "You apply `norm` after every block. It belongs once, after the loop.",
        "first block": "Only the first block runs. Is your `return` inside the loop?",
        "always tied": "You always score with the embedding table. Unless "
        "`config.tie_embeddings` is set, the head has weights of its own.",
    },
    errors=ERRORS
    | {r"\[ModuleList\] is missing": "A `ModuleList` cannot be called. Loop over its blocks."},
    at_start=_has_the_names,
)
