import torch

from tests.course.marks import right, wrong


@right("ring")
def two_loops_in_place(chunks, rank, swap):
    n = len(chunks)
    for step in range(n - 1):
        chunks[(rank - step - 1) % n] += swap(chunks[(rank - step) % n])
    for step in range(n - 1):
        chunks[(rank - step) % n] = swap(chunks[(rank + 1 - step) % n])
    return chunks


@right("ring")
def carrying_a_total_from_another_start(chunks, rank, swap):
    n = len(chunks)
    i = (rank - 1) % n
    total = chunks[i]
    for _ in range(n - 1):
        i = (i - 1) % n
        total = swap(total) + chunks[i]
    done = {i: total}
    while len(done) < n:
        i = (i - 1) % n
        done[i] = total = swap(total)
    return tuple(done[i] for i in range(n))


@wrong("ring", "stop after the first lap")
def reduce_scatter_only(chunks, rank, swap):
    n = len(chunks)
    for step in range(n - 1):
        chunks[(rank - step - 1) % n] += swap(chunks[(rank - step) % n])
    return chunks


@wrong("ring", "second lap adds")
def always_adds(chunks, rank, swap):
    n = len(chunks)
    for step in range(2 * n - 2):
        chunks[(rank - step - 1) % n] += swap(chunks[(rank - step) % n])
    return chunks


@wrong("ring", "starts with the same chunk as the first")
def copied_loop(chunks, rank, swap):
    n = len(chunks)
    for step in range(n - 1):
        chunks[(rank - step - 1) % n] += swap(chunks[(rank - step) % n])
    for step in range(n - 1):
        chunks[(rank - step - 1) % n] = swap(chunks[(rank - step) % n])
    return chunks


@wrong("ring", "the chunk that you sent")
def back_in_the_same_place(chunks, rank, swap):
    n = len(chunks)
    for step in range(n - 1):
        chunks[(rank - step) % n] += swap(chunks[(rank - step) % n])
    for step in range(n - 1):
        chunks[(rank + 1 - step) % n] = swap(chunks[(rank + 1 - step) % n])
    return chunks


def walk(chunks, swap, start, way):
    n = len(chunks)
    for step in range(2 * n - 2):
        arrived, place = swap(chunks[(start + way * step) % n]), (start + way * (step + 1)) % n
        chunks[place] = arrived + chunks[place] if step < n - 1 else arrived
    return chunks


@right("ring")
def numbered_backwards(chunks, rank, swap):
    return walk(chunks, swap, -rank, 1)


@wrong("ring", "as if `rank` did not matter")
def all_from_chunk_0(chunks, rank, swap):
    return walk(chunks, swap, 0, -1)


@wrong("ring", "as if `rank` did not matter")
def all_from_the_last_chunk(chunks, rank, swap):
    return walk(chunks, swap, -1, -1)


@wrong("ring", "as if `rank` did not matter")
def all_upwards_from_chunk_1(chunks, rank, swap):
    return walk(chunks, swap, 1, 1)


@wrong("ring", "the wrong way round")
def upwards(chunks, rank, swap):
    return walk(chunks, swap, rank, 1)


@wrong("ring", "the wrong way round")
def upwards_from_the_next_chunk(chunks, rank, swap):
    return walk(chunks, swap, rank + 1, 1)


@wrong("ring", "the wrong way round")
def upwards_from_the_chunk_before(chunks, rank, swap):
    n = len(chunks)
    for step in range(n - 1):
        chunks[(rank + step - 2) % n] += swap(chunks[(rank + step - 1) % n])
    for step in range(n - 1):
        chunks[(rank + step - 1) % n] = swap(chunks[(rank + step) % n])
    return chunks


@wrong("ring", "the wrong way round")
def downwards_when_numbered_backwards(chunks, rank, swap):
    return walk(chunks, swap, -rank, -1)


@wrong("ring", "stop after the first lap")
def one_lap_from_another_start(chunks, rank, swap):
    return reduce_scatter_only(chunks, rank + 2, swap)


@wrong("ring", "sends 12 chunks where 6 would do")
def whole_vectors(chunks, rank, swap):
    total = passing = torch.stack(chunks)
    for _ in chunks[1:]:
        passing = swap(passing)
        total = total + passing
    return list(total)


@wrong("ring", "would hang")
def last_rank_keeps_quiet(chunks, rank, swap):
    if rank < len(chunks) - 1:
        chunks[rank] += swap(chunks[rank])
    return chunks


@wrong("ring", "`% N`")
def no_wrapping(chunks, rank, swap):
    for step in range(len(chunks) - 1):
        chunks[rank - step] = swap(chunks[rank + 1 - step])
    return chunks


@wrong("ring", "`return` missing")
def no_return(chunks, rank, swap):
    two_loops_in_place(chunks, rank, swap)


@right("average")
def divide_first(gradient, count, all_reduce):
    gradient /= all_reduce(count).item()
    return all_reduce(gradient)


@right("average")
def one_message(gradient, count, all_reduce):
    both = all_reduce(torch.cat([gradient, count.reshape(1)]))
    return both[:-1] / both[-1]


@wrong("average", "each rank's own mean", "0 / 0")
def mean_of_means(gradient, count, all_reduce):
    return all_reduce(gradient / count) / all_reduce(torch.tensor(1.0))


@wrong("average", "counts need an `all_reduce`")
def own_count(gradient, count, all_reduce):
    return all_reduce(gradient) / count


@wrong("average", "use what that returns")
def as_if_in_place(gradient, count, all_reduce):
    all_reduce(gradient)
    all_reduce(count)
    return gradient / count


@wrong("average", "wait for it for ever")
def nothing_to_add(gradient, count, all_reduce):
    if count == 0:
        return torch.zeros_like(gradient)
    return all_reduce(gradient) / all_reduce(count)


@wrong("average", "has that weight already")
def weighted_again(gradient, count, all_reduce):
    return all_reduce(count * gradient) / all_reduce(count)


@wrong("ring", "In the first lap you add")
def ring_sent_slot(chunks, rank, swap):
    N, c = len(chunks), list(chunks)
    for t in range(N - 1):
        got = swap(c[(rank - t) % N])
        c[(rank - t) % N] = c[(rank - t) % N] + got
    for t in range(N - 1):
        c[(rank - t) % N] = swap(c[(rank + 1 - t) % N])
    return c


@wrong("average", "as having one")
def average_clamped(gradient, count, all_reduce):
    return all_reduce(gradient) / all_reduce(count.clamp(min=1))


@wrong("ring", "one place above")
def ring_wrong_neighbour(chunks, rank, swap):
    n, out = len(chunks), list(chunks)
    for turn in range(2 * n - 2):
        got, i = swap(out[(rank - turn) % n]), (rank - turn + 1) % n
        out[i] = out[i] + got if turn < n - 1 else got
    return out
