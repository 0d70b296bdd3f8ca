import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("column")
def by_slicing(x, weight, rank, N):
    width = len(weight) // N
    return F.linear(x, weight[rank * width : (rank + 1) * width])


@right("column")
def by_einsum(x, weight, rank, N):
    return torch.einsum("btd,fd->btf", x, weight.reshape(N, -1, x.shape[-1])[rank])


@wrong("column", "You cut the inputs")
def columns_as_stored(x, weight, rank, N):
    width = weight.shape[1] // N
    part = slice(rank * width, (rank + 1) * width)
    return F.linear(x[..., part], weight[:, part])


@wrong("column", "like cards")
def every_nth(x, weight, rank, N):
    return F.linear(x, weight[rank::N])


@wrong("column", "Transpose it")
def untransposed(x, weight, rank, N):
    return x @ weight.chunk(N)[rank]


@wrong("column", "Use `//`")
def true_division(x, weight, rank, N):
    width = len(weight) / N
    return F.linear(x, weight[rank * width : (rank + 1) * width])


@wrong("column", "shares overlap")
def from_the_rank(x, weight, rank, N):
    return F.linear(x, weight[rank : rank + len(weight) // N])


@right("row")
def by_the_width_of_the_piece(piece, weight, rank, N, all_reduce):
    width = piece.shape[-1]
    return all_reduce(F.linear(piece, weight.narrow(1, rank * width, width)))


@right("row")
def transposed_first(piece, weight, rank, N, all_reduce):
    part = torch.matmul(piece, weight.t().tensor_split(N)[rank])
    return all_reduce(part) if N > 1 else part


@wrong("row", "only its own part")
def as_if_in_place(piece, weight, rank, N, all_reduce):
    part = F.linear(piece, weight.chunk(N, 1)[rank])
    all_reduce(part)
    return part


@wrong("row", "You average")
def like_a_gradient(piece, weight, rank, N, all_reduce):
    return all_reduce(F.linear(piece, weight.chunk(N, 1)[rank]) / N)


@wrong("row", "Multiply first")
def reduced_too_soon(piece, weight, rank, N, all_reduce):
    return F.linear(all_reduce(piece), weight.chunk(N, 1)[rank])


@wrong("row", "You cut the outputs")
def rows_as_stored(piece, weight, rank, N, all_reduce):
    return all_reduce(piece @ weight.chunk(N)[rank].T)


@wrong("row", "Once is enough")
def and_then_averaged(piece, weight, rank, N, all_reduce):
    return all_reduce(by_the_width_of_the_piece(piece, weight, rank, N, all_reduce)) / N


@right("bubble")
def one_less_the_work(stages, micro_batches):
    return 1 - micro_batches / (micro_batches + stages - 1)


@right("bubble")
def by_counting_slots(stages, micro_batches):
    slots = range(stages + micro_batches - 1)
    idle = [not 0 <= slot - stage < micro_batches for stage in range(stages) for slot in slots]
    return sum(idle) / len(idle)


@wrong("bubble", "by the working time")
def as_in_the_megatron_paper(stages, micro_batches):
    return (stages - 1) / micro_batches


@wrong("bubble", "The bubble is the rest")
def utilisation(stages, micro_batches):
    return micro_batches / (micro_batches + stages - 1)


@wrong("bubble", "waits only for the others")
def no_minus_one(stages, micro_batches):
    return stages / (stages + micro_batches)


@right("split_mlp")
def from_the_two_layers(x, gate, up, down, rank, N, all_reduce):
    piece = F.silu(by_slicing(x, gate, rank, N)) * by_slicing(x, up, rank, N)
    return by_the_width_of_the_piece(piece, down, rank, N, all_reduce)


@right("split_mlp")
def from_the_shares(x, gate, up, down, rank, N, all_reduce):
    a, b = x @ gate.chunk(N)[rank].T, x @ up.chunk(N)[rank].T
    return all_reduce((a * a.sigmoid() * b) @ down.T.chunk(N)[rank])


@wrong("split_mlp", "all-reduced twice")
def reduced_again(x, gate, up, down, rank, N, all_reduce):
    return all_reduce(from_the_two_layers(x, gate, up, down, rank, N, all_reduce))


@wrong("split_mlp", "on that of `up`")
def gating_the_other(x, gate, up, down, rank, N, all_reduce):
    return from_the_two_layers(x, up, gate, down, rank, N, all_reduce)


@wrong("split_mlp", "whole MLP by itself")
def not_cut(x, gate, up, down, rank, N, all_reduce):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


@right("job_order")
def with_two_counters(micro_batches, ahead):
    jobs, started, done = [], 0, 0
    while done < micro_batches:
        if started < micro_batches and started - done < ahead:
            jobs.append(("forward", started))
            started += 1
        else:
            jobs.append(("backward", done))
            done += 1
    return jobs


@right("job_order")
def by_sorting(micro_batches, ahead):
    jobs = [(way, i) for way in ("backward", "forward") for i in range(micro_batches)]
    return sorted(jobs, key=lambda job: job[1] + ahead * (job[0] == "backward"))


@wrong("job_order", "some that do not exist")
def always_filling(micro_batches, ahead):
    return [("forward", i) for i in range(ahead)] + by_sorting(micro_batches, ahead)[
        min(ahead, micro_batches) :
    ]


@wrong("job_order", "one micro-batch more")
def forward_then_backward(micro_batches, ahead):
    return by_sorting(micro_batches, ahead + 1)


@wrong("job_order", "need their backward passes")
def never_drained(micro_batches, ahead):
    return by_sorting(micro_batches, ahead)[: -min(ahead, micro_batches)]


@wrong("column", "number of pieces")
def split_for_chunk(x, weight, rank, N):
    return x @ weight.split(N)[rank].T


@wrong("job_order", "only when the stage holds")
def backward_only_when_full(micro_batches, ahead):
    jobs, held = [], []
    for i in range(micro_batches):
        jobs.append(("forward", i))
        held.append(i)
        if len(held) == ahead:
            jobs.append(("backward", held.pop(0)))
    return jobs


@wrong("bubble", "both halves")
def both_halves(stages, micro_batches):
    return 2 * (stages - 1) / (stages + micro_batches - 1)


@wrong("column", "give it another name")
def with_the_letter_as_a_size(x, weight, rank, N):
    return x @ weight[rank * (F // N) : (rank + 1) * (F // N)].T


@wrong("job_order", "too high")
def job_order_backward_numbered_as_forward(micro_batches, ahead):
    jobs = []
    for i in range(micro_batches + ahead):
        if i >= ahead:
            jobs.append(("backward", i))
        if i < micro_batches:
            jobs.append(("forward", i))
    return jobs
