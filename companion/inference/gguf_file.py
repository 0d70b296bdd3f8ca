"""Write a Llama as one GGUF file for llama.cpp: its shape, its tokenizer and its weights."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from companion.console import note, progress
from companion.errors import CompanionError, require
from companion.inference.gguf_tokenizer import add_tokenizer
from companion.model import Llama, LlamaConfig
from companion.model.rope_scaling import RopeScaling, scaled_rope
from companion.tokenizer import Tokenizer

# What we call each way to store the matrices, and GGUF's name for it.
PRECISIONS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


def write_gguf(model: Llama, tokenizer: Tokenizer, path: Path, precision: str) -> None:
    """Write the file, with the matrices in `precision`. The norms' gains are always float32."""
    gguf = require("gguf", "gguf", "Exporting to GGUF")
    stored_as = PRECISIONS[precision]
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if stored_as == "F32" else f"MOSTLY_{stored_as}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, model.config, tokenizer.vocab_size)
        weights = _weights(gguf, model, tokenizer.vocab_size)
        weights |= _add_rope(writer, model.config)
        add_tokenizer(writer, tokenizer)

        # The table of tensors comes first. Then each is converted as it is written, to save memory.
        types = _types(weights, stored_as)
        for name, weight in weights.items():
            kind = gguf.GGMLQuantizationType[types[name]]
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = weight.numel() // block * block_bytes
            writer.add_tensor_info(name, weight.shape, "float32", size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Exporting", len(weights)) as update:
            for done, (name, weight) in enumerate(weights.items()):
                update(done, name)
                check_range(name, weight, types[name])
                if name.endswith(("attn_q.weight", "attn_k.weight")):
                    weight = _pairs_side_by_side(weight, model.config.head_dim)
                kind = gguf.GGMLQuantizationType[types[name]]
                writer.write_tensor_data(gguf.quantize(weight.float().numpy(), kind))


def _add_shape(writer: Any, config: LlamaConfig, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.dim)
    writer.add_feed_forward_length(config.hidden_dim)
    writer.add_block_count(config.n_layers)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _add_rope(writer: Any, config: LlamaConfig) -> dict[str, Tensor]:
    """Add RoPE's settings, and return the tensor that they need, if any.

    llama.cpp knows linear scaling and plain YaRN by name. For the others it takes a tensor that
    says how many times slower each pair turns.
    """
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    scaling = config.rope_scaling
    if not scaling:
        return {}
    if scaling.kind == "dynamic":
        raise CompanionError(
            "This model has rope_scaling=dynamic, which llama.cpp lacks. It has linear, yarn and "
            "llama3. Fine-tune with one of those, or export with --format hf."
        )
    plain_yarn = RopeScaling("yarn", scaling.factor, scaling.original_max_seq_len or 1)
    if scaling.kind == "linear" or scaling == plain_yarn:
        writer.add_string("llama.rope.scaling.type", scaling.kind)
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling.original_max_seq_len)
        return {}
    if scaling.magnitude != 1:
        writer.add_rope_scaling_attn_factors(scaling.magnitude)
    one = torch.ones(1)  # at position 1, a pair's angle is its speed
    cos, sin = scaled_rope(one, one, config.head_dim, config.rope_theta, scaling)
    unscaled = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    return {"rope_freqs.weight": unscaled / torch.atan2(sin, cos).flatten()}


def _weights(gguf: Any, model: Llama, vocab_size: int) -> dict[str, Tensor]:
    """The model's weights, under llama.cpp's names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.n_layers)
    weights = {names.get_name(key, [".weight"]): w for key, w in model.state_dict().items()}
    for name in ("token_embd.weight", "output.weight"):
        weights[name] = weights[name][:vocab_size]  # llama.cpp could pick a spare row as a token
    if model.config.tie_embeddings:  # without a head, llama.cpp uses the embeddings
        del weights["output.weight"]
    return weights


def _pairs_side_by_side(weight: Tensor, head_dim: int) -> Tensor:
    """Our RoPE turns number i of a head with number i + d/2. llama.cpp's turns 2i with 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _types(weights: dict[str, Tensor], stored_as: str) -> dict[str, str]:
    """How each weight is to be stored."""
    types = {name: stored_as if weight.ndim == 2 else "F32" for name, weight in weights.items()}
    ragged = [name for name in weights if types[name] == "Q8_0" and weights[name].shape[1] % 32]
    if ragged:
        note(
            f"{len(ragged)} of {list(types.values()).count('Q8_0')} matrices stay in float16: "
            "8 bits needs rows whose length is a multiple of 32."
        )
    return types | dict.fromkeys(ragged, "F16")


def check_range(name: str, weight: Tensor, stored_as: str) -> None:
    largest = weight.abs().max().float()
    if not largest.isfinite():
        raise CompanionError(f"{name} holds NaN or infinity. Export an earlier checkpoint.")
    if stored_as in ("F16", "Q8_0") and largest > torch.finfo(torch.float16).max:
        raise CompanionError(
            f"{name} holds {largest.item():g}, which is too large for float16. Export with "
            "--dtype bfloat16."
        )
