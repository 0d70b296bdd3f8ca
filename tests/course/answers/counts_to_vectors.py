from collections import Counter, defaultdict

import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("count")
def by_zipping(tokens, n):
    table = defaultdict(Counter)
    for *context, word in zip(*(tokens[i:] for i in range(n)), strict=False):
        table[tuple(context)][word] += 1
    return table


@right("count")
def with_plain_dictionaries(tokens, n):
    table = {}
    for start in range(len(tokens) - n + 1):
        gram = tokens[start : start + n]
        row = table.setdefault(tuple(gram[:-1]), {})
        row[gram[-1]] = row.get(gram[-1], 0) + 1
    return table


@wrong("count", "hold n tokens")
def context_of_n(tokens, n):
    table = defaultdict(Counter)
    for i in range(len(tokens) - n):
        table[tuple(tokens[i : i + n])][tokens[i + n]] += 1
    return table


@wrong("count", "miss the last")
def stops_early(tokens, n):
    table = defaultdict(Counter)
    for i in range(len(tokens) - n):
        table[tuple(tokens[i : i + n - 1])][tokens[i + n - 1]] += 1
    return table


@wrong("count", "no whole context")
def from_the_first_token(tokens, n):
    table = defaultdict(Counter)
    for i, word in enumerate(tokens):
        table[tuple(tokens[i - n + 1 : i])][word] += 1
    return table


@wrong("count", "two levels")
def one_counter(tokens, n):
    return Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))


@wrong("count", "cannot be a dictionary's key")
def list_for_a_key(tokens, n):
    table = defaultdict(Counter)
    for i in range(n - 1, len(tokens)):
        table[tokens[i - n + 1 : i]][tokens[i]] += 1
    return table


@right("chance")
def with_an_early_return(table, context, word, V, k):
    if context not in table:
        return 1 / V
    row = Counter(table[context])
    return (row[word] + k) / (row.total() + V * k)


@right("chance")
def by_a_loop(table, context, word, V, k):
    top, bottom = k, k * V
    for other, times in table.get(context, {}).items():
        top += times * (other == word)
        bottom += times
    return top / bottom


@wrong("chance", "to the total once")
def forgets_the_vocabulary(table, context, word, V, k):
    row = table.get(context, {})
    return (row.get(word, 0) + k) / (sum(row.values()) + k)


@wrong("chance", "how many different words")
def length_of_the_row(table, context, word, V, k):
    row = table.get(context, {})
    return (row.get(word, 0) + k) / (len(row) + k * V)


@wrong("chance", "Use `.get`")
def square_brackets(table, context, word, V, k):
    return (table[context][word] + k) / (sum(table[context].values()) + k * V)


@wrong("chance", "1 / V")
def gives_up(table, context, word, V, k):
    if context not in table:
        return 0
    return (table[context].get(word, 0) + k) / (sum(table[context].values()) + k * V)


@wrong("chance", "counts as false")
def takes_no_context_for_a_new_one(table, context, word, V, k):
    return by_a_loop(table, context, word, V, k) if context else 1 / V


@right("pair_loss")
def as_a_classifier(word, neighbour, impostors):
    scores = torch.einsum("bd,bkd->bk", word, torch.cat([neighbour[:, None], impostors], dim=1))
    is_real = torch.zeros_like(scores)
    is_real[:, 0] = 1
    return F.binary_cross_entropy_with_logits(scores, is_real, reduction="sum") / len(word)


@right("pair_loss")
def round_by_round(word, neighbour, impostors):
    rounds = zip(word, neighbour, impostors, strict=True)
    return sum(F.softplus(-w @ c) + F.softplus(z @ w).sum() for w, c, z in rounds) / len(word)


def scores_of(word, neighbour, impostors):
    return (word * neighbour).sum(1), torch.bmm(impostors, word.unsqueeze(2)).squeeze(2)


@wrong("pair_loss", "average over the K")
def two_means(word, neighbour, impostors):
    real, fake = scores_of(word, neighbour, impostors)
    return -F.logsigmoid(real).mean() - F.logsigmoid(-fake).mean()


@wrong("pair_loss", "Negate their scores")
def everyone_is_real(word, neighbour, impostors):
    real, fake = scores_of(word, neighbour, impostors)
    return (-F.logsigmoid(real) - F.logsigmoid(fake).sum(1)).mean()


@wrong("pair_loss", "`F.logsigmoid`")
def one_minus_the_sigmoid(word, neighbour, impostors):
    real, fake = scores_of(word, neighbour, impostors)
    return -(torch.log(real.sigmoid() + 1e-9) + torch.log(1 - fake.sigmoid() + 1e-9).sum(1)).mean()


@wrong("pair_loss", "rounds to 0 or 1")
def in_two_steps(word, neighbour, impostors):
    real, fake = scores_of(word, neighbour, impostors)
    return (-real.sigmoid().log() - (-fake).sigmoid().log().sum(1)).mean()


@wrong("count", "1 too high")
def count_starts_at_one(tokens, n):
    table = {}
    for i in range(len(tokens) - n + 1):
        context, word = tuple(tokens[i : i + n - 1]), tokens[i + n - 1]
        if context not in table:
            table[context] = {}
        table[context][word] = table[context].get(word, 1) + 1
    return table


@wrong("count", "meets a new token")
def count_resets_the_row_for_a_new_word(tokens, n):
    table = {}
    for i in range(len(tokens) - n + 1):
        context, word = tuple(tokens[i : i + n - 1]), tokens[i + n - 1]
        if word not in table.get(context, {}):
            table[context] = {}
        table[context][word] = table[context].get(word, 0) + 1
    return table


@wrong("chance", "k + V")
def chance_k_plus_V(table, context, word, V, k):
    after = table.get(context, {})
    return (after.get(word, 0) + k) / (sum(after.values()) + k + V)


@wrong("chance", "gets k twice")
def chance_default_of_k(table, context, word, V, k):
    after = table.get(context, {})
    return (after.get(word, k) + k) / (sum(after.values()) + k * V)


@wrong("chance", "only when the context itself is new")
def chance_even_for_a_new_word(table, context, word, V, k):
    if context not in table or word not in table[context]:
        return 1 / V
    return (table[context][word] + k) / (sum(table[context].values()) + k * V)


@wrong("pair_loss", "logarithm away from 1")
def pair_loss_one_minus_the_logarithm(word, neighbour, impostors):
    fake = 1 - F.logsigmoid((word[:, None] * impostors).sum(-1))
    return (-F.logsigmoid((word * neighbour).sum(-1)) - fake.sum(-1)).mean()
