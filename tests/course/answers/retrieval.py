import math
from collections import defaultdict

import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("chunk")
def until_the_end(words, size, overlap):
    chunks = []
    for start in range(0, len(words), size - overlap):
        chunks.append(words[start : start + size])
        if start + size >= len(words):
            break
    return chunks


@right("chunk")
def by_recursion(words, size, overlap):
    if len(words) <= size:
        return [words] if words else []
    return [words[:size], *by_recursion(words[size - overlap :], size, overlap)]


@wrong("chunk", "only repeats")
def every_start(words, size, overlap):
    return [words[i : i + size] for i in range(0, len(words), size - overlap)]


@wrong("chunk", "full size")
def drops_the_tail(words, size, overlap):
    return [words[i : i + size] for i in range(0, len(words) - size + 1, size - overlap)]


@wrong("chunk", "no chunk at all")
def loses_a_short_text(words, size, overlap):
    return [words[i : i + size] for i in range(0, len(words) - overlap, size - overlap)]


@wrong("chunk", "do not overlap")
def side_by_side(words, size, overlap):
    return [words[i : i + size] for i in range(0, len(words), size)]


@right("weight")
def as_lucene_writes_it(count, length, holders, total, k, b):
    idf = math.log(1 + (total - holders + 0.5) / (holders + 0.5))
    return idf * count / (count + k * ((1 - b) + b * length))


@right("weight")
def by_shrinking_the_count(count, length, holders, total, k, b):
    shrunk = count / (1 + b * (length - 1))
    return (math.log(total + 1) - math.log(holders + 0.5)) * shrunk / (shrunk + k)


@wrong("weight", "multiplies only")
def without_brackets(count, length, holders, total, k, b):
    return math.log((total + 1) / (holders + 0.5)) * count / (count + k * (1 - b) + b * length)


@wrong("weight", "k + 1")
def from_another_book(count, length, holders, total, k, b):
    return (k + 1) * as_lucene_writes_it(count, length, holders, total, k, b)


@wrong("weight", "for ever", "ignore the length")
def nearly_tf_idf(count, length, holders, total, k, b):
    return math.log((total + 1) / (holders + 0.5)) * count / k


@right("pool")
def row_by_row(hidden, mask):
    means = [vectors[real.bool()].mean(0) for vectors, real in zip(hidden, mask, strict=True)]
    return torch.stack([mean / mean.norm() for mean in means])


@right("pool")
def by_einsum(hidden, mask):
    return F.normalize(torch.einsum("btd,bt->bd", hidden, mask / mask.sum(1, keepdim=True)))


@wrong("pool", "over the padding")
def ignores_the_mask(hidden, mask):
    return F.normalize(hidden.mean(1), dim=-1)


@wrong("pool", "not of length 1")
def just_the_mean(hidden, mask):
    return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


@wrong("pool", "whole batch")
def one_norm(hidden, mask):
    mean = just_the_mean(hidden, mask)
    return mean / mean.norm()


def relative(words, passages):
    return len(words) * len(passages) / sum(len(other) for other in passages)


@right("build_index")
def word_by_word(passages, weigh):
    index = {}
    for word in set().union(*passages):
        having = {i: words for i, words in enumerate(passages) if word in words}
        index[word] = {
            i: weigh(words.count(word), relative(words, passages), len(having), len(passages))
            for i, words in having.items()
        }
    return index


@right("build_index")
def counts_and_then_weights(passages, weigh):
    index = defaultdict(lambda: defaultdict(int))
    for i, words in enumerate(passages):
        for word in words:
            index[word][i] += 1
    for row in index.values():
        for i in row:
            row[i] = weigh(row[i], relative(passages[i], passages), len(row), len(passages))
    return index


@wrong("build_index", "every mention")
def mentions_for_holders(passages, weigh):
    everything, index = [word for words in passages for word in words], defaultdict(dict)
    for i, words in enumerate(passages):
        for word in words:
            length = relative(words, passages)
            index[word][i] = weigh(words.count(word), length, everything.count(word), len(passages))
    return index


@wrong("build_index", "before you have seen", "Divide it by the average")
def in_one_pass(passages, weigh):
    index = defaultdict(dict)
    for i, words in enumerate(passages):
        for word in set(words):
            holders = len(index[word]) + 1
            index[word][i] = weigh(words.count(word), len(words), holders, len(passages))
    return index


@wrong("build_index", "only the last is left")
def one_passage_for_a_word(passages, weigh):
    return {word: dict([max(row.items())]) for word, row in word_by_word(passages, weigh).items()}


@wrong("weight", "`total + 1`")
def without_the_one(count, length, holders, total, k, b):
    rarity = math.log(total) - math.log(holders + 0.5)
    return rarity * count / (count + k + k * b * (length - 1))


@wrong("build_index", "different words")
def length_in_different_words(passages, weigh):
    mean = sum(map(len, passages)) / len(passages)
    index = {}
    for word in {w for p in passages for w in p}:
        where = [i for i, p in enumerate(passages) if word in p]
        index[word] = {
            i: weigh(
                passages[i].count(word), len(set(passages[i])) / mean, len(where), len(passages)
            )
            for i in where
        }
    return index


@wrong("build_index", "average length down")
def floors_the_average(passages, weigh):
    mean = sum(map(len, passages)) // len(passages)
    index = {}
    for word in {w for p in passages for w in p}:
        where = [i for i, p in enumerate(passages) if word in p]
        index[word] = {
            i: weigh(passages[i].count(word), len(passages[i]) / mean, len(where), len(passages))
            for i in where
        }
    return index


@wrong("pool", "mask of integers")
def indexes_with_integers(hidden, mask):
    means = torch.stack([h[m].mean(0) for h, m in zip(hidden, mask, strict=True)])
    return means / means.norm(dim=-1, keepdim=True)


@wrong("weight", "covers only")
def closes_the_log_early(count, length, holders, total, k, b):
    return count / (count + k * (1 - b + b * length)) * math.log(total + 1) / (holders + 0.5)


@wrong("build_index", "words in all the passages")
def divides_by_all_the_words(passages, weigh):
    words, index = sum(map(len, passages)), defaultdict(dict)
    for i, passage in enumerate(passages):
        for word in passage:
            holders = sum(word in other for other in passages)
            index[word][i] = weigh(
                passage.count(word), len(passage) / words, holders, len(passages)
            )
    return index
