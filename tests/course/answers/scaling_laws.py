import math
import statistics

import numpy as np

from tests.course.marks import right, wrong


@right("fit")
def with_the_standard_library(compute, losses):
    line = statistics.linear_regression([*map(math.log, compute)], [*map(math.log, losses)])
    return math.e**line.intercept, -line.slope


@right("fit")
def in_powers_of_ten(compute, losses):
    line = np.polyfit(np.log10(compute), np.log10(losses), deg=1)
    return 10 ** line[1], -line[0]


@wrong("fit", "minus the slope")
def keeps_the_sign(compute, losses):
    slope, intercept = np.polyfit(np.log(compute), np.log(losses), 1)
    return np.exp(intercept), slope


@wrong("fit", "which is ln a")
def stays_in_logarithms(compute, losses):
    slope, intercept = np.polyfit(np.log(compute), np.log(losses), 1)
    return intercept, -slope


@wrong("fit", "losses themselves")
def one_logarithm(compute, losses):
    slope, intercept = np.polyfit(np.log(compute), losses, 1)
    return np.exp(intercept), -slope


@wrong("fit", "Fit all the runs")
def joins_the_ends(compute, losses):
    alpha = math.log(losses[0] / losses[-1]) / math.log(compute[-1] / compute[0])
    return losses[0] * compute[0] ** alpha, alpha


@right("exact_match")
def with_lists(marks, k):
    passed = [all(row[t : t + k]) for row in marks.tolist() for t in range(len(row) - k + 1)]
    return sum(passed) / len(passed)


@right("exact_match")
def start_by_start(marks, k):
    starts = range(marks.shape[1] - k + 1)
    return sum((marks[:, t : t + k].sum(1) == k).float().mean() for t in starts) / len(starts)


@wrong("exact_match", "miss the last stretch")
def one_start_too_few(marks, k):
    passed = [all(row[t : t + k]) for row in marks.tolist() for t in range(len(row) - k)]
    return sum(passed) / len(passed)


@wrong("exact_match", "assumes that they are independent")
def by_the_formula(marks, k):
    return float(marks.float().mean() ** k)


@wrong("exact_match", "into the next")
def flattens(marks, k):
    return marks.flatten().unfold(0, k, 1).all(1).float().mean().item()


@wrong("exact_match", "mean of booleans")
def never_converts(marks, k):
    return marks.unfold(1, k, 1).all(-1).mean().item()


@wrong("exact_match", "across the stretches")
def exact_match_all_along_axis_one(right, k):
    windows = right.unfold(1, k, 1)
    return windows.all(dim=1).float().mean().item()
