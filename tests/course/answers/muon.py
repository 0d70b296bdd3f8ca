import torch

from tests.course.answers import fast
from tests.course.marks import right, wrong


def orthogonal(matrix):
    return fast.on_the_singular_values(matrix[None], 5)[0]


def size(weight):
    return 0.2 * max(weight.shape) ** 0.5


@right("step")
@torch.no_grad()
def by_lerp(weights, averages, lr):
    for w, m in zip(weights, averages, strict=True):
        m.lerp_(w.grad, 0.1)
        w.add_(orthogonal(w.grad.lerp(m, 0.9)), alpha=-lr * size(w))


@right("step")
def by_a_running_sum(weights, averages, lr):
    for i, w in enumerate(weights):
        averages[i] = 0.9 * averages[i] + w.grad
        w.data = w.data - lr * size(w) * orthogonal(w.grad + 0.9 * averages[i])


@wrong("step", "no momentum")
def rebinds_the_average(weights, averages, lr):
    for w, m in zip(weights, averages, strict=True):
        m = 0.9 * m + 0.1 * w.grad
        w.data -= lr * size(w) * orthogonal(0.9 * m + 0.1 * w.grad)


@wrong("step", "do not move")
def rebinds_the_weight(weights, averages, lr):
    for w, m in zip(weights, averages, strict=True):
        m.lerp_(w.grad, 0.1)
        w = w - lr * size(w) * orthogonal(w.grad.lerp(m, 0.9))


@wrong("step", "average itself", "square root of the longer side")
def plain_momentum_unscaled(weights, averages, lr):
    for w, m in zip(weights, averages, strict=True):
        w.data -= lr * 0.2 * orthogonal(m.lerp_(w.grad, 0.1))


@wrong("step", "no_grad")
def watched_by_autograd(weights, averages, lr):
    for w, m in zip(weights, averages, strict=True):
        w -= lr * size(w) * orthogonal(w.grad.lerp(m.lerp_(w.grad, 0.1), 0.9))


@wrong("step", "number of columns")
def step_columns(weights, averages, lr):
    with torch.no_grad():
        for w, m in zip(weights, averages, strict=True):
            m.copy_(0.9 * m + 0.1 * w.grad)
            o = orthogonal(0.9 * m + 0.1 * w.grad)
            w -= lr * 0.2 * w.shape[1] ** 0.5 * o


@wrong("step", "keeps growing")
def step_adds(weights, averages, lr):
    with torch.no_grad():
        for w, m in zip(weights, averages, strict=True):
            m += 0.9 * m + 0.1 * w.grad
            o = orthogonal(0.9 * m + 0.1 * w.grad)
            w -= lr * 0.2 * max(w.shape) ** 0.5 * o
