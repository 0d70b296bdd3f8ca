import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("norm")
class Norm(nn.Module):
    def __init__(self, dim, eps=1e-5):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(dim)), eps

    def forward(self, x):
        return x / (x.norm(dim=-1, keepdim=True) ** 2 / x.size(-1) + self.eps) ** 0.5 * self.weight


@right("norm")
class BuiltInNorm(nn.RMSNorm):
    def __init__(self, dim, eps):
        super().__init__(dim, eps=eps)


@wrong("norm", "after the square root")
class EpsOutside(Norm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


@wrong("norm", "as LayerNorm does")
class Centred(Norm):
    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], self.weight, eps=self.eps)


@wrong("norm", "Start every gain at 1")
class StartsAtZero(Norm):
    def __init__(self, dim, eps):
        super().__init__(dim, eps)
        nn.init.zeros_(self.weight)


def turns(x, theta):
    T, d = x.shape[-2:]
    angles = torch.outer(torch.arange(T).float(), theta ** (-torch.arange(0, d, 2) / d))
    return torch.polar(torch.ones_like(angles), angles)


@right("rope")
def by_complex_numbers(x, theta):
    z = torch.complex(*x.chunk(2, -1)) * turns(x, theta)
    return torch.cat([z.real, z.imag], -1)


@right("rope")
def by_rotating_half(x, theta):
    both, (a, b) = turns(x, theta).repeat(1, 2), x.chunk(2, -1)
    return x * both.real + torch.cat([-b, a], -1) * both.imag


@wrong("rope", "with its neighbour")
def as_meta_pairs_them(x, theta):
    z = torch.complex(x[..., ::2], x[..., 1::2]) * turns(x, theta)
    return torch.view_as_real(z).flatten(-2)


@wrong("rope", "theta of 10,000")
def usual_theta(x, theta):
    return by_complex_numbers(x, 10_000)


@wrong("rope", "the wrong way")
def clockwise(x, theta):
    z = torch.complex(*x.chunk(2, -1)) / turns(x, theta)
    return torch.cat([z.real, z.imag], -1)


@right("attention")
class Fused(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.c = c
        for name, heads in {"q": c.n_heads, "k": c.n_kv_heads, "v": c.n_kv_heads}.items():
            self.add_module(f"{name}_proj", nn.Linear(c.dim, heads * c.head_dim, bias=False))
        self.o_proj = nn.Linear(c.n_heads * c.head_dim, c.dim, bias=False)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def forward(self, x):
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (torch.stack(y.split(self.c.head_dim, -1), 1) for y in projected)
        q, k = (by_rotating_half(y, self.c.rope_theta) for y in (q, k))
        return self.o_proj(torch.cat(self.attend(q, k, v).unbind(1), -1))


@right("attention")
class HeadByHead(Fused):
    def attend(self, q, k, v):
        _, H, T, d = q.shape
        hidden, heads = torch.full((T, T), -torch.inf).triu(1), []
        for h in range(H):
            g = h * k.shape[1] // H
            heads.append((q[:, h] @ k[:, g].mT * d**-0.5 + hidden).softmax(-1) @ v[:, g])
        return torch.stack(heads, 1)


@wrong("attention", "no causal mask")
class Unmasked(Fused):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@wrong("attention", "`repeat_interleave`")
class Tiled(Fused):
    def attend(self, q, k, v):
        return super().attend(q, *(y.repeat(1, q.size(1) // y.size(1), 1, 1) for y in (k, v)))


@wrong("attention", "rotate the values too")
class ValuesRotated(Fused):
    def attend(self, q, k, v):
        return super().attend(q, k, by_rotating_half(v, self.c.rope_theta))


@right("mlp")
class MLP(nn.Module):
    def __init__(self, dim, hidden_dim):
        super().__init__()
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)
        self.up_proj, self.gate_proj = (nn.Linear(dim, hidden_dim, bias=False) for _ in range(2))

    def mix(self, gate, up):
        return gate * gate.sigmoid() * up

    def forward(self, x):
        return self.down_proj(self.mix(self.gate_proj(x), self.up_proj(x)))


@right("mlp")
class ByExp(MLP):
    def mix(self, gate, up):
        return up * gate / (1 + torch.exp(-gate))


@wrong("mlp", "belongs on `gate_proj`")
class Swapped(MLP):
    def mix(self, gate, up):
        return gate * F.silu(up)


@wrong("mlp", "is the sigmoid")
class PlainGate(MLP):
    def mix(self, gate, up):
        return gate.sigmoid() * up


@wrong("mlp", "to the product")
class Late(MLP):
    def mix(self, gate, up):
        return F.silu(gate * up)


@right("block")
class Layer(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.self_attn, self.mlp = Fused(c), MLP(c.dim, c.hidden_dim)
        self.input_layernorm = Norm(c.dim, c.norm_eps)
        self.post_attention_layernorm = Norm(c.dim, c.norm_eps)

    def forward(self, x):
        h = self.self_attn(self.input_layernorm(x)) + x
        return self.mlp(self.post_attention_layernorm(h)) + h


@right("block")
class InALoop(Layer):
    def forward(self, x):
        norms = self.input_layernorm, self.post_attention_layernorm
        for norm, part in zip(norms, (self.self_attn, self.mlp), strict=True):
            x = x + part(norm(x))
        return x


@wrong("block", "`config.norm_eps`")
class DefaultEps(Layer):
    def __init__(self, c):
        super().__init__(c)
        self.input_layernorm, self.post_attention_layernorm = Norm(c.dim), Norm(c.dim)


@wrong("block", "post-norm")
class PostNorm(Layer):
    def forward(self, x):
        x = self.input_layernorm(x + self.self_attn(x))
        return self.post_attention_layernorm(x + self.mlp(x))


@wrong("block", "takes one tensor")
class WantsAngles(Layer):
    def forward(self, x, cos, sin):
        return super().forward(x)


@right("llama")
class InSequence(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.embed_tokens = nn.Embedding(c.vocab_size, c.dim)
        self.layers = nn.Sequential(*[Layer(c) for _ in range(c.n_layers)])
        self.norm = Norm(c.dim, c.norm_eps)
        self.lm_head = nn.Linear(c.dim, c.vocab_size, bias=False)
        if c.tie_embeddings:
            self.embed_tokens.weight = self.lm_head.weight

    def forward(self, tokens):
        return self.lm_head(self.norm(self.layers(self.embed_tokens(tokens))))


@right("llama")
class NoHeadWhenTied(InSequence):
    def __init__(self, c):
        super().__init__(c)
        if c.tie_embeddings:
            self.lm_head = None

    def forward(self, tokens):
        x = self.norm(self.layers(self.embed_tokens.weight[tokens]))
        return x @ (self.lm_head or self.embed_tokens).weight.T


@wrong("llama", "never apply `norm`")
class NoFinalNorm(InSequence):
    def forward(self, tokens):
        return self.lm_head(self.layers(self.embed_tokens(tokens)))


@wrong("llama", "Return the logits")
class Probabilities(InSequence):
    def forward(self, tokens):
        return super().forward(tokens).softmax(-1)


@wrong("llama", "no `norm.weight`")
class OwnName(InSequence):
    def __init__(self, c):
        super().__init__(c)
        self.last = self.norm
        del self.norm

    def forward(self, tokens):
        return self.lm_head(self.last(self.layers(self.embed_tokens(tokens))))


@wrong("rope", "interleaves")
def interleaves_the_halves(x, theta):
    T, d = x.shape[-2:]
    phi = torch.outer(torch.arange(T).float(), theta ** (-2 * torch.arange(d // 2) / d))
    z = torch.complex(x[..., : d // 2], x[..., d // 2 :]) * torch.polar(torch.ones_like(phi), phi)
    return torch.stack([z.real, z.imag], -1).flatten(-2)


@wrong("norm", "square the mean")
class SquareOfMean(Norm):
    def forward(self, x):
        return self.weight * x / (x.mean(-1, keepdim=True) ** 2 + self.eps).sqrt()


@wrong("rope", "4i / d")
def doubles_twice(x, theta):
    T, d = x.shape[-2:]
    phi = torch.arange(T)[:, None] / theta ** (2 * torch.arange(0, d, 2) / d)
    a, b = x.chunk(2, -1)
    return torch.cat([a * phi.cos() - b * phi.sin(), b * phi.cos() + a * phi.sin()], -1)
