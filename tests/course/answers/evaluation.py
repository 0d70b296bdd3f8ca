import math
from collections import Counter

import numpy as np
import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("log_likelihood")
def by_cross_entropy(logits, ids, start):
    return -F.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum")


@right("log_likelihood")
def by_a_loop(logits, ids, start):
    total = 0.0
    for t in range(start, len(ids)):
        total += float(logits[t - 1, ids[t]] - logits[t - 1].logsumexp(0))
    return total


@wrong("log_likelihood", "row t - 1")
def unshifted(logits, ids, start):
    return -F.cross_entropy(logits[start:], ids[start:], reduction="sum")


@wrong("log_likelihood", "You average", "minus the log-likelihood")
def the_training_loss(logits, ids, start):
    return F.cross_entropy(logits[start - 1 : -1], ids[start:])


@wrong("log_likelihood", "prompt's tokens")
def the_whole_text(logits, ids, start):
    return -F.cross_entropy(logits[:-1], ids[1:], reduction="sum")


@wrong("log_likelihood", "rounds to 0")
def log_of_a_product(logits, ids, start):
    return logits.softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]].prod().log()


@right("wilson")
def in_counts(right, n):
    z = 1.96
    reach = z * math.sqrt(right * (n - right) / n + z**2 / 4)
    return [(right + z**2 / 2 + sign * reach) / (n + z**2) for sign in (-1, 1)]


@right("wilson")
def by_solving_the_quadratic(right, n):
    score, c = right / n, 1.96**2 / n
    return tuple(sorted(np.roots([1 + c, -2 * score - c, score**2])))


@wrong("wilson", "plus or minus")
def from_the_textbook(right, n):
    p = right / n
    error = (p * (1 - p) / n) ** 0.5
    return p - 1.96 * error, p + 1.96 * error


@wrong("wilson", "Divide both")
def misplaced_bracket(right, n):
    p, c = right / n, 1.96**2 / n
    root = math.sqrt(c * p * (1 - p) + c**2 / 4)
    return (p + c / 2) / (1 + c) - root, (p + c / 2) / (1 + c) + root


@wrong("wilson", "z squared")
def forgets_the_square(right, n):
    p, c = right / n, 1.96 / n
    root = math.sqrt(c * p * (1 - p) + c**2 / 4)
    return (p + c / 2 - root) / (1 + c), (p + c / 2 + root) / (1 + c)


@right("f1")
def by_crossing_off(answer, reference):
    left = list(reference)
    for word in answer:
        if word in left:
            left.remove(word)
    return 2 * (len(reference) - len(left)) / (len(answer) + len(reference))


@right("f1")
def by_the_harmonic_mean(answer, reference):
    shared = sum(min(answer.count(word), reference.count(word)) for word in set(answer))
    return 2 / (len(answer) / shared + len(reference) / shared) if shared else 0


@wrong("f1", "divide by zero")
def unguarded(answer, reference):
    shared = sum((Counter(answer) & Counter(reference)).values())
    p, r = shared / len(answer), shared / len(reference)
    return 2 * p * r / (p + r)


@wrong("f1", "each shared word once")
def with_sets(answer, reference):
    return 2 * len(set(answer) & set(reference)) / (len(answer) + len(reference))


@wrong("f1", "every repeat")
def with_in(answer, reference):
    return 2 * len([w for w in answer if w in reference]) / (len(answer) + len(reference))


@wrong("log_likelihood", "Use `log_softmax`")
def log_of_a_softmax(logits, ids, start):
    return logits.softmax(-1).log()[range(start - 1, len(ids) - 1), ids[start:]].sum()


@wrong("log_likelihood", "the id 0")
def zero_as_padding(logits, ids, start):
    return -F.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum", ignore_index=0)


def picked(row, score, per_character, best=max):
    return best(row["choices"], key=lambda c: score(row["query"], c) / len(c) ** per_character)


@right("mark")
def as_booleans(quiz, score, per_character):
    return [picked(row, score, per_character) == row["choices"][row["gold"]] for row in quiz]


@right("mark")
def with_arrays(quiz, score, per_character):
    marks = []
    for row in quiz:
        totals = np.array([score(row["query"], choice) for choice in row["choices"]])
        if per_character:
            totals /= [len(choice) for choice in row["choices"]]
        marks.append(1.0 if totals.argmax() == row["gold"] else 0.0)
    return marks


@wrong("mark", "lowest score")
def as_if_losses(quiz, score, per_character):
    return [picked(r, score, per_character, min) == r["choices"][r["gold"]] for r in quiz]


@wrong("mark", "`gold` is an index")
def text_against_index(quiz, score, per_character):
    return [int(picked(row, score, per_character) == row["gold"]) for row in quiz]


@wrong("mark", "the list of marks")
def only_the_accuracy(quiz, score, per_character):
    return sum(as_booleans(quiz, score, per_character)) / len(quiz)


@right("paired_interval")
def exam_by_exam(first, second, drawn):
    gaps = [float(first[row].mean() - second[row].mean()) for row in drawn]
    return np.percentile(gaps, [2.5, 97.5])


@right("paired_interval")
def by_sorting(first, second, drawn):
    gaps = (first[drawn].mean(-1) - second[drawn].mean(-1)).sort().values
    return gaps[int(0.025 * len(gaps))], gaps[int(0.975 * len(gaps))]


@wrong("paired_interval", "keeps 90%")
def five_at_each_end(first, second, drawn):
    gaps = (first - second)[drawn].mean(1)
    return gaps.quantile(0.05), gaps.quantile(0.95)


@wrong("paired_interval", "first minus second")
def the_other_way(first, second, drawn):
    return by_sorting(second, first, drawn)


@wrong("paired_interval", "Each row is one exam")
def down_the_columns(first, second, drawn):
    gaps = (first - second)[drawn].mean(0)
    return gaps.quantile(0.025), gaps.quantile(0.975)


@wrong("mark", "starts at 0")
def best_score_from_zero(quiz, score, per_character):
    marks = []
    for row in quiz:
        s = [score(row["query"], c) / (len(c) if per_character else 1) for c in row["choices"]]
        marks += [int(s[row["gold"]] == max(0, *s))]
    return marks


@wrong("paired_interval", "`first` alone")
def draws_for_the_first_alone(first, second, drawn):
    gaps = torch.stack([(first[r].sum() - second.sum()) / len(r) for r in drawn])
    return tuple(gaps.quantile(torch.tensor([0.025, 0.975])).tolist())


@wrong("paired_interval", "number of exams")
def divides_by_the_exams(first, second, drawn):
    gaps = torch.stack([(first[r].sum() - second[r].sum()) / len(drawn) for r in drawn])
    return tuple(gaps.quantile(torch.tensor([0.025, 0.975])).tolist())


@wrong("f1", "each of its repeats")
def recounts_each_repeat(answer, reference):
    shared = sum(min(answer.count(w), reference.count(w)) for w in answer)
    return 2 * shared / (len(answer) + len(reference))


@wrong("wilson", "c / 4 under the root")
def c_not_squared(right, n):
    p, c = right / n, 1.96**2 / n
    root = math.sqrt(c * p * (1 - p) + c / 4)
    return (p + c / 2 - root) / (1 + c), (p + c / 2 + root) / (1 + c)


@wrong("f1", "divisor in brackets")
def divides_by_precision_alone(answer, reference):
    shared = sum((Counter(answer) & Counter(reference)).values())
    if not shared:
        return 0
    P, R = shared / len(answer), shared / len(reference)
    return 2 * P * R / P + R
