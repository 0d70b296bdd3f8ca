import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("dequantize")
def by_bits_and_slices(pairs, scales, levels):
    weights = torch.empty(len(pairs), 2 * pairs.shape[1])
    weights[:, 0::2] = levels[(pairs >> 4).long()]
    weights[:, 1::2] = levels[(pairs & 15).long()]
    return scales * weights


@right("dequantize")
def a_byte_at_a_time(pairs, scales, levels):
    codes = [[code for byte in row for code in divmod(byte, 16)] for row in pairs.tolist()]
    return levels[torch.tensor(codes)] * scales


@wrong("dequantize", "changed places")
def low_bits_first(pairs, scales, levels):
    return levels[torch.stack([pairs % 16, pairs // 16], -1).flatten(1).int()] * scales


@wrong("dequantize", "take turns")
def joined(pairs, scales, levels):
    return levels[torch.cat([pairs // 16, pairs % 16], 1).int()] * scales


@wrong("dequantize", "as a mask")
def indexed_by_bytes(pairs, scales, levels):
    return levels[torch.stack([pairs // 16, pairs % 16], -1).flatten(1)] * scales


@wrong("dequantize", "Multiply by `scales`")
def unscaled(pairs, scales, levels):
    return levels[torch.stack([pairs // 16, pairs % 16], -1).flatten(1).int()]


@wrong("dequantize", "Keep the first axis")
def flattened_whole(pairs, scales, levels):
    return levels[torch.stack([pairs // 16, pairs % 16], -1).flatten().int()] * scales


@wrong("dequantize", "Your codes are floats")
def by_true_division(pairs, scales, levels):
    return levels[torch.stack([pairs / 16, pairs % 16], -1).flatten(1)] * scales


@right("adapter_layer")
class WithAModuleForGelu(nn.Module):
    def __init__(self, dim, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, dim, False), nn.Linear(dim, width, False)
        self.act = nn.GELU(approximate="tanh")
        self.up.weight.data.zero_()

    def forward(self, x):
        return self.up(self.act(self.down(x))) + x


@right("adapter_layer")
class AsASequence(nn.Module):
    def __init__(self, dim, width):
        super().__init__()
        down, up = nn.Linear(dim, width, bias=False), nn.Linear(width, dim, bias=False)
        nn.init.constant_(up.weight, 0)
        self.steps = nn.Sequential(down, nn.GELU(), up)

    def forward(self, x):
        return x + self.steps(x)


@wrong("adapter_layer", "residual")
class NoResidual(WithAModuleForGelu):
    def forward(self, x):
        return self.up(F.gelu(self.down(x)))


@wrong("adapter_layer", "nothing between")
class LikeLoRA(WithAModuleForGelu):
    def forward(self, x):
        return x + self.up(self.down(x))


@wrong("adapter_layer", "`up` does not start at zero")
class RandomUp(WithAModuleForGelu):
    def __init__(self, dim, width):
        super().__init__(dim, width)
        self.up.reset_parameters()


@wrong("adapter_layer", "Both layers start at zero")
class AllZero(WithAModuleForGelu):
    def __init__(self, dim, width):
        super().__init__(dim, width)
        nn.init.zeros_(self.down.weight)


@wrong("adapter_layer", "Zero its matrix")
class ZeroesTheLayer(WithAModuleForGelu):
    def __init__(self, dim, width):
        super().__init__(dim, width)
        nn.init.zeros_(self.up)


@wrong("adapter_layer", "no longer holds the input")
class OverwritesItsInput(WithAModuleForGelu):
    def forward(self, x):
        x = self.up(F.gelu(self.down(x)))
        return x + x
