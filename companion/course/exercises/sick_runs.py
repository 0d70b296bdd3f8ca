"""The exercises of "When training goes wrong"."""

import statistics
from collections.abc import Iterator

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _sick_runs_diagnosis as diagnosis


def _curves() -> Iterator[Case]:
    losses = [6.2, 5.1, 5.6, 40.0, 4.4, 4.9, 3.7, 4.1]
    yield Case("a curve with one freak batch", {"values": losses, "window": 3})
    yield Case("a window of four", {"values": [3.0, 9.5, 1.5, 7.0, 2.5, 8.0, 0.5], "window": 4})
    yield Case("a window longer than the curve", {"values": [5.0, 2.0, 4.5], "window": 9})
    yield Case(
        "a run that has logged nothing yet",
        {"values": [], "window": 3},
        diagnosis="With no values there is nothing to smooth. Return an empty list.",
    )


def _middle(slips: Slips, part: list[float]) -> float:
    if not part:
        return part[0] if slips & {"unsorted", "upper middle"} else statistics.median(part)
    part, half = part if "unsorted" in slips else sorted(part), len(part) // 2
    is_odd = bool(len(part) % 2) != ("parity" in slips)
    if "upper middle" in slips or (is_odd and "always two" not in slips):
        return part[half]
    lower, upper = part[half - 1], part[half]
    if "low" in slips:
        return lower
    if "brackets" in slips:
        return lower + upper / 2
    return (lower + upper) // 2 if "floor" in slips else (lower + upper) / 2


def _flawed_smooth(slips: Slips, values: list[float], window: int) -> list[float]:
    window = 3 if "fixed window" in slips else window + ("one too many" in slips)
    window -= "one too few" in slips
    values = sorted(values) if "sorted first" in slips else values
    result: list[float] = []
    for i in range(window - 1 if "whole windows" in slips else 0, len(values)):
        start, stop = i + 1 - window, i + 1
        if "centred" in slips:
            start, stop = i - window // 2, i + window // 2 + 1
        if "forwards" in slips:
            start, stop = i, i + window
        if "from the start" in slips:
            start = 0
        if "without itself" in slips:
            start, stop = start - 1, max(1, i)
        source = result + values[i:] if "feeds back" in slips else values
        part = source[start if "negative start" in slips else max(0, start) : stop]
        if "mean" in slips:
            result.append(statistics.mean(part))
        else:
            result.append(_middle(slips, part))
    return result


smooth = Exercise(
    title="the running median",
    reference=lambda values, window: [
        statistics.median(values[max(0, end - window) : end]) for end in range(1, len(values) + 1)
    ],
    cases=_curves,
    flawed=_flawed_smooth,
    mistakes={
        "negative start": "Near the beginning your slice starts at a negative index, which counts "
        "from the end, so it is empty. Start it at 0 at the least, with `max`.",
        "mean": "You take the mean, so one freak value spoils every window that holds it. Take the "
        "median.",
        "one too many": "Your window holds one value too many. `values[i]` is itself one of them.",
        "upper middle": "Of an even number of values you take the upper middle one. The median is "
        "halfway between the two.",
        "low": "Of an even number of values you take the lower middle one, as `torch.median` does. "
        "Here the median is halfway between the two.",
        "whole windows": "You skip the first entries, so the result is too short. Where the window "
        "is not full yet, use the values that there are.",
        "centred": "Your window is centred, so it reads values that a live run has not logged yet. "
        "End it at `values[i]`.",
        "forwards": "Your window starts at `values[i]` and looks ahead. It should end there.",
        "without itself": "Your window stops just before `values[i]`. Include that value.",
        "from the start": "You take every value so far, so old losses hold the curve up. Take only "
        "the last `window`.",
        "unsorted": "You take the middle of the window without sorting it. Sort it first.",
        "feeds back": "You overwrite the list as you go, so later windows read smoothed values. "
        "Read from `values`, and write to a new list.",
        "floor": "You halve the middle two with `//`, which rounds down. Use `/`.",
        "brackets": "You halve only one of the middle two. Put brackets round their sum.",
        "always two": "You average two values even when their number is odd. Then the median is "
        "the middle one alone.",
        "parity": "You have odd and even the wrong way round. An odd number of values has one "
        "middle, and an even number has two.",
        "one too few": "Your window holds one value too few. It starts at `i - window + 1`.",
        "sorted first": "You sort the whole curve, which loses the order of the steps. Cut out a "
        "window first, and sort only that.",
        "fixed window": "Your window always holds three values. Use the argument `window`.",
    },
    errors={
        r"name '(statistics|median)' is not defined": "Import it first: `from statistics import "
        "median`.",
    },
)


def _readings() -> Iterator[Case]:
    for about, losses, patience in [
        ("a loss that turns and climbs", [6.0, 4.8, 4.1, 4.3, 4.6, 5.0, 5.5], 2),
        ("a wobble before the real turn", [6.0, 4.0, 4.2, 3.5, 3.9, 3.8, 3.7, 3.6, 3.0], 3),
        ("a loss that only equals its best", [5.0, 3.0, 3.0, 3.0, 3.4, 3.5], 2),
        ("patience that never runs out", [5.0, 4.0, 3.0, 3.2], 2),
        ("a model that was best at the start", [2.0, 2.4, 2.9, 3.1], 1),
    ]:
        steps = [25 * i for i in range(len(losses))]
        yield Case(about, {"steps": steps, "val_losses": losses, "patience": patience})
    yield Case(
        "a single reading",
        {"steps": [40], "val_losses": [3.0], "patience": 2},
        diagnosis="A single reading is both the last and the best. Return its step twice.",
    )


def _early_stop(steps: list[int], val_losses: list[float], patience: int) -> tuple[int, int]:
    best = 0
    for i, loss in enumerate(val_losses):
        if loss < val_losses[best]:
            best = i
        if i - best == patience:
            return steps[i], steps[best]
    return steps[-1], steps[best]


def _flawed_early_stop(
    slips: Slips, steps: list[int], val_losses: list[float], patience: int
) -> tuple[float, float] | None:
    patience = 1 if "no patience" in slips else patience + ("one late" in slips)
    patience -= "one early" in slips
    i = best = waited = 0
    for i in range(0 if slips & {"first counts", "from zero"} else 1, len(steps)):
        rival = val_losses[i - 1 if "previous" in slips else 0 if "first rival" in slips else best]
        rival = 0 if "from zero" in slips else rival
        if val_losses[i] < rival or ("ties" in slips and val_losses[i] == rival):
            waited = waited if "no reset" in slips else 0
            best = i if val_losses[i] <= val_losses[best] or "first rival" in slips else best
        else:
            waited += 1
        if waited >= patience:
            break
    else:
        if "no ending" in slips:
            return None
        best = i if "last twice" in slips else best
    if "hindsight" in slips:
        best = val_losses.index(min(val_losses))
    names = range(len(steps)) if "positions" in slips else steps
    answer = names[i], val_losses[best] if "the loss" in slips else names[best]
    return answer[::-1] if "swapped" in slips else answer


early_stop = Exercise(
    title="early stopping",
    reference=_early_stop,
    cases=_readings,
    flawed=_flawed_early_stop,
    mistakes={
        "no reset": "Your count of bad readings goes on after a new best. Set it back to 0 there.",
        "previous": "You compare each reading with the one before it, so a slow recovery counts as "
        "progress. Compare it with the best so far.",
        "one late": "You wait for one reading too many. Stop when the count reaches `patience`.",
        "ties": "A reading that only equals the best counts as a new best. Use `<`, not `<=`.",
        "positions": "You return positions in the lists. Return the steps at those positions.",
        "hindsight": "You take the best of all the readings, even those after the stop, which the "
        "run would never have made. Take the best up to the stop.",
        "no ending": "You return nothing when patience never runs out. After the loop, return the "
        "last step and the best one.",
        "no patience": "You stop at the first bad reading. Wait for `patience` of them in a row.",
        "the loss": "You return the best loss. Return the step at which it was measured.",
        "first counts": "You start with the first reading as the best, and then count it as "
        "failing to beat itself. Start the best at `math.inf`, or the loop at the second reading.",
        "from zero": "No reading ever counts as a new best. If your best starts at 0, no loss can "
        "beat it: start it at `math.inf`.",
        "first rival": "You compare every reading with the first. When one beats the best, store "
        "its loss as well as its step.",
        "one early": "You stop one reading too soon. Wait until `patience` of them have failed.",
        "last twice": "When patience never runs out, you return the last step as the best too. The "
        "best may be earlier.",
        "swapped": "Your pair is the wrong way round. The step at which to stop comes first.",
    },
)


diagnose = Exercise(
    title="diagnosing a run",
    reference=lambda *gauges: diagnosis.flawed(Slips(), *gauges),
    cases=diagnosis.cases,
    flawed=diagnosis.flawed,
    mistakes=diagnosis.MISTAKES,
    errors={
        r"name '(statistics|median)' is not defined": "Import it first: `from statistics import "
        "median`.",
    },
)
