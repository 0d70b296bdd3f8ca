"""The block and the whole model: the attention layer, a block, the stack, and its parameters."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._model_attention import (
    ATTENTION_ERRORS,
    ATTENTION_MISTAKES,
    flawed_attention,
)
from companion.course.exercises._model_wiring import WIRING_MISTAKES, flawed_wiring
from companion.course.properties import causal
from companion.model.config import LlamaConfig
from companion.model.llama import Attention, Block, RMSNorm, rope_angles

SWAPPED_TURN = "You pass `sin` where `cos` belongs. The order is `x, cos, sin`."
NEEDS_ANGLES = {
    r"missing \d required positional arguments?: .*'sin'": "Attention needs RoPE's angles, so pass "
    "them on: the arguments are `x, cos, sin`.",
}


def _config(axes: Axes, **others: Any) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=axes.get("V", 1),
        dim=axes["D"],
        n_layers=axes.get("L", 1),
        n_heads=axes["H"],
        n_kv_heads=axes["G"],
        hidden_dim=axes.get("F", 0),
        **others,
    )


# The attention layer


def _attention_cases() -> Iterator[Case]:
    def case(about: str, axes: Axes, diagnosis: str = "") -> Case:
        angles = rope_angles(torch.arange(axes["T"]), axes["d"], theta=50.0)
        args = {"x": axes.randn("B T D"), "cos": angles.cos(), "sin": angles.sin()}
        return Case(about, args, axes, init=(_config(axes),), diagnosis=diagnosis)

    yield case("two query heads to a group", Axes(B=3, T=5, D=32, H=4, G=2, d=8))
    yield case("one key/value head", Axes(B=2, T=7, D=18, H=3, G=1, d=6))
    yield case("no sharing", Axes(B=5, T=6, D=8, H=2, G=2, d=4))
    lost_axis = "Your layer fails when B and T are 1. Does a `squeeze` remove one of those axes?"
    yield case("a single token", Axes(B=1, T=1, D=24, H=6, G=2, d=4), lost_axis)


attention = Exercise(
    title="the attention layer",
    reference=Attention,
    cases=_attention_cases,
    flawed=flawed_attention,
    mistakes=ATTENTION_MISTAKES,
    errors=ATTENTION_ERRORS,
    properties=[causal()],
)

# The block


def _block_cases() -> Iterator[Case]:
    for about, axes in {
        "random vectors": Axes(B=3, T=5, D=24, H=4, G=2, d=6, F=28),
        "another shape": Axes(B=2, T=7, D=12, H=3, G=1, d=4, F=20),
        "a single token": Axes(B=2, T=1, D=24, H=3, G=3, d=8, F=10),
    }.items():
        angles = rope_angles(torch.arange(axes["T"]), axes["d"])
        args = {"x": 2 * axes.randn("B T D"), "cos": angles.cos(), "sin": angles.sin()}
        yield Case(about, args, axes, init=(_config(axes),))


def _flawed_block(slips: Slips, block: Block, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if "sin and cos" in slips:
        cos, sin = sin, cos
    norms = block.input_layernorm, block.post_attention_layernorm
    return flawed_wiring(slips, x, norms, lambda x: block.self_attn(x, cos, sin), block.mlp)


block = Exercise(
    title="the block",
    reference=Block,
    cases=_block_cases,
    flawed=_flawed_block,
    mistakes=WIRING_MISTAKES | {"sin and cos": SWAPPED_TURN},
    errors=NEEDS_ANGLES
    | {
        r"(SwiGLU|RMSNorm)\.forward\(\) takes 2": "Only attention needs `cos` and `sin`. The MLP "
        "and the norms take `x` alone.",
        r"(Attention|SwiGLU|RMSNorm)\.__init__\(\)": "Calling a class builds a new layer. Call "
        "the ones that `__init__` has made, such as `self.self_attn` and `self.mlp`.",
    },
)

# The model


class Llama(nn.Module):
    """`companion.model.Llama` in one class, with no cache and PyTorch's own first weights."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B T V"]:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        angles = rope_angles(positions, self.config.head_dim, self.config.rope_theta)
        cos, sin = angles.cos(), angles.sin()
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x, cos, sin)
        return self.lm_head(self.norm(x))


def _llama_cases() -> Iterator[Case]:
    for about, axes, tied in [
        ("a head with its own weights", Axes(B=2, T=5, V=17, D=24, H=4, G=1, d=6, F=9, L=3), False),
        ("a tied head", Axes(B=5, T=7, V=11, D=12, H=3, G=1, d=4, F=10, L=2), True),
    ]:
        config = _config(axes, tie_embeddings=tied, rope_theta=50.0, max_seq_len=13)
        tokens = torch.randint(axes["V"], (axes["B"], axes["T"]))
        yield Case(about, {"tokens": tokens}, axes, init=(config,))


LLAMA_MISTAKES = {
    "no final norm": "The head reads the raw stream, which has grown with every block. Apply "
    "`self.norm` first.",
    "default theta": "You leave `theta` at its default. Pass `self.config.rope_theta`: a model "
    "trained with another value would run, and be quietly worse.",
    "added twice": "You add each block's result to `x`. A block returns the stream with its sums "
    "already made, so write `x = block(x, cos, sin)`.",
    "softmax": "You return probabilities. Return the logits: the loss applies its own softmax.",
    "not chained": "Every block gets the embeddings, and only the last one's result is kept. Feed "
    "each block's result to the next.",
    "norm in the loop": "You apply `self.norm` after every block. It belongs once, after the loop.",
    "no head": "You return the stream, (B, T, D). `self.lm_head` turns it into logits, (B, T, V).",
    "last token": "You return logits for the last position only. Keep all T: each is a training "
    "example.",
    "sin and cos": SWAPPED_TURN,
    "raw angles": "You pass the angles themselves. A block wants `angles.cos()` and "
    "`angles.sin()`.",
    "model width": "You make angles for the model's width, `dim`. RoPE turns one head at a time, "
    "so use `head_dim`.",
    "batch positions": "You count positions along the batch axis. `tokens` is (B, T), so T is "
    "`tokens.shape[1]`.",
    "all positions": "You make angles for `max_seq_len` positions. Make them for this text's T.",
    "one position short": "You make T − 1 positions. `torch.arange(T)` already stops at T − 1.",
    "ids as positions": "You give `rope_angles` the token ids. It wants their positions, "
    "`torch.arange(T)`.",
    "norm first": "You apply `self.norm` before the blocks. It belongs after them, just before the "
    "head.",
    "norm last": "You apply `self.norm` to the logits. It belongs on the stream, before the head.",
    "first block": "Only the first block runs. Is your `return` inside the loop?",
    "no blocks": "The blocks leave no trace. A block returns a new stream, so keep it: "
    "`x = block(x, cos, sin)`.",
    "always tied": "You score with the embedding table, which is right only when the head is tied. "
    "`self.lm_head` is right in both cases.",
    "log softmax": "You return log-probabilities. Return the head's result as it is.",
    "argmax": "You pick the best token. Return all V logits, and leave the choice to the caller.",
    "scaled embeddings": "You multiply the embeddings by √D. The first Transformer did, but a "
    "Llama does not.",
    "first ids as positions": "You give `rope_angles` the first text's ids. It wants their "
    "positions, `torch.arange(T)`.",
    "no last block": "The last block never runs. Loop over all of `self.layers`.",
    "no first block": "The first block never runs. Loop over all of `self.layers`, from 0.",
    "one block repeated": "You run the first block again and again. Each has its own weights: "
    "loop over `self.layers`.",
    "cos twice": "You pass the cosines twice. The second should be `angles.sin()`.",
}


def _flawed_turn(slips: Slips, config: LlamaConfig, tokens: Tensor) -> tuple[Tensor, Tensor]:
    count = tokens.shape[0 if "batch positions" in slips else 1]
    count -= "one position short" in slips
    positions = torch.arange(config.max_seq_len if "all positions" in slips else count)
    positions = tokens[0] if "first ids as positions" in slips else positions
    angles = rope_angles(
        tokens if "ids as positions" in slips else positions,
        config.dim if "model width" in slips else config.head_dim,
        10_000.0 if "default theta" in slips else config.rope_theta,
    )
    if "cos twice" in slips:
        return angles.cos(), angles.cos()
    if "raw angles" in slips:
        return angles, angles
    return (angles.sin(), angles.cos()) if "sin and cos" in slips else (angles.cos(), angles.sin())


def _flawed_llama(slips: Slips, model: Llama, tokens: Tensor) -> Tensor:
    cos, sin = _flawed_turn(slips, model.config, tokens)
    x = model.embed_tokens(tokens)
    x = x * model.config.dim**0.5 if "scaled embeddings" in slips else x
    x = start = model.norm(x) if "norm first" in slips else x
    depth = 0 if "no blocks" in slips else 1 if "first block" in slips else None
    depth = -1 if "no last block" in slips else depth
    layers = list(model.layers)[int("no first block" in slips) : depth]
    for layer in layers[:1] * len(layers) if "one block repeated" in slips else layers:
        result = layer(start if "not chained" in slips else x, cos, sin)
        x = x + result if "added twice" in slips else result
        x = model.norm(x) if "norm in the loop" in slips else x
    if not slips & {"no final norm", "norm in the loop", "norm first", "norm last"}:
        x = model.norm(x)
    if "no head" in slips:
        return x

    logits = x @ model.embed_tokens.weight.T if "always tied" in slips else model.lm_head(x)
    logits = model.norm(logits) if "norm last" in slips else logits
    logits = logits[:, -1] if "last token" in slips else logits
    logits = logits.softmax(-1) if "softmax" in slips else logits
    logits = logits.log_softmax(-1) if "log softmax" in slips else logits
    return logits.argmax(-1) if "argmax" in slips else logits


llama = Exercise(
    title="the whole model",
    reference=Llama,
    cases=_llama_cases,
    flawed=_flawed_llama,
    mistakes=LLAMA_MISTAKES,
    errors=NEEDS_ANGLES
    | {
        r"\[ModuleList\] is missing|_forward_unimplemented": "A `ModuleList` only holds the "
        "blocks, and cannot be called. Loop over it.",
        # The `rope_angles` that fails may be the course's or the reader's.
        r"'int' object (has no attribute 'device'|(has no|is not).*\n.*positions)": "`rope_angles` "
        "wants the positions themselves, `torch.arange(T)`, and not their count.",
        r"'(range|list|torch.Size)' object has no attribute ('device'|.*\n.*positions)|"
        r"(range|list) indices must be.*\n.*positions": "`rope_angles` wants the positions as a "
        "tensor. Make them with `torch.arange(T)`.",
        r"missing \d required positional arguments?: .*'theta'": "`rope_angles` takes three "
        "arguments: the positions, `self.config.head_dim` and `self.config.rope_theta`.",
        r"values to unpack.*\n.*=\s*rope_angles\(": "`rope_angles` returns one tensor of angles, "
        "not a pair. Take its `.cos()` and `.sin()` yourself.",
        r"Scalar.*\n.*math\.(cos|sin)|scalars.*\n.*math\.(cos|sin)": "`math` works on one number "
        "at a time. For a tensor, use `angles.cos()` and `angles.sin()`.",
        r"name 'config' is not defined": "`config` is an argument of `__init__` alone. In "
        "`forward`, it is `self.config`.",
        r"'LlamaConfig' object": "The two fields that you need are `self.config.head_dim` and "
        "`self.config.rope_theta`.",
    },
)

# Counting


def count_parameters(config: LlamaConfig) -> int:
    D, d = config.dim, config.head_dim
    attention = 2 * D * config.n_heads * d + 2 * D * config.n_kv_heads * d
    per_block = attention + 3 * D * config.hidden_dim + 2 * D
    tables = 1 if config.tie_embeddings else 2
    return tables * config.vocab_size * D + config.n_layers * per_block + D


def _count_cases() -> Iterator[Case]:
    for about, axes, tied in [
        ("a tied head", Axes(V=101, D=24, L=5, H=6, G=2, d=4, F=59), True),
        ("a head with its own weights", Axes(V=211, D=72, L=7, H=12, G=3, d=6, F=131), False),
        ("as many key/value heads as heads", Axes(V=53, D=40, L=3, H=4, G=4, d=10, F=97), True),
    ]:
        yield Case(about, {"config": _config(axes, tie_embeddings=tied)}, axes)


COUNT_MISTAKES = {
    "no final norm": "You miss the final norm, which has D gains.",
    "full keys": "You count `k_proj` and `v_proj` as D × D. They make only G heads, so each is "
    "D × G·d.",
    "tied twice": "You count the head even when it is tied. Then it is the embedding table, and "
    "adds nothing.",
    "never untied": "You never count the head. Unless `config.tie_embeddings` is set, it is a "
    "second V × D matrix.",
    "two mlp matrices": "You count two matrices in the MLP. SwiGLU has three: gate, up and down.",
    "one norm": "You count one norm in a block. It has two, each with D gains.",
    "no block norms": "You miss the norms in the blocks. Each block has two, with D gains each.",
    "no o_proj": "You miss one D × D matrix in attention. `q_proj` is one, and `o_proj` another.",
    "one of k and v": "You count one D × G·d matrix. There are two, `k_proj` and `v_proj`.",
    "one block": "You count one block. There are `config.n_layers`, each with its own weights.",
    "tie reversed": "You have the tie the wrong way round: a tied head adds nothing, and an untied "
    "one adds V × D.",
    "norm biases": "You count 2·D for a norm. RMSNorm has gains and no bias, so it has D.",
    "narrow o_proj": "You give three of attention's matrices the narrow width G·d. Only `k_proj` "
    "and `v_proj` have it: `q_proj` and `o_proj` are D × D.",
    "no table": "You miss the embedding table, V × D.",
    "four times": "You take the MLP to be 4·D wide. Read its width from `config.hidden_dim`.",
    "biases": "You count biases. No matrix in a Llama has one.",
    "one kv head": "You count `k_proj` and `v_proj` as D × d, which is one head. They make G.",
    "kv heads as width": "You count `k_proj` and `v_proj` as D × G. Each of the G heads is d wide.",
    "table per block": "You multiply the embedding table by the number of blocks. There is one.",
    "one query head": "You count `q_proj` and `o_proj` as D × d, which is one head. They serve all "
    "H, so each is D × D.",
    "square keys": "You count `k_proj` and `v_proj` as G·d × G·d. They read the whole stream, so "
    "each is D × G·d.",
    "three norms": "You count the final norm in every block. There is one, after the last block.",
    "one mlp": "You count the MLP once, but every block has its own. Check the brackets around "
    "what you multiply by `config.n_layers`.",
    "norms once": "You count the blocks' two norms once, but every block has its own. Check the "
    "brackets around what you multiply by `config.n_layers`.",
    "positions": "You count a table of positions. RoPE is computed, and has no parameters.",
}


def _flawed_count(slips: Slips, config: LlamaConfig) -> int:
    def pick(usual: int, instead: dict[str, int]) -> int:
        return next((instead[slip] for slip in instead if slip in slips), usual)

    D, G, d = config.dim, config.n_kv_heads, config.head_dim
    kv = pick(G * d, {"full keys": D, "one kv head": d, "kv heads as width": G})
    hidden = pick(config.hidden_dim, {"four times": 4 * D})
    norm = pick(D, {"norm biases": 2 * D})
    q = pick(D, {"one query head": d})
    L = pick(config.n_layers, {"one block": 1})
    mlps = D * hidden * pick(3, {"two mlp matrices": 2}) * pick(L, {"one mlp": 1})
    norms = norm * pick(2, {"one norm": 1, "no block norms": 0}) * pick(L, {"norms once": 1})
    attention = (
        D * (q + pick(q, {"no o_proj": 0, "narrow o_proj": G * d}))
        + pick(D, {"square keys": kv}) * kv * pick(2, {"one of k and v": 1})
        + pick(0, {"biases": 3 * D + 2 * kv + 2 * hidden})
    )
    tied = int(config.tie_embeddings)
    tables = pick(1, {"no table": 0, "table per block": config.n_layers})
    tables += pick(1 - tied, {"tied twice": 1, "never untied": 0, "tie reversed": tied})
    return (
        tables * config.vocab_size * D
        + (L * attention + mlps + norms)
        + pick(norm, {"no final norm": 0, "three norms": L * norm})
        + pick(0, {"positions": config.max_seq_len * D})
    )


parameters = Exercise(
    title="counting parameters",
    reference=count_parameters,
    cases=_count_cases,
    flawed=_flawed_count,
    mistakes=COUNT_MISTAKES,
    errors={
        r"'LlamaConfig' object": "The config's fields are `vocab_size`, `dim`, `n_layers`, "
        "`n_heads`, `n_kv_heads`, `head_dim`, `hidden_dim` and `tie_embeddings`. Read them with a "
        "dot.",
    },
)
