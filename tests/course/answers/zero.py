import torch

from tests.course.marks import right, wrong


@right("bytes_per_rank")
def with_ifs(parameters, ranks, stage):
    weights, gradients, optimizer = 2 * parameters, 2 * parameters, 12 * parameters
    if stage >= 1:
        optimizer /= ranks
    if stage >= 2:
        gradients /= ranks
    if stage == 3:
        weights /= ranks
    return weights, gradients, optimizer


@right("bytes_per_rank")
def in_whole_bytes(parameters, ranks, stage):
    return [n * parameters // (ranks if stage > i else 1) for n, i in [(2, 2), (2, 1), (12, 0)]]


@wrong("bytes_per_rank", "float32 copy")
def two_moments(parameters, ranks, stage):
    return [n * parameters / (ranks if stage > i else 1) for n, i in [(2, 2), (2, 1), (8, 0)]]


@wrong("bytes_per_rank", "only one thing")
def with_elif(parameters, ranks, stage):
    weights, gradients, optimizer = 2 * parameters, 2 * parameters, 12 * parameters
    if stage == 1:
        optimizer /= ranks
    elif stage == 2:
        gradients /= ranks
    elif stage == 3:
        weights /= ranks
    return weights, gradients, optimizer


@wrong("bytes_per_rank", "stage 1 shards the weights")
def in_the_order_returned(parameters, ranks, stage):
    return [n * parameters / (ranks if stage > i else 1) for i, n in enumerate([2, 2, 12])]


@right("zero1_step")
def with_slices(weights, gradients, optimizers):
    size, new = len(weights) // len(gradients), torch.empty_like(weights)
    for rank, optimizer in enumerate(optimizers):
        mine = slice(rank * size, (rank + 1) * size)
        new[mine] = optimizer(weights[mine], sum(g[mine] for g in gradients) / len(gradients))
    return new


@right("zero1_step")
def with_views(weights, gradients, optimizers):
    n = len(optimizers)
    w, g = weights.view(n, -1), torch.stack(gradients).mean(0).view(n, -1)
    return torch.stack([optimizers[r](w[r], g[r]) for r in range(n)]).flatten()


@wrong("zero1_step", "its own gradient")
def never_reduced(weights, gradients, optimizers):
    n = len(optimizers)
    return torch.cat(
        [optimizers[r](weights.chunk(n)[r], gradients[r].chunk(n)[r]) for r in range(n)]
    )


@wrong("zero1_step", "Take their mean")
def summed(weights, gradients, optimizers):
    n = len(optimizers)
    pieces = zip(optimizers, weights.chunk(n), sum(gradients).chunk(n), strict=True)
    return torch.cat([step(w, g) for step, w, g in pieces])


@wrong("zero1_step", "the whole vector")
def never_cut(weights, gradients, optimizers):
    return torch.cat([step(weights, sum(gradients) / len(gradients)) for step in optimizers])


@wrong("zero1_step", "unchanged")
def as_if_in_place(weights, gradients, optimizers):
    shards = weights.chunk(len(optimizers))
    mean = torch.stack(gradients).mean(0).chunk(len(optimizers))
    for step, w, g in zip(optimizers, shards, mean, strict=True):
        step(w, g)
    return torch.cat(shards)


@wrong("zero1_step", "every N-th number")
def dealt_like_rows(weights, gradients, optimizers):
    n, mean = len(optimizers), torch.stack(gradients).mean(0)
    return torch.cat([step(weights[r::n], mean[r::n]) for r, step in enumerate(optimizers)])


@wrong("bytes_per_rank", "among the weights")
def copy_in_weights(parameters, ranks, stage):
    w, g, o = 6 * parameters, 2 * parameters, 8 * parameters
    return (
        w / (ranks if stage >= 3 else 1),
        g / (ranks if stage >= 2 else 1),
        o / (ranks if stage >= 1 else 1),
    )


@wrong("zero1_step", "number of pieces")
def chunk_by_size(weights, gradients, optimizers):
    size = len(weights) // len(optimizers)
    mean = torch.stack(gradients).mean(0)
    return torch.cat(
        [
            o(w, g)
            for o, w, g in zip(optimizers, weights.chunk(size), mean.chunk(size), strict=False)
        ]
    )


@wrong("zero1_step", "with no `dim`")
def mean_of_everything(weights, gradients, optimizers):
    n = len(optimizers)
    return torch.cat(
        [
            optimizers[r](
                weights.chunk(n)[r], torch.stack([g.chunk(n)[r] for g in gradients]).mean()
            )
            for r in range(n)
        ]
    )


@wrong("zero1_step", "over the parameters")
def mean_along_the_rows(weights, gradients, optimizers):
    n, mean = len(optimizers), torch.stack(gradients).mean(dim=1)
    return torch.cat([optimizers[r](weights.chunk(n)[r], mean.chunk(n)[r]) for r in range(n)])


@wrong("zero1_step", "a single number")
def mean_of_the_whole_stack(weights, gradients, optimizers):
    n, mean = len(optimizers), torch.stack(gradients).mean()
    return torch.cat([optimizers[r](weights.chunk(n)[r], mean.chunk(n)[r]) for r in range(n)])
