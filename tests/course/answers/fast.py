import time

import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong

A, B, C = 3.4445, -4.7750, 2.0315


def timed(work, rival, now):
    start = now()
    work(rival)
    return now() - start


@right("take_turns")
def by_dropping_a_round(work, rivals, rounds, now):
    table = [[timed(work, rival, now) for rival in rivals] for _ in range(rounds + 1)]
    return list(zip(*table[1:], strict=True))


@right("take_turns")
def into_a_tensor(work, rivals, rounds, now):
    for rival in rivals:
        work(rival)
    times = torch.zeros(len(rivals), rounds)
    for n in range(times.numel()):
        turn, i = divmod(n, len(rivals))
        times[i, turn] = timed(work, rivals[i], now)
    return times


@wrong("take_turns", "loop over the rounds outside")
def one_after_another(work, rivals, rounds, now):
    return [[timed(work, rival, now) for _ in range(rounds + 1)][1:] for rival in rivals]


@wrong("take_turns", "first call", "a list for each round")
def cold_and_by_round(work, rivals, rounds, now):
    return [[timed(work, rival, now) for rival in rivals] for _ in range(rounds)]


@wrong("take_turns", "never call `now()`")
def by_pythons_clock(work, rivals, rounds, now):
    return by_dropping_a_round(work, rivals, rounds, time.perf_counter)


@right("mfu")
def by_tokens_a_second(N, L, D, B, T, seconds, rate):
    return B * T / seconds * (6 * N + 12 * L * D * T) / rate


@right("mfu")
def by_the_least_time(N, L, D, B, T, seconds, rate):
    forward = 2 * N * B * T + L * B * 4 * T**2 * D
    return (3 * forward / rate) / seconds


@wrong("mfu", "only the weights")
def six_n(N, L, D, B, T, seconds, rate):
    return 6 * N * B * T / (seconds * rate)


@wrong("mfu", "2 FLOPs for a weight", "attention's forward pass")
def forward_only(N, L, D, B, T, seconds, rate):
    return (2 * N + 4 * L * T * D) * B * T / (seconds * rate)


@wrong("mfu", "one row", "percentage")
def percent_of_a_row(N, L, D, B, T, seconds, rate):
    return 100 * (6 * N + 12 * L * T * D) * T / seconds / rate


@wrong("mfu", "multiply by the seconds")
def no_brackets(N, L, D, B, T, seconds, rate):
    return (6 * N + 12 * L * T * D) * B * T / rate * seconds


def one_chunk(x, head, y):
    logits = x @ head.T
    error = logits.softmax(-1) - F.one_hot(y, len(head))
    return F.cross_entropy(logits, y, reduction="sum"), error @ head, error.T @ x


def each_chunk(hidden, head, targets, chunk, work=one_chunk):
    pairs = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return zip(*(work(x, head, y) for x, y in pairs), strict=True)


@right("chunked_loss")
def by_one_hot(hidden, head, targets, chunk, work=one_chunk):
    losses, d_hiddens, d_heads = each_chunk(hidden, head, targets, chunk, work)
    return sum(losses), torch.cat(d_hiddens), sum(d_heads)


@right("chunked_loss")
def by_looking_up_the_targets(hidden, head, targets, chunk):
    loss = -(hidden * head[targets]).sum()
    d_hidden, d_head = -head[targets], torch.zeros_like(head).index_add(0, targets, -hidden)
    for i in range(0, len(hidden), chunk):
        logits = F.linear(hidden[i : i + chunk], head)
        loss += logits.logsumexp(1).sum()
        d_hidden[i : i + chunk] += logits.softmax(1) @ head
        d_head += torch.einsum("tv,td->vd", logits.softmax(1), hidden[i : i + chunk])
    return [loss, d_hidden, d_head]


@wrong("chunked_loss", "as large as all the logits")
def all_at_once(hidden, head, targets, chunk):
    return one_chunk(hidden, head, targets)


@wrong("chunked_loss", "autograd found them")
def asks_autograd(hidden, head, targets, chunk):
    def work(x, head, y):
        x, head = x.clone().requires_grad_(), head.clone().requires_grad_()
        loss = F.cross_entropy(x @ head.T, y, reduction="sum")
        return loss.detach(), *torch.autograd.grad(loss, (x, head))

    return by_one_hot(hidden, head, targets, chunk, work)


@wrong("chunked_loss", "only the last chunk's part")
def overwrites(hidden, head, targets, chunk):
    losses, d_hiddens, d_heads = each_chunk(hidden, head, targets, chunk)
    return sum(losses), torch.cat(d_hiddens), d_heads[-1]


@wrong("chunked_loss", "mean losses", "in every row")
def means_and_columns(hidden, head, targets, chunk):
    def work(x, head, y):
        error = (x @ head.T).softmax(-1)
        error[:, y] -= 1
        return F.cross_entropy(x @ head.T, y), error @ head, error.T @ x

    return by_one_hot(hidden, head, targets, chunk, work)


@wrong("chunked_loss", "shorter than `chunk`")
def expects_full_chunks(hidden, head, targets, chunk):
    def work(x, head, y):
        error = (x @ head.T).softmax(-1)
        error[torch.arange(chunk), y] -= 1
        return F.cross_entropy(x @ head.T, y, reduction="sum"), error @ head, error.T @ x

    return by_one_hot(hidden, head, targets, chunk, work)


@wrong("chunked_loss", "large logits")
def log_of_softmax(hidden, head, targets, chunk):
    def work(x, head, y):
        loss = -(x @ head.T).softmax(-1)[range(len(y)), y].log().sum()
        return loss, *one_chunk(x, head, y)[1:]

    return by_one_hot(hidden, head, targets, chunk, work)


def rounds(x, steps):
    for _ in range(steps):
        gram = x.transpose(1, 2) @ x
        x = A * x + B * x @ gram + C * x @ gram @ gram
    return x


def unit(matrices):
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)


@right("orthogonalize")
def from_the_right(matrices, steps):
    return rounds(unit(matrices), steps)


@right("orthogonalize")
def on_the_singular_values(matrices, steps):
    u, s, vt = torch.linalg.svd(matrices, full_matrices=False)
    s = F.normalize(s, dim=-1)
    for _ in range(steps):
        s = A * s + B * s**3 + C * s**5
    return u @ torch.diag_embed(s) @ vt


@wrong("orthogonalize", "by one norm")
def shares_a_norm(matrices, steps):
    return rounds(matrices / (matrices.norm() + 1e-7), steps)


@wrong("orthogonalize", "at their own size")
def never_scales(matrices, steps):
    return rounds(matrices, steps)


@wrong("orthogonalize", "square the entries")
def by_powers(matrices, steps):
    x = unit(matrices)
    for _ in range(steps):
        x = A * x + (B * (x @ x.mT) + C * (x @ x.mT) ** 2) @ x
    return x


@wrong("orthogonalize", "reverses all three axes")
def plain_transpose(matrices, steps):
    x = unit(matrices)
    for _ in range(steps):
        square = x @ x.T
        x = A * x + (B * square + C * square @ square) @ x
    return x


@wrong("orthogonalize", "a norm of 0")
def no_epsilon(matrices, steps):
    return rounds(matrices / matrices.norm(dim=(1, 2), keepdim=True), steps)


@wrong("mfu", "multiply by the rate")
def mfu_brackets(N, L, D, B, T, seconds, rate):
    return (6 * N + 12 * L * T * D) * B * T / seconds * rate


@wrong("mfu", "brackets round their sum")
def mfu_sum_brackets(N, L, D, B, T, seconds, rate):
    return (6 * N + 12 * L * T * D * B * T) / (seconds * rate)


@wrong("orthogonalize", "square root")
def orthogonalize_no_root(matrices, steps):
    a, b, c = A, B, C
    x = matrices / (matrices.square().sum(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(steps):
        square = x @ x.mT
        x = a * x + (b * square + c * square @ square) @ x
    return x
