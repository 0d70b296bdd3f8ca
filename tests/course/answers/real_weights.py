import json
import math
import struct

import torch
from safetensors.torch import load
from torch.nn import functional as F

from companion.model.llama import apply_rope, plain_attention
from tests.course.marks import right, wrong

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def entry_of(data, name):
    (n,) = struct.unpack("<Q", data[:8])
    return n, json.loads(data[8:][:n].decode())[name]


def tensor_at(data, start, entry, dtype=None):
    begin, end = entry["data_offsets"]
    raw = bytearray(data[start:][begin:end])
    return torch.frombuffer(raw, dtype=dtype or DTYPES[entry["dtype"]]).view(entry["shape"])


@right("read")
def read_by_offset_and_count(data, name):
    n, entry = entry_of(data, name)
    where = {"offset": 8 + n + entry["data_offsets"][0], "count": math.prod(entry["shape"])}
    flat = torch.frombuffer(data, dtype=DTYPES[entry["dtype"]], **where)
    return flat.to(torch.float32).view(*entry["shape"])


@right("read")
def read_with_the_library(data, name):
    return load(data)[name].float()


@wrong("read", "from the start of the file")
def read_from_byte_zero(data, name):
    return tensor_at(data, 0, entry_of(data, name)[1]).float()


@wrong("read", "8 bytes early")
def read_without_the_length(data, name):
    return tensor_at(data, *entry_of(data, name)).float()


@wrong("read", "`.float()`")
def read_as_stored(data, name):
    n, entry = entry_of(data, name)
    return tensor_at(data, 8 + n, entry)


@wrong("read", "every tensor as float32")
def read_as_float32(data, name):
    n, entry = entry_of(data, name)
    return tensor_at(data, 8 + n, entry, torch.float32)


@wrong("read", '"little"')
def read_big_endian(data, name):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8])])


@wrong("read", "cut short")
def read_a_short_header(data, name):
    return json.loads(data[8 : int.from_bytes(data[:8], "little")])


@wrong("read", "begins at byte 8, after")
def read_the_length_as_json(data, name):
    return json.loads(data[: int.from_bytes(data[:8], "little")])


@wrong("read", "`header` belongs to another file")
def read_the_notebooks_header(data, name):
    header = {"model.norm.weight": {}}
    return header[name]


@wrong("read", "`header_length` of the earlier cell")
def read_with_the_notebooks_length(data, name):
    return json.loads(data[8 : 8 + 30528])


@wrong("read", '"data_offsets"')
def read_a_guessed_key(data, name):
    return entry_of(data, name)[1]["offsets"]


@wrong("read", "Not every tensor is a matrix")
def read_only_matrices(data, name):
    n, entry = entry_of(data, name)
    rows, columns = entry["shape"]
    return tensor_at(data, 8 + n, entry).view(rows, columns).float()


def by_hand(
    x,
    w,
    config,
    cos,
    sin,
    eps=None,
    turned="qk",
    gate="gate",
    up="up",
    join=(1, 2),
    on_up=torch.clone,
):
    def norm(x, name):
        size = (x.square().mean(-1, keepdim=True) + (eps or config.norm_eps)).sqrt()
        return x / size * w[f"{name}_layernorm.weight"]

    h, made = norm(x, "input"), []
    for name in "qkv":
        heads = (h @ w[f"self_attn.{name}_proj.weight"].T).unflatten(-1, (-1, config.head_dim))
        heads = heads.transpose(1, 2)
        heads = heads.repeat_interleave(config.n_heads // heads.shape[1], 1)
        made.append(apply_rope(heads, cos, sin) if name in turned else heads)
    found = plain_attention(*made)
    found = found.transpose(*join) if join else found
    x = x + found.reshape(x.shape) @ w["self_attn.o_proj.weight"].T
    h = norm(x, "post_attention")
    wide = F.silu(h @ w[f"mlp.{gate}_proj.weight"].T) * on_up(h @ w[f"mlp.{up}_proj.weight"].T)
    return x + wide @ w["mlp.down_proj.weight"].T


@right("block")
def block_by_hand(x, w, config, cos, sin):
    return by_hand(x, w, config, cos, sin)


@right("block")
def block_row_by_row(x, w, config, cos, sin):
    return torch.cat([by_hand(row[None], w, config, cos, sin) for row in x])


@wrong("block", "config.norm_eps")
def block_with_its_own_eps(*args):
    return by_hand(*args, eps=1e-6)


@wrong("block", "never apply RoPE")
def block_without_rope(*args):
    return by_hand(*args, turned="")


@wrong("block", "turn the values")
def block_that_turns_everything(*args):
    return by_hand(*args, turned="qkv")


@wrong("block", "SiLU to `up_proj`", "reshape alone")
def block_with_two_mistakes(*args):
    return by_hand(*args, gate="up", up="gate", join=False)


@wrong("block", "(out, in)")
def block_untransposed(x, w, config, cos, sin):
    return by_hand(x, {name: weight.t() for name, weight in w.items()}, config, cos, sin)


@wrong("block", "for both steps")
def block_with_one_norm(x, w, config, cos, sin):
    w = w | {"post_attention_layernorm.weight": w["input_layernorm.weight"]}
    return by_hand(x, w, config, cos, sin)


@wrong("block", "end in `.weight`")
def block_with_a_short_name(x, w, config, cos, sin):
    return x * w["input_layernorm"]


@wrong("block", "last two axes")
def block_that_swaps_other_axes(*args):
    return by_hand(*args, join=(-2, -1))


@wrong("block", "SiLU to both")
def block_with_two_silus(*args):
    return by_hand(*args, on_up=F.silu)


@wrong("block", "input first")
def block_with_the_weight_first(x, w, config, cos, sin):
    return F.linear(w["self_attn.q_proj.weight"], x)


@wrong("block", "`norm_eps`")
def block_with_a_guessed_field(x, w, config, cos, sin):
    return by_hand(x, w, config, cos, sin, eps=config.eps)


def shares(found, trusted):
    return ((found - trusted).square().sum(-1) / trusted.square().sum(-1)).sqrt()


def first(flags):
    return flags.nonzero()[0, 0] if flags.any() else None


@right("fault")
def fault_all_at_once(found, trusted, tolerance):
    return first(shares(found, trusted) > tolerance)


@right("fault")
def fault_token_by_token(found, trusted, tolerance):
    for i in range(len(found)):
        for a, b in zip(found[i], trusted[i], strict=True):
            if torch.dist(a, b) > tolerance * b.norm():
                return i
    return None


@wrong("fault", "divide by the length of the right vector")
def fault_by_absolute_error(found, trusted, tolerance):
    return first((found - trusted).norm(dim=-1) > tolerance)


@wrong("fault", "one huge vector")
def fault_by_whole_blocks(found, trusted, tolerance):
    return first(shares(found.flatten(1), trusted.flatten(1)) > tolerance)


@wrong("fault", "average over the tokens")
def fault_on_average(found, trusted, tolerance):
    return first(shares(found, trusted).mean(-1) > tolerance)


@wrong("fault", "accuse block 0")
def fault_by_argmax(found, trusted, tolerance):
    return (shares(found, trusted) > tolerance).any(-1).int().argmax().item()


@wrong("fault", "no first one")
def fault_that_must_exist(found, trusted, tolerance):
    return (shares(found, trusted) > tolerance).nonzero()[0, 0].item()


@wrong("fault", "the one in doubt")
def fault_as_a_share_of_the_suspect(found, trusted, tolerance):
    return first(shares(trusted, found) > tolerance)


@wrong("fault", "never look at the last block")
def fault_a_block_short(found, trusted, tolerance):
    return first(shares(found, trusted)[:-1] > tolerance)


@wrong("fault", "never look at the last token")
def fault_a_token_short(found, trusted, tolerance):
    return first(shares(found, trusted)[:, :-1] > tolerance)


@wrong("fault", "only at the first token")
def fault_at_position_zero(found, trusted, tolerance):
    return first(shares(found, trusted)[:, 0] > tolerance)


@wrong("fault", "two lengths first")
def fault_divided_too_soon(found, trusted, tolerance):
    return first(((found - trusted) / trusted).norm(dim=-1) > tolerance)


@wrong("fault", "Give the divisor")
def fault_with_one_divisor(found, trusted, tolerance):
    errors = [(a - b).norm(dim=-1) / b.norm() for a, b in zip(found, trusted, strict=True)]
    return first(torch.stack(errors) > tolerance)


@wrong("fault", "Compare first")
def fault_with_any_too_soon(found, trusted, tolerance):
    return first(shares(found, trusted).any(-1) > tolerance)


@wrong("block", "`o_proj`'s matrix without transposing")
def block_with_o_proj_as_stored(x, w, config, cos, sin):
    name = "self_attn.o_proj.weight"
    return by_hand(x, w | {name: w[name].T}, config, cos, sin)


@wrong("block", "`up_proj` reads the raw stream")
def block_with_up_on_the_stream(x, w, config, cos, sin):
    gate, up, down = (f"mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
    x = by_hand(x, w | {down: 0 * w[down]}, config, cos, sin)
    h = F.rms_norm(x, x.shape[-1:], w["post_attention_layernorm.weight"], config.norm_eps)
    return x + (F.silu(h @ w[gate].T) * (x @ w[up].T)) @ w[down].T


@wrong("fault", "runs over the blocks")
def fault_by_token(found, right, tolerance):
    bad = ((found - right).norm(dim=-1) / right.norm(dim=-1) > tolerance).any(0)
    return next((i for i, one in enumerate(bad) if one), None)
