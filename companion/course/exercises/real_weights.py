"""Real weights: read a safetensors file, run a block from its tensors, and find a fault."""

import json
from collections.abc import Iterator
from functools import partial

import torch
from jaxtyping import Float
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._model_wiring import WIRING_MISTAKES, flawed_wiring
from companion.course.exercises._real_weights_fault import FAULT_MISTAKES, flawed_fault
from companion.model.config import LlamaConfig
from companion.model.llama import Block, apply_rope, rope_angles

# Reading

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_tensor(data: bytes, name: str) -> Tensor:
    n = int.from_bytes(data[:8], "little")
    entry = json.loads(data[8 : 8 + n])[name]
    begin, end = (8 + n + offset for offset in entry["data_offsets"])
    flat = torch.frombuffer(bytearray(data[begin:end]), dtype=DTYPES[entry["dtype"]])
    return flat.reshape(entry["shape"]).float()


def _read_cases() -> Iterator[Case]:
    tensors = {
        "a": torch.randn(4, 6),
        "b": torch.randn(3, 8),
        "c": torch.randn(2, 10).bfloat16(),
        "d": torch.randn(14).bfloat16(),
        "e": torch.randn(2, 3, 4).half(),
        "z": torch.randn(400).half(),
    }
    data = save(tensors, metadata={"format": "pt"})
    for about, name in {
        "a float32 matrix, second in its file": "b",
        "a bfloat16 matrix": "c",
        "a bfloat16 vector": "d",
        "a float16 tensor with three axes": "e",
        "the first tensor in its file": "a",
    }.items():
        yield Case(about, {"data": data, "name": name})


READ_MISTAKES = {
    "from the start": "You count `data_offsets` from the start of the file. They count from the "
    "end of the header, which is byte `8 + n`.",
    "no eight": "You start 8 bytes early. The tensors follow the length and the header, so they "
    "begin at `8 + n`, not at `n`.",
    "not widened": "You return the tensor in the type that it was stored in. Finish with "
    "`.float()`.",
    "flat": "You return a flat row of numbers. Reshape it to the entry's `shape`.",
    "always float32": "You read every tensor as float32. Look up the entry's `dtype` in `DTYPES`, "
    "read with that, and only then convert.",
    "always bfloat16": "You read every tensor as bfloat16. Look up the entry's `dtype` in "
    "`DTYPES`.",
    "end as length": "You take the second offset for a length. It is where the tensor ends.",
    "no header": "You skip the 8 bytes of the length, but not the header. The tensors begin at "
    "`8 + n`.",
    "end included": "You take one byte too many. As in a Python slice, the end is not included.",
    "end not moved": "You add `8 + n` to where the tensor begins, but not to where it ends.",
    "no end": "You read on to the end of the file. Stop at the entry's second offset.",
    "bfloat16 as float16": "You read BF16 as float16. Both take two bytes, but they divide the "
    "bits differently: use `torch.bfloat16`.",
    "bytes as numbers": "You turn each byte into a number of its own. Several bytes make one "
    "number: give `torch.frombuffer` the entry's type.",
    "transposed": "You transpose the tensor. Return it in the shape that the header gives.",
}


def _flawed_read(slips: Slips, data: bytes, name: str) -> Tensor:
    n = int.from_bytes(data[:8], "little")
    entry = json.loads(data[8 : 8 + n])[name]
    starts = {"from the start": 0, "no eight": n, "no header": 8}
    start = next((starts[slip] for slip in starts if slip in slips), 8 + n)
    begin, end = entry["data_offsets"]
    end += begin * ("end as length" in slips) + ("end included" in slips)
    end += 0 if "end not moved" in slips else start
    raw = bytearray(data[start + begin : None if "no end" in slips else end])

    dtype = DTYPES[entry["dtype"]]
    types = {
        "always float32": torch.float32,
        "always bfloat16": torch.bfloat16,
        "bytes as numbers": torch.uint8,
        "bfloat16 as float16": torch.float16 if dtype == torch.bfloat16 else dtype,
    }
    tensor = torch.frombuffer(raw, dtype=next((types[s] for s in types if s in slips), dtype))
    tensor = tensor if "flat" in slips else tensor.reshape(entry["shape"])
    tensor = tensor.transpose(0, -1) if "transposed" in slips else tensor
    return tensor if "not widened" in slips else tensor.float()


read = Exercise(
    title="reading a tensor",
    reference=read_tensor,
    cases=_read_cases,
    flawed=_flawed_read,
    mistakes=READ_MISTAKES,
    errors={
        r"^KeyError: '[a-e]'": "That tensor is not in the header that you look in. The notebook's "
        "`header` belongs to another file: parse the one in `data`.",
        r"^KeyError": 'An entry has three keys: `"dtype"`, `"shape"` and `"data_offsets"`. Find it '
        "under `name`, and look up its type in `DTYPES`.",
        r"values to unpack.*\n.*shape": "Not every tensor is a matrix: a norm's gains have one "
        "axis. Give `reshape` the entry's whole `shape`.",
        r"utf-(16|32)|column 1 \(char 0\)|in position 0:": "What you parse does not start with the "
        "header's `{`. The header begins at byte 8, after its length.",
        r"UnicodeDecodeError|Extra data": "What you parse runs past the header, into the tensors. "
        'Read the length `n` from this `data`, with `"little"`, and stop at `8 + n`. (The '
        "`header_length` of the earlier cell belongs to another file.)",
        r"JSONDecodeError": "The header is cut short. It is `n` bytes long and begins at byte 8, "
        "so it ends at `8 + n`.",
        r"must be torch.dtype, not str": "The header spells the type as text. `DTYPES` turns that "
        "into a torch type.",
        r"requested buffer length": "`count` is in numbers, and the offsets are in bytes. It is "
        "simpler to slice the bytes first.",
    },
    gradients=False,
)

# A block from its tensors

Weights = dict[str, Tensor]


def run_block(
    x: Float[Tensor, "B T D"],
    w: Weights,
    config: LlamaConfig,
    cos: Float[Tensor, "T d/2"],
    sin: Float[Tensor, "T d/2"],
) -> Float[Tensor, "B T D"]:
    """The package's block, with these tensors for its parameters."""
    with torch.device("meta"):
        empty = Block(config).eval()
    return torch.func.functional_call(empty, w, (x, cos, sin), strict=True)


def _block_cases() -> Iterator[Case]:
    for about, axes in {
        "random weights": Axes(B=3, T=5, D=24, H=4, G=2, d=6, F=28),
        "as many key/value heads as heads": Axes(B=2, T=7, D=12, H=3, G=3, d=4, F=20),
    }.items():
        sizes = 1, axes["D"], 1, axes["H"], axes["G"]
        config = LlamaConfig(*sizes, hidden_dim=axes["F"], norm_eps=0.1)
        w = {}
        for name, weight in Block(config).state_dict().items():
            noise = torch.randn_like(weight)
            w[name] = noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 1 + noise / 2
        angles = rope_angles(torch.arange(axes["T"]), axes["d"])
        args = {"x": 2 * axes.randn("B T D"), "w": w, "config": config}
        yield Case(about, args | {"cos": angles.cos(), "sin": angles.sin()}, axes)


PART_MISTAKES = {
    "no rope": "You never apply RoPE. Turn `q` and `k` with `apply_rope`, after cutting them into "
    "heads.",
    "join by view": "You join the heads with a reshape alone, which glues different tokens "
    "together. First transpose back to (B, T, H, d).",
    "not transposed": "You compute `x @ weight`. A matrix is stored as (out, in), so use "
    "`F.linear(x, weight)` or `x @ weight.T`.",
    "fixed eps": "Your norms use an `eps` of their own. Use `config.norm_eps`, the one that the "
    "model was trained with.",
    "gate and up": "You apply SiLU to `up_proj`. It belongs on `gate_proj`: the shapes are the "
    "same, but the trained numbers are not.",
    "rope on values": "You turn the values too. RoPE is for `q` and `k` alone.",
    "rope on queries only": "You turn the queries but not the keys. RoPE needs both.",
    "no o_proj": "You never apply `o_proj` to the joined heads.",
    "no silu": "Your gate has no SiLU. Apply `F.silu` to the result of `gate_proj`.",
    "silu outside": "You apply SiLU to the product. Apply it to the gate, and then multiply.",
    "sigmoid": "Your gate is a plain sigmoid. Use `F.silu`, which is `z * sigmoid(z)`.",
    "relu": "Your gate uses ReLU. These weights were trained with `F.silu`.",
    "gelu": "Your gate uses GELU. These weights were trained with `F.silu`.",
    "gate added": "You add the gate to `up_proj`'s result. A gate multiplies.",
    "no up": "You never use `up_proj`. The gate multiplies its result.",
    "keys and values": "`k_proj` and `v_proj` have changed places.",
    "sin and cos": "You pass `sin` where `cos` belongs: it is `apply_rope(x, cos, sin)`.",
    "split by view": "You reshape straight to (B, H, T, d), which deals pieces of different "
    "tokens into one head. Use `split_heads`.",
    "keys in H heads": "You cut the keys and values into H heads. There are only G, which is "
    "`config.n_kv_heads`.",
    "width for count": "You give `split_heads` the width of a head. It wants their number: "
    "`config.n_heads`, or `config.n_kv_heads` for keys and values.",
    "rope before split": "You apply RoPE to the whole vector. Cut it into heads first.",
    "not joined": "The heads are never joined. `o_proj` needs (B, T, D): transpose back to "
    "(B, T, H, d), and then reshape.",
    "not causal": "Your attention can read the future. Call the attention function that the "
    "lesson gives you, which is causal.",
    "silu on both": "You apply SiLU to both `gate_proj` and `up_proj`. Only the gate gets it.",
    "wrong axes back": "You swap the last two axes before you join the heads. It is H and T that "
    "must change places: `transpose(1, 2)`.",
    "no gains": "Your norms leave out their trained gains. Pass each one's `weight` from `w`.",
}

ONE_LINE_MISTAKES = {
    "o_proj not transposed": "You multiply by `o_proj`'s matrix without transposing it. It is "
    "square, so the shapes fit, but it is stored as (out, in): use `F.linear`.",
    "q_proj not transposed": "You multiply by `q_proj`'s matrix without transposing it. It is "
    "square, so the shapes fit, but it is stored as (out, in): use `F.linear`.",
    "up unnormed": "`up_proj` reads the raw stream. It needs the same normalised copy as the gate.",
    "gate unnormed": "`gate_proj` reads the raw stream. It needs the same normalised copy as "
    "`up_proj`.",
    "gate twice": "Both branches of your MLP use `gate_proj`. The second needs `up_proj`.",
    "values by k_proj": "Your values come from `k_proj`. They need their own matrix, `v_proj`.",
    "rope on keys only": "You turn the keys but not the queries. RoPE needs both.",
}


def _linear(slips: Slips, w: Weights, name: str, x: Tensor) -> Tensor:
    weight = w[f"{name}_proj.weight"]
    as_stored = slips & {"not transposed", f"{name.split('.')[-1]}_proj not transposed"}
    return x @ weight if as_stored else F.linear(x, weight)


def _flawed_attention(
    slips: Slips, w: Weights, config: LlamaConfig, cos: Tensor, sin: Tensor, x: Tensor
) -> Tensor:
    B, T, _ = x.shape
    cos, sin = (sin, cos) if "sin and cos" in slips else (cos, sin)

    def heads(name: str, count: int, turned: bool) -> Tensor:
        whole = _linear(slips, w, f"self_attn.{name}", x)
        whole = apply_rope(whole, cos, sin) if "rope before split" in slips else whole
        count = config.head_dim if "width for count" in slips else count
        cut = whole.view(B, T, count, -1).transpose(1, 2)
        cut = whole.view(B, count, T, -1) if "split by view" in slips else cut
        return apply_rope(cut, cos, sin) if turned and "no rope" not in slips else cut

    G = config.n_heads if "keys in H heads" in slips else config.n_kv_heads
    key, value = ("v", "k") if "keys and values" in slips else ("k", "v")
    value = "k" if "values by k_proj" in slips else value
    q = heads("q", config.n_heads, "rope on keys only" not in slips)
    k = heads(key, G, "rope on queries only" not in slips)
    v = heads(value, G, "rope on values" in slips)
    causal = "not causal" not in slips
    found = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    if "not joined" not in slips:
        back = found.transpose(2, 3 if "wrong axes back" in slips else 1)
        found = (found if "join by view" in slips else back).reshape(B, T, -1)
    return found if "no o_proj" in slips else _linear(slips, w, "self_attn.o", found)


def _flawed_mlp(slips: Slips, w: Weights, raw: list[Tensor], x: Tensor) -> Tensor:
    """`raw` holds what the norms have read so far."""
    gate, up = (
        _linear(slips, w, f"mlp.{name}", raw[-1] if raw and f"{name} unnormed" in slips else x)
        for name in ("gate", "up")
    )
    up = gate if "gate twice" in slips else up
    gate, up = (up, gate) if "gate and up" in slips else (gate, up)
    instead = {
        "no silu": gate * up,
        "silu outside": F.silu(gate * up),
        "sigmoid": gate.sigmoid() * up,
        "relu": gate.relu() * up,
        "gelu": F.gelu(gate) * up,
        "gate added": F.silu(gate) + up,
        "no up": F.silu(gate),
        "silu on both": F.silu(gate) * F.silu(up),
    }
    hidden = next((instead[slip] for slip in instead if slip in slips), F.silu(gate) * up)
    return _linear(slips, w, "mlp.down", hidden)


def _flawed_block(
    slips: Slips, x: Tensor, w: Weights, config: LlamaConfig, cos: Tensor, sin: Tensor
) -> Tensor:
    raw: list[Tensor] = []

    def norm(name: str, x: Tensor) -> Tensor:
        raw.append(x)
        gains = None if "no gains" in slips else w[f"{name}_layernorm.weight"]
        return F.rms_norm(x, x.shape[-1:], gains, 1e-5 if "fixed eps" in slips else config.norm_eps)

    norms = partial(norm, "input"), partial(norm, "post_attention")
    attention = partial(_flawed_attention, slips, w, config, cos, sin)
    return flawed_wiring(slips, x, norms, attention, partial(_flawed_mlp, slips, w, raw))


block = Exercise(
    title="a block from its tensors",
    reference=run_block,
    cases=_block_cases,
    flawed=_flawed_block,
    mistakes=PART_MISTAKES | WIRING_MISTAKES | ONE_LINE_MISTAKES,
    errors={
        r"^KeyError": "`w` has no such name. Its keys start after the block's number and end in "
        '`.weight`, as in `"self_attn.q_proj.weight"`.',
        r"'Tensor' object is not callable": "`w` holds bare tensors, not layers. Apply one with "
        "`F.linear(x, weight)`.",
        r"t\(\) expects a tensor.*\n.*linear\(": "`F.linear` takes the input first, and the "
        "weight second: `F.linear(x, weight)`.",
        r"'LlamaConfig' object": "The config's fields are `n_heads`, `n_kv_heads`, `head_dim` and "
        "`norm_eps`. Read them with a dot.",
        r"rms_norm\(\) missing": "`rms_norm` takes `x`, the gains from `w`, and `config.norm_eps`.",
    },
)

# Finding a fault


def first_fault(
    found: Float[Tensor, "L T D"], right: Float[Tensor, "L T D"], tolerance: float
) -> int | None:
    errors = (found - right).norm(dim=-1) / right.norm(dim=-1)
    return next((i for i, row in enumerate(errors) if row.max() > tolerance), None)


def _fault_cases() -> Iterator[Case]:
    """The errors grow by small steps, so each way of measuring them crosses at its own block."""
    axes = Axes(L=60, T=5, D=12)
    right = 8 * axes.randn("L T D")
    right[:, 0] *= 100  # as in a real model
    growing = torch.logspace(-5, 0, axes["L"])[:, None, None]

    def noise(*sizes: float) -> Tensor:
        return axes.randn("L T D") * right.std(-1, keepdim=True) * torch.tensor(sizes)[:, None]

    one_block = (torch.arange(axes["L"]) == 17)[:, None, None]
    last_block = (torch.arange(axes["L"]) == axes["L"] - 1)[:, None, None]
    for about, error, tolerance in [
        ("an error that grows with depth", growing * noise(0.01, 0.1, 1, 0.2, 0.05), 1e-3),
        ("a looser tolerance", growing * noise(0.3, 1, 0.1, 0.02, 0.4), 3e-2),
        ("an error at position 0 alone", growing * noise(1, 0, 0, 0, 0), 1e-2),
        ("a stream that shrinks", -0.9 * growing * right, 0.5),
        ("an error in one block alone", 0.1 * one_block * noise(0, 1, 1, 1, 1), 1e-3),
        ("an error in the last block alone", 0.1 * last_block * noise(1, 1, 1, 1, 1), 1e-3),
        ("an error at the last position alone", growing * noise(0, 0, 0, 0, 1), 1e-2),
        ("an error from block 0 on", 0.1 * noise(1, 1, 1, 1, 1), 1e-3),
        ("streams that differ only by rounding", 1e-6 * noise(1, 1, 1, 1, 1), 1e-4),
    ]:
        yield Case(about, {"found": right + error, "right": right, "tolerance": tolerance}, axes)


fault = Exercise(
    title="the first block that disagrees",
    reference=first_fault,
    cases=_fault_cases,
    flawed=flawed_fault,
    mistakes=FAULT_MISTAKES,
    errors={
        r"^StopIteration|^IndexError.*(with size 0|list index)|numel\(\) == 0": "When every block "
        "agrees there is no first one. Return None.",
        r"Boolean value of Tensor with more": "A block has an error for each token, and `if` needs "
        "one answer. Ask whether `.any()` is over the tolerance.",
    },
    gradients=False,
)
