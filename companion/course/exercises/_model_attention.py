"""Ways to get a Llama's attention layer wrong: its heads, its RoPE and its four matrices."""

from torch import Tensor

from companion.course.exercise import Slips
from companion.course.exercises._attention_mistakes import flawed_attend
from companion.model.llama import Attention, apply_rope

ONLY_G = (
    "You cut the keys and values into H heads. `k_proj` and `v_proj` make only G, which is "
    "`config.n_kv_heads`, each of width d."
)
ATTENTION_MISTAKES = {
    "no rope": "RoPE leaves no trace. Turn `q` and `k` with `apply_rope`, and keep what it "
    "returns.",
    "rope on values": "You turn the values too. RoPE is for `q` and `k` alone.",
    "rope on queries only": "You turn the queries but not the keys. RoPE needs both.",
    "rope on keys only": "You turn the keys but not the queries. RoPE needs both.",
    "split by view": "You reshape straight to (B, H, T, d), which deals pieces of different "
    "tokens into one head. Reshape to (B, T, H, d), which cuts up each token, and then transpose.",
    "join by view": "You join the heads with a reshape alone, which glues different tokens "
    "together. First transpose back to (B, T, H, d).",
    "no o_proj": "You never apply `o_proj` to the joined heads.",
    "residual": "You add `x` to the result. The block around this layer does that, so here it "
    "would happen twice.",
    "sin and cos": "You pass `sin` where `cos` belongs: it is `apply_rope(x, cos, sin)`.",
    "rope before split": "You apply RoPE to whole vectors. It turns one head at a time, so cut "
    "`q` and `k` into heads first.",
    "rope before transpose": "`apply_rope` gets (B, T, H, d), so the angles line up with the heads "
    "and not the tokens. Transpose to (B, H, T, d) first.",
    "H heads of width d": ONLY_G,
    "H narrow heads": ONLY_G,
    "not joined": "The heads are never joined. `o_proj` needs (B, T, D): transpose back to "
    "(B, T, H, d), and then reshape.",
    "keys for values": "The keys and the values have changed places. The order is `q, k, v`.",
    "values by k_proj": "Your values come from `k_proj`. They need their own matrix, `v_proj`.",
    "keys by v_proj": "Your keys come from `v_proj`. They need their own matrix, `k_proj`.",
    "tiled": "You repeat the key/value heads in the order 0 1 0 1, and neighbours should share: "
    "0 0 1 1. Give `grouped_attention` the G heads as they are.",
    "no mask": "Nothing is masked, so every token can read the future. `grouped_attention` is "
    "causal. PyTorch's own function is so only with `is_causal=True`.",
    "over d": "Your scores are divided by √d twice. `grouped_attention` already does it.",
    "unscaled": "Your scores are not divided by √d. `grouped_attention` would do it for you.",
    "root D": "You divide the scores by √D. Each dot product has only d terms, so divide by √d.",
    "wrong axes back": "You swap the last two axes before you join the heads. It is H and T that "
    "must change places: `transpose(1, 2)`.",
    "interleaved split": "You cut each vector as (d, H), so a head gets every H-th number. A head "
    "owns d numbers in a row: cut it as (H, d).",
}

ATTENTION_ERRORS = {
    r"tensor a \(4\) must match the size of tensor b \(2\) at non-singleton dimension 1": "The H "
    "query heads meet G key/value heads that nothing has shared out. Call `grouped_attention`.",
    r"TypeError: (view|reshape)\(\).*float": "A size must be a whole number, and `/` always gives "
    "a float. Use `config.head_dim`.",
    r"name 'config' is not defined": "`config` is an argument of `__init__` alone. Store what "
    "`forward` needs on `self`.",
    r"no attribute '(config|dim|head_dim|n_heads|n_kv_heads)'\n.*self\.\1": "`forward` "
    "reads something that `__init__` never stored. Set it on `self` there.",
    r"'LlamaConfig' object": "The config's fields are `dim`, `n_heads`, `n_kv_heads` and "
    "`head_dim`. Read them with a dot.",
    r"missing \d required positional argument.*\n.*apply_rope\(": "`apply_rope` takes three "
    "arguments: `apply_rope(q, cos, sin)`.",
    r"takes 3 positional arguments but 4.*\n.*apply_rope\(": "`apply_rope` turns one tensor. Call "
    "it once for `q` and once for `k`.",
    r"^TypeError.*\bLinear\b": "A `Linear` is a module and not a matrix. Call it: "
    "`self.q_proj(x)`.",
}


def flawed_attention(slips: Slips, layer: Attention, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    B, T, _ = x.shape
    H, d = layer.config.n_heads, layer.config.head_dim
    cos, sin = (sin, cos) if "sin and cos" in slips else (cos, sin)

    def heads(whole: Tensor, turned: bool) -> Tensor:
        def turn(y: Tensor, now: bool) -> Tensor:
            return apply_rope(y, cos, sin) if now and turned and "no rope" not in slips else y

        whole = turn(whole, "rope before split" in slips)
        sizes = {"H heads of width d": (H, d), "H narrow heads": (H, -1)}
        cut = whole.view(B, T, *next((sizes[slip] for slip in sizes if slip in slips), (-1, d)))
        cut = whole.view(B, T, d, -1).mT if "interleaved split" in slips else cut
        cut = turn(cut, "rope before transpose" in slips).transpose(1, 2)
        cut = whole.view(cut.shape) if "split by view" in slips else cut
        return turn(cut, not slips & {"rope before split", "rope before transpose"})

    def share(y: Tensor) -> Tensor:
        group = H // y.shape[1]
        return y.repeat(1, group, 1, 1) if "tiled" in slips else y.repeat_interleave(group, dim=1)

    q, k, v = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)
    k, v = v if "keys by v_proj" in slips else k, k if "values by k_proj" in slips else v
    q = heads(q, "rope on keys only" not in slips)
    k = heads(k, "rope on queries only" not in slips)
    v = heads(v, "rope on values" in slips)
    found = flawed_attend(slips, q, share(k), share(v))

    if "not joined" not in slips:
        back = found.transpose(2, 3 if "wrong axes back" in slips else 1)
        found = (found if "join by view" in slips else back).reshape(B, T, -1)
    found = found if "no o_proj" in slips else layer.o_proj(found)
    return found + x if "residual" in slips else found
