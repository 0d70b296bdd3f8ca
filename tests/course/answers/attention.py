import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


def future(n):
    return torch.arange(n)[None, :] > torch.arange(n)[:, None]


def dots(q, k):
    return torch.einsum("bhtd,bhsd->bhts", q, k)


@right("scores")
def scores_by_einsum(queries, keys):
    return dots(queries * queries.size(3) ** -0.5, keys)


@right("scores")
def scores_by_broadcasting(q, k):
    return (q[:, :, :, None] * k[:, :, None]).sum(-1) / torch.tensor(k.shape[-1]).sqrt()


@wrong("scores", "not divided by √d")
def scores_unscaled(q, k):
    return dots(q, k)


@wrong("scores", "d ** 1/2")
def scores_with_the_wrong_precedence(q, k):
    return dots(q, k) / (q.shape[-1] ** 1 / 2)


@wrong("scores", "number of keys")
def scores_scaled_by_their_own_last_axis(q, k):
    s = dots(q, k)
    return s / math.sqrt(s.shape[-1])


@wrong("scores", "transposed", "divide by d,")
def scores_with_two_mistakes(q, k):
    return dots(k, q) / q.shape[-1]


@wrong("scores", "reverses all four axes")
def scores_with_dot_t(q, k):
    return q @ k.T / math.sqrt(q.shape[-1])


@wrong("scores", "`k` is not transposed")
def scores_untransposed(q, k):
    return torch.matmul(q, k) / math.sqrt(q.shape[-1])


@wrong("scores", "math.sqrt")
def scores_with_torch_sqrt(q, k):
    return dots(q, k) / torch.sqrt(q.shape[-1])


@wrong("scores", "modifies its input `q`")
def scores_scaled_in_place(q, k):
    q /= math.sqrt(q.shape[-1])
    return dots(q, k)


d = 1024  # as the lesson's own loop leaves it


@wrong("scores", "reads `d`, which is left over")
def scores_with_the_notebooks_d(q, k):
    return dots(q, k) / math.sqrt(d)


@right("weights")
def weights_by_adding(s):
    return F.softmax(s + torch.full(s.shape[-2:], float("-inf")).triu(1), dim=3)


@right("weights")
def weights_by_hand(s):
    s = torch.where(future(s.shape[-1]), -1e9, s)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


@right("weights")
def weights_row_by_row(s):
    out = torch.zeros_like(s)
    for t in range(s.shape[-1]):
        out[..., t, : t + 1] = s[..., t, : t + 1].softmax(-1)
    return out


@wrong("weights", "query axis")
def weights_down_the_columns(s):
    return s.masked_fill(future(s.shape[-1]), -torch.inf).softmax(2)


@wrong("weights", "mask after the softmax")
def weights_masked_late(s):
    return s.softmax(-1).tril()


@wrong("weights", "exp(0) is 1")
def weights_masked_with_zero(s):
    return s.tril().softmax(-1)


@wrong("weights", "hides the diagonal")
def weights_without_self(s):
    return s.masked_fill(torch.ones_like(s).triu().bool(), -torch.inf).softmax(-1)


@wrong("weights", "hides the diagonal")
def weights_without_self_and_with_a_finite_fill(s):
    return s.masked_fill(torch.ones_like(s).triu().bool(), -1e9).softmax(-1)


@wrong("weights", "inverted")
def weights_inverted_with_a_finite_fill(s):
    return s.masked_fill(~future(s.shape[-1]), -1e9).softmax(-1)


@wrong("weights", "0 × inf")
def weights_by_multiplying_infinity(s):
    return (s + torch.ones_like(s).triu(1) * -torch.inf).softmax(-1)


@wrong("weights", "exactly 0")
def weights_that_hide_zeros(s):
    return s.masked_fill(s.tril() == 0, -torch.inf).softmax(-1)


@wrong("weights", "overflows")
def weights_that_overflow(s):
    e = s.exp().tril()
    return e / e.sum(-1, keepdim=True)


@wrong("weights", "modifies its input")
def weights_in_place(s):
    return s.masked_fill_(future(s.shape[-1]), -torch.inf).softmax(-1)


@wrong("weights", "dtype=torch.bool")
def weights_with_a_float_mask(s):
    return s.masked_fill(torch.ones_like(s).triu(1), -torch.inf).softmax(-1)


def share(s):
    return s.masked_fill(future(s.shape[-1]), -torch.inf).softmax(-1)


@right("attend")
def attend_by_logsumexp(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


@right("attend")
def attend_fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@right("attend")
def attend_token_by_token(q, k, v):
    rows = []
    for t in range(q.shape[2]):
        w = (dots(q[:, :, t : t + 1], k[:, :, : t + 1]) / q.shape[3] ** 0.5).softmax(-1)
        rows.append(w @ v[:, :, : t + 1])
    return torch.cat(rows, dim=2)


@wrong("attend", "fails on large ones")
def attend_by_plain_exp(q, k, v):
    shares = (q @ k.mT / q.shape[-1] ** 0.5).exp().tril()
    return shares / shares.sum(-1, keepdim=True) @ v


@wrong("attend", "fails on large ones")
def attend_with_a_weak_mask(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -100).softmax(-1) @ v


@wrong("attend", "read the future")
def attend_to_everything(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@wrong("attend", "average the keys")
def attend_to_keys(q, k, v):
    return attend_fused(q, k, k)


@wrong("attend", "after the softmax")
def attend_scaled_late(q, k, v):
    return share(dots(q, k)) @ v / math.sqrt(q.shape[-1])


@wrong("attend", "not divided by √d", "query axis")
def attend_with_two_mistakes(q, k, v):
    return dots(q, k).masked_fill(future(q.shape[2]), -torch.inf).softmax(-2) @ v


@wrong("attend", "twice")
def attend_scaled_twice(q, k, v):
    return attend_fused(q / math.sqrt(q.shape[-1]), k, v)


@wrong("attend", "return the weights")
def attend_unfinished(q, k, v):
    return share(dots(q, k) / math.sqrt(q.shape[-1]))


@wrong("attend", "no gradient reaches `q`")
def attend_detached(q, k, v):
    return share(dots(q, k) / math.sqrt(q.shape[-1])).detach() @ v


class Layer(nn.Module):
    bias = False

    def __init__(self, dim, n_heads):
        super().__init__()
        self.h = n_heads
        for name in "qkvo":
            setattr(self, f"{name}_proj", nn.Linear(dim, dim, bias=self.bias))

    def split(self, x):
        return x.unflatten(-1, (self.h, -1)).permute(0, 2, 1, 3)

    def join(self, heads):
        return torch.cat(heads.unbind(1), dim=-1)

    def forward(self, x):
        q, k, v = (self.split(proj(x)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(self.join(attend_fused(q, k, v)))


@right("layer")
class LayerByUnflatten(Layer):
    pass


@right("layer")
class LayerHeadByHead(Layer):
    def forward(self, x):
        q, k, v = (p(x)[:, None].chunk(self.h, -1) for p in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(torch.cat(list(map(attend_fused, q, k, v)), -1)[:, 0])


@wrong("layer", "reshape straight to")
class LayerSplitByReshape(Layer):
    def split(self, x):
        return x.reshape(len(x), self.h, x.shape[1], -1)


@wrong("layer", "reshape alone")
class LayerJoinedByReshape(Layer):
    def join(self, heads):
        return heads.reshape(len(heads), heads.shape[2], -1)


@wrong("layer", "reshape straight to", "reshape alone")
class LayerWithBothReshapes(LayerSplitByReshape, LayerJoinedByReshape):
    pass


@wrong("layer", "never swap T and H")
class LayerNeverTransposed(Layer):
    def split(self, x):
        return x.unflatten(-1, (self.h, -1))

    def join(self, heads):
        return heads.flatten(2)


@wrong("layer", "never apply `o_proj`")
class LayerWithoutOutput(Layer):
    def forward(self, x):
        q, k, v = (self.split(proj(x)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        return self.join(attend_fused(q, k, v))


@wrong("layer", "D // H")
class LayerWithAFloatSize(Layer):
    def split(self, x):
        B, T, D = x.shape
        return x.view(B, T, self.h, D / self.h).transpose(1, 2)


@wrong("layer", "bias=False")
class LayerWithBiases(Layer):
    bias = True


@wrong("scores", "Python reads")
def scores_to_the_power_one_then_halved(q, k):
    return q @ k.mT / q.shape[-1] ** 1 / 2


@wrong("layer", "Apply them to `x` first")
class CutsBeforeProjecting(Layer):
    def forward(self, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        q, k, v = self.q_proj(heads), self.k_proj(heads), self.v_proj(heads)
        fetched = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(fetched.transpose(1, 2).flatten(2))


@wrong("layer", "not a matrix")
class MultipliesByTheModule(Layer):
    def forward(self, x):
        return x @ self.q_proj


@wrong("weights", "can fall below")
def weights_with_a_weak_mask(s):
    return s.masked_fill(future(s.shape[-1]), -1e4).softmax(-1)


@wrong("weights", "maximum that includes the future")
def weights_with_the_top_taken_early(s):
    e = (s.masked_fill(future(s.shape[-1]), -math.inf) - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


@wrong("weights", "column j by the total of row j")
def weights_with_totals_in_a_row(s):
    s = s.masked_fill(future(s.shape[-1]), -math.inf)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1)[..., None, :]


@wrong("layer", "swap T and d")
class LayerJoinedByTheLastAxes(Layer):
    def join(self, heads):
        return heads.transpose(-2, -1).reshape(len(heads), heads.shape[2], -1)
