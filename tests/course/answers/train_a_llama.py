import math
import statistics

import torch

from tests.course.marks import right, wrong


@right("guesses")
def by_growing_a_list(ids):
    seen, pairs = [ids[0]], []
    for token in ids[1:]:
        pairs.append((list(seen), token))
        seen.append(token)
    return pairs


@right("guesses")
def by_enumerating(ids):
    return [[ids[: i + 1], token] for i, token in enumerate(ids[1:])]


@wrong("guesses", "nothing before it")
def from_zero(ids):
    return [(ids[:i], token) for i, token in enumerate(ids)]


@wrong("guesses", "only the one token")
def neighbours(ids):
    return [(ids[i], ids[i + 1]) for i in range(len(ids) - 1)]


@wrong("guesses", "after the last one")
def runs_off_the_end(ids):
    return [(ids[: i + 1], ids[i + 1]) for i in range(len(ids))]


@wrong("guesses", "same list")
def without_a_copy(ids):
    seen, pairs = [], []
    for i in range(len(ids) - 1):
        seen.append(ids[i])
        pairs.append((seen, ids[i + 1]))
    return pairs


@wrong("guesses", "id 0 is a token")
def stops_at_a_false_token(ids):
    pairs, rest = [], iter(ids[1:])
    while token := next(rest, None):
        pairs.append((ids[: len(pairs) + 1], token))
    return pairs


@right("loss")
def by_statistics(chances):
    return statistics.mean(math.log(1 / p) for p in chances)


@right("loss")
def by_torch(chances):
    return -torch.tensor(chances).log().mean().item()


@wrong("loss", "minus sign")
def negative(chances):
    return sum(math.log(p) for p in chances) / len(chances)


@wrong("loss", "longer text")
def total(chances):
    return sum(-math.log(p) for p in chances)


@wrong("loss", "average the chances")
def log_of_mean(chances):
    return -math.log(statistics.mean(chances))


@wrong("loss", "rounds to 0")
def by_product(chances):
    return -math.log(math.prod(chances)) / len(chances)


@wrong("guesses", "first place where a token occurs")
def position_by_index(ids):
    return [(ids[: ids.index(token)], token) for token in ids[1:]]


@wrong("guesses", "inside the loop")
def returns_the_first_pair(ids):
    for i in range(1, len(ids)):
        return [(ids[:i], ids[i])]


@wrong("guesses", "brackets of its own")
def appends_two_things(ids):
    pairs = []
    for i in range(1, len(ids)):
        pairs.append(ids[:i], ids[i])
    return pairs


@wrong("guesses", "takes it apart")
def adds_the_halves(ids):
    pairs = []
    for i in range(1, len(ids)):
        pairs += (ids[:i], ids[i])
    return pairs


@wrong("loss", "`math.log`")
def calls_ln(chances):
    return sum(-math.ln(p) for p in chances) / len(chances)


@wrong("loss", "skip the first guess")
def counts_from_one(chances):
    return sum(-math.log(chances[i]) for i in range(1, len(chances))) / len(chances)


@wrong("loss", "one by one")
def logarithm_of_the_list(chances):
    return -math.log(chances) / len(chances)


@wrong("loss", "inside the loop")
def returns_the_first_surprise(chances):
    for p in chances:
        return -math.log(p) / len(chances)


@wrong("loss", "divide inside the loop")
def loss_divides_inside_the_loop(chances):
    total = 0
    for p in chances:
        total += -math.log(p)
        total /= len(chances)
    return total
