"""My Llama.

When you pass one of the exercises named below, your answer takes the place of the course's. Edit
whatever you like: a part that you have changed here is never overwritten. Keep the lines that
start with `# ----`, which mark where each part begins.

To train it:  companion train tiny model.code=my_llama.py --out runs/mine
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# ---- normalize: the course's, until you pass rmsnorm.normalize


def normalize(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


# ---- RMSNorm: the course's, until you pass rmsnorm.layer


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * normalize(x, self.eps)


# ---- attention_scores: the course's, until you pass attention.scores


def attention_scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


# ---- causal_weights: the course's, until you pass attention.weights


def causal_weights(scores: Tensor) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(dim=-1)


# ---- causal_attention: the course's, until you pass attention.attend


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


# ---- rope_angles: the course's, until you pass rope.angles


def rope_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    exponents = torch.arange(0, head_dim, 2, device=positions.device) / head_dim
    return positions[..., None] * (1 / theta**exponents)


# ---- apply_rope: the course's, until you pass rope.rotate


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


# ---- grouped_attention: the course's, until you pass gqa.attend


def grouped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    group = q.shape[1] // k.shape[1]
    return causal_attention(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


# ---- silu: the course's, until you pass swiglu.silu


def silu(x: Tensor) -> Tensor:
    return F.silu(x)


# ---- SwiGLU: the course's, until you pass swiglu.layer


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.up_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


# ---- Attention: the course's, until you pass model.attention


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        D, self.d = config.dim, config.head_dim
        self.q_proj = nn.Linear(D, config.n_heads * self.d, bias=False)
        self.k_proj = nn.Linear(D, config.n_kv_heads * self.d, bias=False)
        self.v_proj = nn.Linear(D, config.n_kv_heads * self.d, bias=False)
        self.o_proj = nn.Linear(config.n_heads * self.d, D, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        B, T, _ = x.shape
        q = self.q_proj(x).view(B, T, -1, self.d).transpose(1, 2)
        k = self.k_proj(x).view(B, T, -1, self.d).transpose(1, 2)
        v = self.v_proj(x).view(B, T, -1, self.d).transpose(1, 2)
        heads = grouped_attention(apply_rope(q, cos, sin), apply_rope(k, cos, sin), v)
        return self.o_proj(heads.transpose(1, 2).reshape(B, T, -1))


# ---- Block: the course's, until you pass model.block


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = SwiGLU(config.dim, config.hidden_dim)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


# ---- Model: the course's, until you pass model.llama


class Model(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        angles = rope_angles(positions, self.config.head_dim, self.config.rope_theta)
        cos, sin = angles.cos(), angles.sin()
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x, cos, sin)
        return self.lm_head(self.norm(x))


# ---- Llama: the model, made ready to train


class Llama(Model):
    def __init__(self, config: Any) -> None:
        """Start every matrix small, and those that add to the residual stream smaller still."""
        super().__init__(config)
        for name, weight in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * config.n_layers))
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)
        for block in self.modules():
            if isinstance(block, Block):
                block.register_forward_pre_hook(match_precision, with_kwargs=True)

    def forward(self, tokens: Tensor) -> Tensor:
        with tokens.device:  # a tensor that a part makes, such as a mask, goes on the same GPU
            return super().forward(tokens)


def match_precision(block: nn.Module, inputs: tuple, named: dict) -> tuple[tuple, dict]:
    """If the model is in 16 bits, a block gets its cosines and sines in 16 bits too."""
    dtype = next(block.parameters()).dtype
    return tuple(x.to(dtype) for x in inputs), {name: x.to(dtype) for name, x in named.items()}
