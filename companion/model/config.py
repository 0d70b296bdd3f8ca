"""A Llama's shape, and its translation to and from Transformers' `config.json`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from companion.errors import CompanionError
from companion.model.rope_scaling import KINDS, RopeScaling, check_number


@dataclass
class LlamaConfig:
    """The numbers that fix a Llama. A 0 stands for "work it out from the others"."""

    vocab_size: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int = 0  # n_heads
    head_dim: int = 0  # dim / n_heads
    hidden_dim: int = 0  # 8/3 of dim, rounded up to a multiple of 64
    max_seq_len: int = 512
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    tie_embeddings: bool = True
    dropout: float = 0.0
    attention: Literal["fused", "plain"] = "fused"
    rope_scaling: RopeScaling | None = None  # with it, max_seq_len is the longer context

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "n_layers", "n_heads", "max_seq_len"):
            if getattr(self, name) < 1:
                raise CompanionError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if not self.head_dim and self.dim % self.n_heads:
            raise CompanionError(
                f"dim ({self.dim}) must be a multiple of n_heads ({self.n_heads})."
            )
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.hidden_dim = self.hidden_dim or (8 * self.dim // 3 + 63) // 64 * 64
        if self.n_heads % self.n_kv_heads:
            raise CompanionError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})."
            )
        if self.head_dim % 2:
            raise CompanionError(
                f"RoPE turns pairs of numbers, so a head's size must be even, not {self.head_dim}. "
                "Change dim or n_heads."
            )
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise CompanionError(
                f"rope_scaling must be a RopeScaling or None, not {self.rope_scaling!r}."
            )
        if self.rope_scaling and self.rope_theta <= 1:
            raise CompanionError(f"rope_scaling needs a rope_theta above 1, not {self.rope_theta}.")


def stretched(config: LlamaConfig, kind: str, factor: float | None, seq_len: int) -> LlamaConfig:
    """The same model with RoPE scaled, for a context that holds `seq_len` tokens.

    With no `factor`, it is stretched just enough. A model that is scaled already keeps its kind,
    and `factor` takes the place of its own, so asking twice is the same as asking once.
    """
    context, old = config.max_seq_len, config.rope_scaling
    if old and old.kind != kind:
        raise CompanionError(
            f"model.rope_scaling={kind}, but this model is already scaled with {old.kind}. Leave "
            f"model.rope_scaling out to keep that, or set it to {old.kind} to stretch it further."
        )
    if factor is None and seq_len <= context:
        if old:
            return config
        raise CompanionError(
            f"model.rope_scaling={kind} has nothing to stretch: seq_len={seq_len} fits the model's "
            f"context of {context}. Set model.rope_factor, or use init_from and a longer seq_len."
        )
    scaling = old or RopeScaling(kind, 1.0, 0 if kind == "linear" else context)
    needed = scaling.factor * seq_len / context
    new = replace(scaling, factor=needed if factor is None else factor)
    longer = round(context * new.factor / scaling.factor)
    if longer < seq_len:
        raise CompanionError(
            f"model.rope_factor={new.factor:g} gives a context of {longer}, which is less than "
            f"seq_len={seq_len}. Lower seq_len, or leave model.rope_factor out to get {needed:g}."
        )
    return replace(config, max_seq_len=longer, rope_scaling=new)


TRANSFORMERS_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
    "dropout": "attention_dropout",
}

# What Transformers assumes when a file is silent, where that differs from our default.
TRANSFORMERS_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}

# Transformers lets these vary. Our model is right only for the value given here.
FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}

OWN_TYPE = "companion_own_code"  # the `model_type` of a model that is not a Llama
ORIGINAL = "original_max_position_embeddings"


def to_transformers(config: LlamaConfig) -> dict[str, Any]:
    values = {theirs: getattr(config, ours) for ours, theirs in TRANSFORMERS_NAMES.items()}
    if scaling := config.rope_scaling:
        # Transformers 4 and 5 both read this spelling. Only 5 reads `rope_parameters`.
        rope = {"rope_type": scaling.kind, "factor": scaling.factor}
        rope |= {key: getattr(scaling, key) for key in KINDS[scaling.kind]}
        if scaling.kind == "dynamic":
            values["max_position_embeddings"] = scaling.original_max_seq_len
        elif scaling.kind != "linear":
            rope[ORIGINAL] = scaling.original_max_seq_len
        values["rope_scaling"] = {key: value for key, value in rope.items() if value is not None}
        if _context(values, scaling) != config.max_seq_len:
            values["max_seq_len"] = config.max_seq_len  # Transformers has no key that says this
    return {"architectures": ["LlamaForCausalLM"], **FIXED, **values}


def from_transformers(stored: dict[str, Any]) -> LlamaConfig:
    """Read a `config.json`. A feature that this model lacks is refused by name."""
    values = TRANSFORMERS_DEFAULTS | {k: v for k, v in stored.items() if v is not None}
    if values.get("model_type") == OWN_TYPE:
        del values["model_type"]
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise CompanionError(
            f"This model's config.json has {rope!r} for rope_scaling. It should look like "
            '{"rope_type": "linear", "factor": 2.0}.'
        )
    values |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if rope.get(key)}

    lacking = [f"{key}={values[key]}" for key in FIXED if values.get(key, FIXED[key]) != FIXED[key]]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", *KINDS):
        lacking.append(f"rope_scaling (rope_type={kind})")
    if values.get("partial_rotary_factor", 1) != 1:
        lacking.append("partial_rotary_factor")
    if "quantization_config" in values:
        lacking.append("quantization_config")
    if lacking:
        raise CompanionError(
            f"This model's config.json asks for {', '.join(lacking)}, which our Llama does not "
            "have. Choose a plain Llama, such as HuggingFaceTB/SmolLM2-135M."
        )

    needed = ("vocab_size", "dim", "n_layers", "n_heads", "hidden_dim")
    if missing := [TRANSFORMERS_NAMES[k] for k in needed if TRANSFORMERS_NAMES[k] not in values]:
        raise CompanionError(f"This model's config.json lacks {', '.join(missing)}.")
    config = LlamaConfig(
        **{ours: values[theirs] for ours, theirs in TRANSFORMERS_NAMES.items() if theirs in values}
    )
    if kind == "default":
        return config
    try:
        scaling = _read_scaling(str(kind), rope, values)
        return replace(config, rope_scaling=scaling, max_seq_len=_context(values, scaling))
    except CompanionError as error:
        raise CompanionError(f"{error} Correct this model's config.json.") from error


def _read_scaling(kind: str, rope: dict[str, Any], values: dict[str, Any]) -> RopeScaling:
    original = longest = values["max_position_embeddings"]
    if kind in ("yarn", "llama3"):
        original = values.get(ORIGINAL, rope.get(ORIGINAL, longest))
        check_number(ORIGINAL, original, least=1)
    factor = rope.get("factor")
    if factor is None and kind == "yarn" and longest > original:
        factor = longest / original
    if factor is None:
        raise CompanionError("rope_scaling lacks its factor.")
    own = {key: rope[key] for key in KINDS[kind] if rope.get(key) is not None}
    return RopeScaling(kind, factor, 0 if kind == "linear" else original, **own)


def _context(values: dict[str, Any], scaling: RopeScaling) -> int:
    """`max_position_embeddings` is the original context for `dynamic`, and sometimes for YaRN."""
    longest = values["max_position_embeddings"]
    if longest == scaling.original_max_seq_len:
        longest = round(longest * scaling.factor)
    context = values.get("max_seq_len", longest)
    check_number("max_seq_len", context, least=1)
    return int(context)
