import math

import torch
from torch import nn
from torch.nn import functional as F

from companion.course.mine import my_llama
from companion.model import Llama
from companion.model.llama import Attention, Block, RMSNorm, SwiGLU, apply_rope, rope_angles
from tests.course.marks import right, wrong


class Heads(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.H, self.G, self.d = config.n_heads, config.n_kv_heads, config.dim // config.n_heads
        self.q_proj = nn.Linear(config.dim, config.dim, bias=False)
        self.k_proj = nn.Linear(config.dim, self.G * self.d, bias=False)
        self.v_proj = nn.Linear(config.dim, self.G * self.d, bias=False)
        self.o_proj = nn.Linear(config.dim, config.dim, bias=False)

    def split(self, x, count):
        return x.reshape(len(x), x.shape[1], count, self.d).permute(0, 2, 1, 3)

    def turn(self, q, k, v, cos, sin):
        return apply_rope(q, cos, sin), apply_rope(k, cos, sin), v

    def attend(self, q, k, v):
        return my_llama.grouped_attention(q, k, v)

    def join(self, heads):
        return torch.cat(heads.unbind(1), dim=-1)

    def forward(self, x, cos, sin):
        q = self.split(self.q_proj(x), self.H)
        k, v = self.split(self.k_proj(x), self.G), self.split(self.v_proj(x), self.G)
        return self.o_proj(self.join(self.attend(*self.turn(q, k, v, cos, sin))))


@right("attention")
class HeadsStepByStep(Heads):
    pass


@right("attention")
class HeadsByPyTorch(Heads):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@wrong("attention", "keep what it returns")
class HeadsThatDropTheTurn(Heads):
    def turn(self, q, k, v, cos, sin):
        apply_rope(q, cos, sin)
        return q, k, v


@wrong("attention", "turn the values too")
class HeadsAllTurned(Heads):
    def turn(self, q, k, v, cos, sin):
        return [apply_rope(x, cos, sin) for x in (q, k, v)]


@wrong("attention", "once for `q` and once for `k`")
class HeadsTurnedTogether(Heads):
    def turn(self, q, k, v, cos, sin):
        return *apply_rope(q, k, cos, sin), v


@wrong("attention", "reshape straight to", "reshape alone")
class HeadsByViewAlone(Heads):
    def split(self, x, count):
        return x.view(len(x), count, -1, self.d)

    def join(self, heads):
        return heads.reshape(len(heads), -1, self.H * self.d)


@wrong("attention", "make only G")
class HeadsAllAlike(Heads):
    def split(self, x, count):
        return super().split(x, self.H)


@wrong("attention", "make only G")
class HeadsTooNarrow(Heads):
    def split(self, x, count):
        return x.view(*x.shape[:2], self.H, -1).transpose(1, 2)


@wrong("attention", "Transpose to (B, H, T, d) first")
class HeadsNeverTransposed(Heads):
    def split(self, x, count):
        return x.unflatten(-1, (count, -1))


@wrong("attention", "RoPE to whole vectors")
class HeadsTurnedEarly(Heads):
    def forward(self, x, cos, sin):
        return apply_rope(self.q_proj(x), cos, sin)


@wrong("attention", "read the future")
class HeadsWithoutAMask(Heads):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@wrong("attention", "Call `grouped_attention`")
class HeadsNotShared(Heads):
    def attend(self, q, k, v):
        return my_llama.causal_attention(q, k, v)


@wrong("attention", "√d twice")
class HeadsScaledAgain(Heads):
    def attend(self, q, k, v):
        return super().attend(q / math.sqrt(self.d), k, v)


@wrong("attention", "never joined")
class HeadsLeftApart(Heads):
    def join(self, heads):
        return heads


@wrong("attention", "never stored")
class HeadsWithoutTheirConfig(Heads):
    def split(self, x, count):
        return x.unflatten(-1, (count, self.config.head_dim)).transpose(1, 2)


@wrong("attention", "`k_proj.weight` has shape")
class HeadsWithWideKeys(Heads):
    def __init__(self, config):
        super().__init__(config)
        self.k_proj = nn.Linear(config.dim, config.dim, bias=False)


class Parts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = SwiGLU(config.dim, config.hidden_dim)

    def fetched(self, x, cos, sin):
        return self.self_attn(self.input_layernorm(x), cos, sin)

    def worked(self, x):
        return self.mlp(self.post_attention_layernorm(x))


@right("block")
class BlockAsOneSum(Parts):
    def forward(self, x, cos, sin):
        a = self.fetched(x, cos, sin)
        return self.worked(a + x) + a + x


@right("block")
class BlockWithAResidualVariable(Parts):
    def forward(self, hidden, cos, sin):
        residual = hidden
        hidden = self.input_layernorm(hidden)
        hidden = residual = residual + self.self_attn(hidden, cos=cos, sin=sin)
        return torch.add(residual, self.worked(hidden))


@wrong("block", "overwrite `x`")
class BlockThatNormsTheStream(Parts):
    def forward(self, x, cos, sin):
        x = self.input_layernorm(x)
        x = x + self.self_attn(x, cos, sin)
        x = self.post_attention_layernorm(x)
        return x + self.mlp(x)


@wrong("block", "post-norm")
class BlockOf2017(Parts):
    def forward(self, x, cos, sin):
        x = self.input_layernorm(x + self.self_attn(x, cos, sin))
        return self.post_attention_layernorm(x + self.mlp(x))


@wrong("block", "what attention wrote is dropped")
class BlockWithAStaleSum(Parts):
    def forward(self, x, cos, sin):
        h = x + self.fetched(x, cos, sin)
        return x + self.worked(h)


@wrong("block", "never sees what attention fetched")
class BlockSideBySide(Parts):
    def forward(self, x, cos, sin):
        return x + self.fetched(x, cos, sin) + self.worked(x)


@wrong("block", "replaces `x`")
class BlockAsAChain(Parts):
    def forward(self, x, cos, sin):
        return self.worked(self.fetched(x, cos, sin))


@wrong("block", "for both steps")
class BlockWithOneNorm(Parts):
    def forward(self, x, cos, sin):
        x = x + self.fetched(x, cos, sin)
        return x + self.mlp(self.input_layernorm(x))


@wrong("block", "modifies its input")
class BlockInPlace(Parts):
    def forward(self, x, cos, sin):
        x += self.fetched(x, cos, sin)
        x += self.worked(x)
        return x


@wrong("block", "needs RoPE's angles")
class BlockWithoutAngles(Parts):
    def forward(self, x, cos, sin):
        return x + self.self_attn(self.input_layernorm(x))


@wrong("block", "the block's input is dropped")
class BlockThatLosesItsInput(Parts):
    def forward(self, x, cos, sin):
        a = self.fetched(x, cos, sin)
        return a + self.worked(x + a)


@wrong("block", "`post_attention_layernorm` to attention's result")
class BlockThatTrustsTheName(Parts):
    def forward(self, x, cos, sin):
        x = x + self.post_attention_layernorm(self.fetched(x, cos, sin))
        return x + self.mlp(x)


@wrong("block", "builds a new layer")
class BlockThatCallsTheClass(Parts):
    def forward(self, x, cos, sin):
        return x + Attention(self.input_layernorm(x), cos, sin)


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def angles(self, tokens):
        positions = torch.arange(tokens.size(-1))
        return rope_angles(positions, self.config.head_dim, self.config.rope_theta)

    def step(self, layer, x, angles):
        return layer(x, torch.cos(angles), torch.sin(angles))

    def head(self, x):
        return self.norm(x) @ self.lm_head.weight.T

    def forward(self, tokens):
        x = self.embed_tokens.weight[tokens]
        for i in range(self.config.n_layers):
            x = self.step(self.layers[i], x, self.angles(tokens))
        return self.head(x)


@right("llama")
class LlamaByIndexing(Stack):
    pass


@right("llama")
class LlamaWithATableOfAngles(Stack):
    def angles(self, tokens):
        c = self.config
        table = rope_angles(torch.arange(c.max_seq_len), c.dim // c.n_heads, theta=c.rope_theta)
        return table[None, None, : tokens.shape[1]]


@wrong("llama", "Apply `self.norm` first")
class LlamaWithoutTheLastNorm(Stack):
    def head(self, x):
        return self.lm_head(x)


@wrong("llama", "return probabilities")
class LlamaWithSoftmax(Stack):
    def head(self, x):
        return super().head(x).softmax(-1)


@wrong("llama", "rope_theta")
class LlamaWithTheDefaultTheta(Stack):
    def angles(self, tokens):
        return rope_angles(torch.arange(tokens.shape[1]), self.config.head_dim)


@wrong("llama", "use `head_dim`")
class LlamaWithWideAngles(Stack):
    def angles(self, tokens):
        return rope_angles(torch.arange(tokens.shape[1]), self.config.dim, self.config.rope_theta)


@wrong("llama", "batch axis")
class LlamaThatCountsRows(Stack):
    def angles(self, tokens):
        return super().angles(tokens.T)


@wrong("llama", "sums already made")
class LlamaThatAddsAgain(Stack):
    def step(self, layer, x, angles):
        return x + super().step(layer, x, angles)


@wrong("llama", "sums already made", "Apply `self.norm` first")
class LlamaWithTwoMistakes(LlamaThatAddsAgain, LlamaWithoutTheLastNorm):
    pass


@wrong("llama", "Loop over it")
class LlamaThatCallsTheList(Stack):
    def step(self, layer, x, angles):
        return self.layers(x, angles.cos(), angles.sin())


@wrong("llama", "not their count")
class LlamaThatGivesALength(Stack):
    def angles(self, tokens):
        return rope_angles(tokens.shape[1], self.config.head_dim, self.config.rope_theta)


@wrong("llama", "positions as a tensor")
class LlamaThatGivesARange(Stack):
    def angles(self, tokens):
        return rope_angles(range(tokens.shape[1]), self.config.head_dim, self.config.rope_theta)


@wrong("llama", "takes three arguments")
class LlamaWithoutTheta(Stack):
    def angles(self, tokens):
        return my_llama.rope_angles(torch.arange(tokens.shape[1]), self.config.head_dim)


@wrong("llama", "not their count")
class LlamaThatGivesALengthToItsOwnAngles(Stack):
    def angles(self, tokens):
        positions = tokens.shape[1]
        return positions[:, None] * torch.ones(self.config.head_dim // 2)


@wrong("llama", "T − 1 positions")
class LlamaThatStopsEarly(Stack):
    def angles(self, tokens):
        return super().angles(tokens[:, 1:])


@wrong("llama", "not a pair")
class LlamaThatExpectsAPair(Stack):
    def angles(self, tokens):
        cos, sin = rope_angles(torch.arange(tokens.shape[1]), self.config.head_dim)
        return cos, sin


@wrong("llama", "one number at a time")
class LlamaWithMath(Stack):
    def step(self, layer, x, angles):
        return layer(x, math.cos(angles), math.sin(angles))


@wrong("llama", "`self.config.rope_theta`")
class LlamaThatGuessesAField(Stack):
    def angles(self, tokens):
        return rope_angles(torch.arange(tokens.shape[1]), self.config.head_dim, self.config.theta)


@wrong("llama", "argument of `__init__` alone")
class LlamaWithoutSelf(Stack):
    def angles(self, tokens):
        return rope_angles(torch.arange(tokens.shape[1]), config.head_dim)  # noqa: F821


@right("parameters")
def count_by_building(config):
    return sum(weight.numel() for weight in Llama(config).parameters())


def total(c, kv=None, mlp=3, norms=2, final=1, head=None):
    kv = kv or c.dim * c.n_kv_heads / c.n_heads
    head = not c.tie_embeddings if head is None else head
    layer = 2 * c.dim + 2 * kv + mlp * c.hidden_dim + norms
    return c.dim * (c.n_layers * layer + (1 + head) * c.vocab_size + final)


@right("parameters")
def count_with_the_width_outside(config):
    return total(config)


@wrong("parameters", "only G heads")
def count_without_grouping(config):
    return total(config, kv=config.dim)


@wrong("parameters", "SwiGLU has three")
def count_a_plain_mlp(config):
    return total(config, mlp=2)


@wrong("parameters", "final norm", "norms in the blocks")
def count_only_matrices(config):
    return total(config, norms=0, final=0)


@wrong("parameters", "even when it is tied")
def count_the_head_always(config):
    return total(config, head=True)


@wrong("parameters", "never count the head")
def count_the_head_never(config):
    return total(config, head=False)


@wrong("parameters", "which is one head", "`q_proj`")
def count_one_query_head(config):
    return total(config) - 2 * config.n_layers * config.dim * (config.dim - config.head_dim)


@wrong("parameters", "read the whole stream")
def count_square_keys(config):
    width = config.n_kv_heads * config.head_dim
    return total(config) - 2 * config.n_layers * width * (config.dim - width)


@wrong("parameters", "final norm in every block")
def count_three_norms(config):
    return total(config, norms=3, final=0)


@wrong("parameters", "the MLP once", "two norms once")
def count_without_brackets(config):
    return total(config, mlp=0, norms=0) + 3 * config.dim * config.hidden_dim + 2 * config.dim


@wrong("llama", "first text's ids")
class LlamaTurnedByIds(Stack):
    def angles(self, tokens):
        return rope_angles(tokens[0], self.config.head_dim, self.config.rope_theta)
