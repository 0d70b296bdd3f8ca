from collections import Counter
from itertools import pairwise

import torch

from tests.course.marks import right, wrong


def counted(words, allowed):
    counts = Counter()
    for word, times in words:
        for left, second in pairwise(word):
            if allowed(left, second):
                counts[left, second] += times
    return counts


@right("best_pair")
def by_the_largest_byte(words):
    return counted(words, lambda a, b: max(a + b) > 127).most_common(1)[0][0]


@right("best_pair")
def filtered_afterwards(words):
    pairs = [pair for word, times in words for pair in list(pairwise(word)) * times]
    for pair, _ in Counter(pairs).most_common():
        if not b"".join(pair).isascii():
            return list(pair)


@wrong("best_pair", "even if it is English")
def plain_bpe(words):
    return counted(words, lambda a, b: True).most_common(1)[0][0]


@wrong("best_pair", "both halves")
def neither_ascii(words):
    return counted(words, lambda a, b: not a.isascii() and not b.isascii()).most_common(1)[0][0]


@wrong("best_pair", "with its count")
def one_index_short(words):
    return counted(words, lambda a, b: not (a + b).isascii()).most_common(1)[0]


@wrong("best_pair", "half a character")
def by_decoding(words):
    return counted(words, lambda a, b: not (a + b).decode().isascii()).most_common(1)[0][0]


@wrong("best_pair", "key=counts.get")
def no_key(words):
    return max(counted(words, lambda a, b: not (a + b).isascii()))


def joined(word, pair):
    for i, neighbours in enumerate(pairwise(word)):
        if neighbours == tuple(pair):
            return [*word[:i], b"".join(pair), *joined(word[i + 2 :], pair)]
    return word


@right("new_merges")
def by_recursion(words, count):
    if not count:
        return []
    pair = filtered_afterwards(words)
    return [pair, *by_recursion([(joined(word, pair), n) for word, n in words], count - 1)]


@right("new_merges")
def in_a_copy(words, count):
    words, found = list(words), []
    while len(found) < count:
        found.append(by_the_largest_byte(words))
        for i, (word, times) in enumerate(words):
            words[i] = joined(word, found[-1]), times
    return found


@wrong("new_merges", "the words never change")
def with_the_result_thrown_away(words, count):
    found = []
    for _ in range(count):
        found.append(by_the_largest_byte(words))
        for word, _ in words:
            joined(word, found[-1])
    return found


@wrong("new_merges", "the original words")
def always_from_the_argument(words, count):
    found, current = [], words
    for _ in range(count):
        found.append(by_the_largest_byte(current))
        current = [(joined(word, found[-1]), times) for word, times in words]
    return found


@wrong("new_merges", "the new tokens")
def as_tokens(words, count):
    return [left + second for left, second in in_a_copy(words, count)]


@right("grow")
def row_by_row(weight, pieces):
    for ids in pieces:
        row = sum(weight[i] for i in ids) / len(ids)
        weight = torch.vstack([weight, row])
    return weight


@right("grow")
def as_a_product(weight, pieces):
    shares = torch.zeros(len(pieces), len(weight))
    for token, ids in enumerate(pieces):
        for i in ids:
            shares[token, i] += 1 / len(ids)
    return torch.cat([weight, shares @ weight])


@wrong("grow", "Take the mean", "add the pieces")
def summed(weight, pieces):
    return torch.cat([weight, *(weight[ids].sum(0, keepdim=True) for ids in pieces)])


@wrong("grow", "one number, repeated")
def no_axis(weight, pieces):
    new = torch.empty(len(pieces), weight.shape[1])
    for token, ids in enumerate(pieces):
        new[token] = weight[ids].mean()
    return torch.cat([weight, new])


@wrong("grow", "new rows alone")
def forgets_the_old(weight, pieces):
    return torch.stack([weight[ids].mean(0) for ids in pieces])


@wrong("grow", "Average over the pieces")
def wrong_axis(weight, pieces):
    return torch.cat([weight, torch.stack([weight[ids].mean(1) for ids in pieces])])


@wrong("grow", "number of new tokens")
def over_the_new_tokens(weight, pieces):
    return torch.vstack([weight, *(sum(weight[i] for i in p) / len(pieces) for p in pieces)])


@wrong("grow", "averages everything")
def by_a_mean_of_everything(weight, pieces):
    return torch.vstack([weight, *(weight[p].mean() for p in pieces)])
