from itertools import chain

import numpy as np
import torch

from tests.course.marks import right, wrong


@right("padding")
def by_the_gaps(lengths, seq_len):
    return sum(max(0, seq_len - n) for n in lengths) / seq_len / len(lengths)


@right("padding")
def by_a_grid(lengths, seq_len):
    return float((np.arange(seq_len) >= np.array(lengths)[:, None]).mean())


@wrong("padding", "negative padding")
def uncut(lengths, seq_len):
    return 1 - sum(lengths) / (len(lengths) * seq_len)


@wrong("padding", "share of real tokens")
def the_other_share(lengths, seq_len):
    return sum(min(n, seq_len) for n in lengths) / (len(lengths) * seq_len)


@wrong("padding", "one row")
def one_row(lengths, seq_len):
    return sum(seq_len - n for n in lengths if n < seq_len) / seq_len


@right("join")
def by_chaining(documents, end):
    return list(chain.from_iterable([*ids, end] for ids in documents))


@right("join")
def by_extending(documents, end):
    stream = []
    for ids in documents:
        stream.extend(ids)
        stream.append(end)
    return stream


@wrong("join", "only between")
def like_str_join(documents, end):
    stream = list(documents[0])
    for ids in documents[1:]:
        stream += [end, *ids]
    return stream


@wrong("join", "one flat list")
def nested(documents, end):
    return [[*ids, end] for ids in documents]


@wrong("join", "one id, and not a list")
def adds_a_number(documents, end):
    return [token for ids in documents for token in ids + end]


@wrong("join", "may be 0")
def end_if_there_is_one(documents, end):
    return [token for ids in documents for token in ids + ([end] if end else [])]


@right("window")
def by_two_slices(stream, index, seq_len):
    a, b = index * seq_len, (index + 1) * seq_len
    return stream[a:b], stream[a + 1 : b + 1]


@right("window")
def by_positions(stream, index, seq_len):
    places = [index * seq_len + i for i in range(seq_len)]
    return [[stream[p] for p in places], [stream[p + 1] for p in places]]


@wrong("window", "one token short")
def shifts_inside_the_row(stream, index, seq_len):
    row = stream[index * seq_len : (index + 1) * seq_len]
    return row[:-1], row[1:]


@wrong("window", "starts at token `index`")
def slides(stream, index, seq_len):
    return stream[index : index + seq_len], stream[index + 1 : index + seq_len + 1]


@wrong("window", "never a target")
def whole_chunks(stream, index, seq_len):
    row = stream[index * (seq_len + 1) :][: seq_len + 1]
    return row[:-1], row[1:]


def stacked(stream, numbers, seq_len, make=torch.tensor):
    pairs = [by_two_slices(stream, i, seq_len) for i in numbers]
    return make([x for x, _ in pairs]), make([y for _, y in pairs])


@right("epoch")
def fills_a_batch(stream, seq_len, batch_size, shuffled):
    batches, waiting = [], []
    for number in shuffled((len(stream) - 1) // seq_len):
        waiting.append(number)
        if len(waiting) == batch_size:
            batches.append(stacked(stream, waiting, seq_len))
            waiting = []
    return batches


@right("epoch")
def by_reshaping(stream, seq_len, batch_size, shuffled):
    n = max(0, len(stream) - 1) // seq_len
    tokens, order = torch.tensor(stream), shuffled(n)
    x, y = (tokens[k : k + n * seq_len].view(n, seq_len) for k in (0, 1))
    for b in range(n // batch_size):
        chosen = order[b * batch_size : (b + 1) * batch_size]
        yield [x[chosen], y[chosen]]


@wrong("epoch", "lack its last target")
def counts_the_inputs(stream, seq_len, batch_size, shuffled):
    order = shuffled(len(stream) // seq_len)
    starts = range(0, len(order) - batch_size + 1, batch_size)
    return [stacked(stream, order[i : i + batch_size], seq_len) for i in starts]


@wrong("epoch", "fewer than `batch_size`")
def keeps_the_rest(stream, seq_len, batch_size, shuffled):
    order = shuffled((len(stream) - 1) // seq_len)
    starts = range(0, len(order), batch_size)
    return [stacked(stream, order[i : i + batch_size], seq_len) for i in starts]


@wrong("epoch", "Call `shuffled` once")
def shuffles_in_the_loop(stream, seq_len, batch_size, shuffled):
    n = (len(stream) - 1) // seq_len
    starts = range(0, n - batch_size + 1, batch_size)
    return [stacked(stream, shuffled(n)[i : i + batch_size], seq_len) for i in starts]


@wrong("epoch", "small t")
def capital_t(stream, seq_len, batch_size, shuffled):
    order = shuffled((len(stream) - 1) // seq_len)
    starts = range(0, len(order) - batch_size + 1, batch_size)
    return [stacked(stream, order[i : i + batch_size], seq_len, torch.Tensor) for i in starts]


@wrong("padding", "cut off as padding")
def by_the_distance(lengths, seq_len):
    return sum(abs(seq_len - n) for n in lengths) / (seq_len * len(lengths))


@wrong("join", "after every token")
def ends_every_token(documents, end):
    out = []
    for d in documents:
        for t in d:
            out.append(t)
            out.append(end)
    return out


@wrong("epoch", "overlap")
def starts_at_its_number(stream, seq_len, batch_size, shuffled):
    order = shuffled((len(stream) - 1) // seq_len)
    numbers = range(len(order) // batch_size)
    return [stacked(stream, order[b : b + batch_size], seq_len) for b in numbers]


@wrong("padding", "documents' tokens")
def padding_divides_by_the_tokens(lengths, seq_len):
    used = np.minimum(lengths, seq_len).sum()
    return float((len(lengths) * seq_len - used) / max(1, sum(lengths)))
