import math

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.course.marks import right, wrong


def _pad(rows, filler):
    return pad_sequence([torch.tensor(row) for row in rows], True, filler)


def _labels(examples):
    return [[t if keep else -100 for t, keep in zip(*pair, strict=True)] for pair in examples]


@right("collate")
def with_pad_sequence(examples, pad_id):
    return _pad([ids for ids, _ in examples], pad_id), _pad(_labels(examples), -100)


@right("collate")
def with_a_padded_mask(examples, pad_id):
    longest = max(len(ids) for ids, _ in examples)
    ids = torch.tensor([ids + [pad_id] * (longest - len(ids)) for ids, _ in examples])
    mask = torch.tensor([mask + [False] * (longest - len(mask)) for _, mask in examples])
    return ids, ids.masked_fill(~mask, -100)


@wrong("collate", "by its id", "never learns to stop")
def masks_the_pad_token(examples, pad_id):
    ids, labels = _pad([ids for ids, _ in examples], pad_id), _pad(_labels(examples), pad_id)
    labels[ids == pad_id] = -100
    return ids, labels


@wrong("collate", "shifts by itself")
def as_in_our_loop(examples, pad_id):
    ids, labels = with_pad_sequence(examples, pad_id)
    return ids[:, :-1], labels[:, 1:]


@wrong("collate", "token after next")
def rolls_the_labels(examples, pad_id):
    ids, labels = with_pad_sequence(examples, pad_id)
    return ids, labels.roll(-1, dims=1)


@wrong("collate", "makes no copy")
def forgets_to_clone(examples, pad_id):
    ids = _pad([ids for ids, _ in examples], pad_id)
    labels = ids
    labels[~_pad([mask for _, mask in examples], False)] = -100
    return ids, labels


@wrong("collate", "0 is a real token")
def multiplies_by_the_mask(examples, pad_id):
    ids = _pad([ids for ids, _ in examples], pad_id)
    return ids, ids * _pad([mask for _, mask in examples], False)


@wrong("collate", "Pad each to the longest")
def does_not_pad(examples, pad_id):
    return torch.tensor([ids for ids, _ in examples]), torch.tensor(_labels(examples))


@right("split")
def counting_down(batch_size, processes, most):
    share, rows = batch_size // processes, most
    while share % rows:
        rows -= 1
    return rows, share // rows


@right("split")
def fewest_passes(batch_size, processes, most):
    for passes in range(1, batch_size + 1):
        rows, left = divmod(batch_size, processes * passes)
        if not left and rows <= most:
            return [rows, passes]


@wrong("split", "Divide by `processes`")
def forgets_the_processes(batch_size, processes, most):
    return counting_down(batch_size, 1, most)


@wrong("split", "the batch grows")
def takes_the_ceiling(batch_size, processes, most):
    rows = min(most, batch_size // processes)
    return rows, math.ceil(batch_size / (processes * rows))


@wrong("split", "It is only a limit")
def trusts_the_limit(batch_size, processes, most):
    return most, batch_size // (processes * most)


@wrong("split", "greatest common divisor")
def by_gcd(batch_size, processes, most):
    rows = math.gcd(batch_size // processes, most)
    return rows, batch_size // processes // rows


@wrong("split", "Divide with `//`")
def with_true_division(batch_size, processes, most):
    rows, _ = counting_down(batch_size, processes, most)
    return rows, batch_size / processes / rows


@wrong("collate", "the id 0 loses its label")
def with_and_or(examples, pad_id):
    labels = [[(m and t) or -100 for t, m in zip(*pair, strict=True)] for pair in examples]
    return _pad([ids for ids, _ in examples], pad_id), _pad(labels, -100)


@wrong("collate", "labels are padded with 0")
def zero_padded_labels(examples, pad_id):
    return _pad([ids for ids, _ in examples], pad_id), _pad(_labels(examples), 0)


@wrong("split", "divide the whole batch")
def divides_the_batch(batch_size, processes, most):
    rows = min(most, batch_size // processes)
    while batch_size % rows:
        rows -= 1
    return rows, batch_size // (rows * processes)


@wrong("split", "rows are left over")
def split_need_not_divide(batch_size, processes, most):
    share = batch_size // processes
    passes = next(p for p in range(1, share + 1) if share // p <= most)
    return share // passes, passes
