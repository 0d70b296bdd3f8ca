import math
import statistics
from collections import deque

import numpy as np

from tests.course.marks import right, wrong


@right("smooth")
def by_a_queue(values, window):
    last, result = deque(maxlen=window), []
    for value in values:
        last.append(value)
        result.append(statistics.median(last))
    return result


@right("smooth")
def by_numpy(values, window):
    return [np.median(values[: i + 1][-window:]) for i in range(len(values))]


@wrong("smooth", "negative index")
def wraps_round(values, window):
    return [statistics.median(values[i - window + 1 : i + 1]) for i in range(len(values))]


@wrong("smooth", "take the mean")
def averages(values, window):
    parts = [values[: i + 1][-window:] for i in range(len(values))]
    return [sum(part) / len(part) for part in parts]


@wrong("smooth", "one value too many")
def too_wide(values, window):
    return [statistics.median(values[max(0, i - window) : i + 1]) for i in range(len(values))]


@wrong("smooth", "upper middle")
def middle_of_sorted(values, window):
    parts = [sorted(values[: i + 1][-window:]) for i in range(len(values))]
    return [part[len(part) // 2] for part in parts]


@wrong("smooth", "too short")
def full_windows_only(values, window):
    return [statistics.median(values[i : i + window]) for i in range(len(values) - window + 1)]


@right("early_stop")
def by_counting(steps, val_losses, patience):
    lowest, bad = float("inf"), 0
    for step, loss in zip(steps, val_losses, strict=True):
        bad += 1
        if loss < lowest:
            lowest, best, bad = loss, step, 0
        if bad >= patience:
            break
    return step, best


@right("early_stop")
def by_argmin(steps, val_losses, patience):
    bests = [int(np.argmin(val_losses[: i + 1])) for i in range(len(steps))]
    stop = next((i for i, best in enumerate(bests) if i - best >= patience), -1)
    return [steps[stop], steps[bests[stop]]]


@wrong("early_stop", "back to 0")
def never_forgives(steps, val_losses, patience):
    lowest, bad = float("inf"), 0
    for step, loss in zip(steps, val_losses, strict=True):
        if loss < lowest:
            lowest, best = loss, step
        else:
            bad += 1
        if bad == patience:
            break
    return step, best


@wrong("early_stop", "one reading too many")
def strictly_more(steps, val_losses, patience):
    return by_counting(steps, val_losses, patience + 1)


@wrong("early_stop", "after the stop")
def best_of_all(steps, val_losses, patience):
    return by_counting(steps, val_losses, patience)[0], steps[np.argmin(val_losses)]


@wrong("early_stop", "never runs out")
def falls_off_the_end(steps, val_losses, patience):
    for i in range(len(steps)):
        best = np.argmin(val_losses[: i + 1])
        if i - best == patience:
            return steps[i], steps[best]


@right("diagnose")
def by_a_list_of_tests(losses, lrs, norms, val_losses, harm, blind, counting):
    loss = np.median(losses[-5:])
    tests = {
        "diverged": not loss <= 1.25 * blind,
        "zero_lr": not lrs[-1],
        "vanishing_gradients": np.median(norms[-5:]) < 1e-5,
        "nothing_to_learn": loss > counting - 0.3 and harm < 0.1,
        "low_lr": loss > counting + 0.3,
        "high_lr": loss > counting - 0.3,
        "overfitting": val_losses and val_losses[-1] - min(val_losses) > 0.2,
        "healthy": True,
    }
    return next(name for name, fits in tests.items() if fits)


@right("diagnose")
def by_early_returns(losses, lrs, norms, val_losses, harm, blind, counting):
    gap = by_a_queue(losses, 5)[-1] - counting
    if math.isnan(losses[-1]) or gap + counting > 1.25 * blind:
        return "diverged"
    if lrs[-1] == 0:
        return "zero_lr"
    if by_a_queue(norms, 5)[-1] < 1e-5:
        return "vanishing_gradients"
    if gap <= -0.3:
        rose = any(val_losses[-1] > earlier + 0.2 for earlier in val_losses)
        return "overfitting" if rose else "healthy"
    if harm < 0.1:
        return "nothing_to_learn"
    return "high_lr" if abs(gap) <= 0.3 else "low_lr"


@wrong("diagnose", "one freak batch")
def by_the_last_batch(losses, *others):
    return by_early_returns(losses[-1:], *others)


@wrong("diagnose", "only the warm-up")
def by_the_lowest_rate(losses, lrs, *others):
    return by_early_returns(losses, [min(lrs)], *others)


@wrong("diagnose", "Compare it with the lowest")
def against_the_first_reading(losses, lrs, norms, val_losses, *others):
    return by_early_returns(losses, lrs, norms, val_losses[:1] + val_losses[-1:], *others)


@wrong("diagnose", "no validation losses")
def expects_validation(losses, lrs, norms, val_losses, *others):
    return by_early_returns(losses, lrs, norms, [min(val_losses), val_losses[-1]], *others)


@wrong("diagnose", "larger vocabulary")
def fixed_landmarks(losses, lrs, norms, val_losses, harm, blind, counting):
    return by_early_returns(losses, lrs, norms, val_losses, harm, 7.6, 6.0)


@wrong("smooth", "without sorting")
def smooth_unsorted(values, window):
    out = []
    for i in range(len(values)):
        s = list(values[max(0, i - window + 1) : i + 1])
        n = len(s)
        out.append(s[n // 2] if n % 2 else (s[n // 2 - 1] + s[n // 2]) / 2)
    return out


@wrong("smooth", "rounds down")
def smooth_floor(values, window):
    out = []
    for i in range(len(values)):
        s = sorted(values[max(0, i - window + 1) : i + 1])
        n = len(s)
        out.append(s[n // 2] if n % 2 else (s[n // 2 - 1] + s[n // 2]) // 2)
    return out


@wrong("early_stop", "failing to beat itself")
def early_stop_first_twice(steps, val_losses, patience):
    best, at, bad = val_losses[0], steps[0], 0
    for step, loss in zip(steps, val_losses, strict=True):
        if loss < best:
            best, at, bad = loss, step, 0
        else:
            bad += 1
        if bad >= patience:
            return step, at
    return steps[-1], at


@wrong("diagnose", "last norm alone")
def diagnose_last_norm(losses, lrs, norms, val_losses, harm, blind, counting):
    loss, norm = by_a_queue(losses, 5)[-1], norms[-1]
    if math.isnan(loss) or loss > 1.25 * blind:
        return "diverged"
    if lrs[-1] == 0:
        return "zero_lr"
    if norm < 1e-5:
        return "vanishing_gradients"
    if loss > counting - 0.3 and harm < 0.1:
        return "nothing_to_learn"
    if loss > counting + 0.3:
        return "low_lr"
    if loss > counting - 0.3:
        return "high_lr"
    if val_losses and val_losses[-1] > min(val_losses) + 0.2:
        return "overfitting"
    return "healthy"


@wrong("diagnose", "divergence against `counting`")
def diagnose_counting(losses, lrs, norms, val_losses, harm, blind, counting):
    loss, norm = by_a_queue(losses, 5)[-1], by_a_queue(norms, 5)[-1]
    if math.isnan(loss) or loss > 1.25 * counting:
        return "diverged"
    if lrs[-1] == 0:
        return "zero_lr"
    if norm < 1e-5:
        return "vanishing_gradients"
    if loss > counting - 0.3 and harm < 0.1:
        return "nothing_to_learn"
    if loss > counting + 0.3:
        return "low_lr"
    if loss > counting - 0.3:
        return "high_lr"
    if val_losses and val_losses[-1] > min(val_losses) + 0.2:
        return "overfitting"
    return "healthy"
