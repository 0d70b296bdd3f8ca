import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("layer")
def by_merging_first(x, W, A, B, alpha):
    return F.linear(x, W + B @ A * alpha / B.shape[1])


@right("layer")
def by_einsum(x, W, A, B, alpha):
    rank, _ = A.shape
    return x @ W.t() + torch.einsum("...d,rd,fr->...f", x, A, B) * (alpha / rank)


@wrong("layer", "leave out the factor")
def with_no_factor(x, W, A, B, alpha):
    return x @ W.T + x @ A.T @ B.T


@wrong("layer", "divide `alpha` by D")
def with_the_wrong_side_of_a(x, W, A, B, alpha):
    return x @ W.T + alpha / A.shape[1] * (x @ A.T @ B.T)


@wrong("layer", "x @ W.T")
def with_no_transposes(x, W, A, B, alpha):
    return x @ W + alpha / len(A) * (x @ A @ B)


@wrong("layer", "ReLU")
def like_a_small_mlp(x, W, A, B, alpha):
    return F.linear(x, W) + alpha / len(A) * F.linear(F.relu(F.linear(x, A)), B)


@wrong("layer", "scale the frozen part")
def with_a_bracket_astray(x, W, A, B, alpha):
    return (x @ W.T + x @ A.T @ B.T) * alpha / len(A)


@wrong("layer", "needs `x` to be a column")
def as_the_formula_is_printed(x, W, A, B, alpha):
    return W @ x + alpha / len(A) * B @ A @ x


@right("module")
class ByKaiming(nn.Module):
    def __init__(self, frozen, rank, alpha):
        super().__init__()
        self.frozen, self.factor = frozen, alpha / rank
        for weight in frozen.parameters():
            weight.requires_grad = False
        self.A = nn.Parameter(torch.empty(rank, frozen.in_features))
        self.B = nn.Parameter(torch.zeros(frozen.out_features, rank))
        nn.init.kaiming_uniform_(self.A)

    def forward(self, x):
        return self.frozen(x) + F.linear(F.linear(x, self.A), self.B) * self.factor


@right("module")
class SmallAndMergedEachTime(ByKaiming):
    def __init__(self, frozen, rank, alpha):
        super().__init__(frozen, rank, alpha)
        nn.init.normal_(self.A, std=0.02)

    def forward(self, x):
        return x @ (self.frozen.weight.detach() + self.factor * self.B @ self.A).T


def changed(change):
    """A right module, but for one more line in its `__init__`."""

    class Changed(ByKaiming):
        def __init__(self, frozen, rank, alpha):
            super().__init__(frozen, rank, alpha)
            change(self)

    return Changed


thawed = wrong("module", "not frozen")(changed(lambda m: m.frozen.requires_grad_()))
all_zero = wrong("module", "both start at zero")(changed(lambda m: nn.init.zeros_(m.A)))
all_random = wrong("module", "`B` does not start")(changed(lambda m: nn.init.normal_(m.B)))
unit_normal = wrong("module", "too large")(changed(lambda m: nn.init.normal_(m.A)))
constant = wrong("module", "start equal")(changed(lambda m: nn.init.constant_(m.A, 0.01)))
doubled = wrong("module", "by 2 whatever")(changed(lambda m: setattr(m, "factor", 2)))


@wrong("module", "does not pass through")
class FrozenByNoGrad(ByKaiming):
    def forward(self, x):
        with torch.no_grad():
            old = self.frozen(x)
        return old + self.factor * x @ self.A.T @ self.B.T


@wrong("module", "only the adapter's part")
class AdapterAlone(ByKaiming):
    def forward(self, x):
        return self.factor * x @ self.A.T @ self.B.T


@wrong("module", "a layer, not a matrix")
class LayerForMatrix(ByKaiming):
    def forward(self, x):
        return x @ self.frozen.T + self.factor * x @ self.A.T @ self.B.T


@wrong("module", "Wrap it in `nn.Parameter`")
class PlainTensors(nn.Module):
    def __init__(self, frozen, rank, alpha):
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.A = torch.randn(rank, frozen.in_features) / 10
        self.B = torch.zeros(frozen.out_features, rank)

    def forward(self, x):
        return self.frozen(x) + x @ self.A.T @ self.B.T


@wrong("module", "not a layer")
class TwoLinears(nn.Module):
    def __init__(self, frozen, rank, alpha):
        super().__init__()
        self.frozen, self.factor = frozen.requires_grad_(False), alpha / rank
        self.A = nn.Linear(frozen.in_features, rank, bias=False)
        self.B = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.B.weight)

    def forward(self, x):
        return self.frozen(x) + self.factor * self.B(self.A(x))


@right("merge")
def by_addmm(W, A, B, alpha):
    return torch.addmm(W, B, A, alpha=alpha / A.size(0))


@right("merge")
def by_outer_products(W, A, B, alpha):
    return W + alpha * torch.stack([torch.outer(b, a) for b, a in zip(B.T, A, strict=True)]).mean(0)


@wrong("merge", "B @ A")
def in_reading_order(W, A, B, alpha):
    return W + alpha / len(A) * A @ B


@wrong("merge", "do not divide by the rank")
def by_alpha(W, A, B, alpha):
    return W + alpha * B @ A


@wrong("merge", "√r")
def like_attention(W, A, B, alpha):
    return W + alpha / math.sqrt(len(A)) * B @ A


@wrong("merge", "only the adapter's part")
def the_change(W, A, B, alpha):
    return B @ A * alpha / len(A)


@right("quantize")
def by_squared_distance(blocks, levels):
    scales = blocks.abs().max(dim=-1).values.unsqueeze(-1)
    return ((blocks.div(scales).unsqueeze(-1) - levels) ** 2).argmin(-1), scales


@right("quantize")
def by_counting_the_midpoints_below(blocks, levels):
    scales = blocks.norm(p=math.inf, dim=1, keepdim=True)
    return sum(blocks / scales > (a + b) / 2 for a, b in levels.unfold(0, 2, 1)), scales


@wrong("quantize", "Take `abs()` first")
def by_the_largest(blocks, levels):
    scales = blocks.amax(1, keepdim=True)
    return ((blocks / scales)[..., None] - levels).abs().argmin(-1), scales


@wrong("quantize", "round up")
def by_searching(blocks, levels):
    scales = blocks.abs().amax(1, keepdim=True)
    return torch.searchsorted(levels, blocks / scales), scales


@wrong("quantize", "one scale for all")
def all_at_once(blocks, levels):
    scale = blocks.abs().max()
    return ((blocks / scale)[..., None] - levels).abs().argmin(-1), scale


@wrong("quantize", "level's index")
def as_values(blocks, levels):
    scales = blocks.abs().amax(1, keepdim=True)
    return levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)], scales


@wrong("quantize", "after the maximum")
def with_abs_last(blocks, levels):
    scales = blocks.amax(1, keepdim=True).abs()
    return torch.bucketize(blocks / scales, (levels[1:] + levels[:-1]) / 2), scales
