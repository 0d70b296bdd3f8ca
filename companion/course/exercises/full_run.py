"""The exercises of "The full run"."""

import math
from collections.abc import Iterator
from statistics import mean, median, median_high, median_low

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _full_run_chain as chains

Lines = list[dict[str, float]]


def _budgets() -> Iterator[Case]:
    yield Case("a night on one GPU", {"flops": 1.7e18, "ratio": 20})
    yield Case("a week on eight", {"flops": 9.1e20, "ratio": 20})
    yield Case("a small model that reads for longer", {"flops": 4.3e19, "ratio": 150})


def _split(flops: float, ratio: float) -> tuple[float, float]:
    parameters = math.sqrt(flops / (6 * ratio))
    return parameters, ratio * parameters


def _flawed_split(slips: Slips, flops: float, ratio: float) -> tuple[float, float]:
    ratio = 20 if "always 20" in slips else ratio
    each = 1 if "no 6" in slips else 2 if "forward only" in slips else 6
    square = flops / each / (1 if "no ratio" in slips else ratio)
    if "brackets" in slips:
        square = flops / each * ratio
    if "outside the root" in slips:
        square /= ratio
    parameters = square if "no root" in slips else math.sqrt(square)
    tokens = parameters / ratio if "divided" in slips else parameters * ratio
    return (tokens, parameters) if "swapped" in slips else (parameters, tokens)


split = Exercise(
    title="the split of a budget",
    reference=_split,
    cases=_budgets,
    flawed=_flawed_split,
    mistakes={
        "no root": "You return the square of the parameters. The tokens grow with the model, so "
        "`N` is in the cost twice: take the square root.",
        "swapped": "You return the tokens first. Return `(parameters, tokens)`.",
        "no 6": "You count one FLOP for each parameter and token. Training takes 6.",
        "forward only": "You count 2 FLOPs for each parameter and token, which is the forward pass "
        "alone. With the backward pass it is 6.",
        "no ratio": "You size the model as if it read one token for each parameter, and then give "
        "it more, which overspends. Divide by `ratio` under the root.",
        "brackets": "You multiply by `ratio` under the root, where you should divide. Mind the "
        "brackets: `a / 6 * b` is `(a / 6) * b`.",
        "outside the root": "You divide by `ratio` after taking the root, which leaves most of the "
        "budget unspent. The cost is `6 * ratio * N**2`, so `ratio` goes under the root.",
        "divided": "You divide the parameters by `ratio`. It is tokens for each parameter, so "
        "multiply.",
        "always 20": "You use 20 whatever `ratio` is. Use the argument.",
    },
)


def _logs() -> Iterator[Case]:
    def case(about: str, speeds: dict[int, int], steps: int, tokens_per_step: int) -> Case:
        lines: Lines = [{"step": 0, "val_loss": 8.7}]
        lines += [{"step": step, "tokens_per_s": speed} for step, speed in speeds.items()]
        return Case(about, {"lines": lines, "steps": steps, "tokens_per_step": tokens_per_step})

    speeds = {1: 4000, 10: 52000, 20: 49000, 30: 51000, 40: 53000}
    yield case("a slow first step", speeds, 7600, 65536)
    speeds = {1: 900, 5: 8300, 10: 8100, 15: 8600, 20: 7900, 25: 8400, 30: 2100}
    yield case("a machine that was busy for a moment", speeds, 170, 1024)
    # The middle two are so close that the median of the steps' times is right as well.
    speeds = {1: 700, 5: 6060, 10: 6400, 15: 6000, 20: 6300, 25: 5500}
    yield case("an even number of speeds", speeds, 90, 512)
    yield case("a single speed", {1: 800}, 40, 256)


def _seconds_left(lines: Lines, steps: int, tokens_per_step: int) -> float:
    speed = median(line["tokens_per_s"] for line in lines if "tokens_per_s" in line)
    return (steps - lines[-1]["step"]) * tokens_per_step / speed


def _flawed_left(slips: Slips, lines: Lines, steps: int, tokens_per_step: int) -> float:
    timed = [line for line in lines if "tokens_per_s" in line or "every line" in slips]
    speeds = [line["tokens_per_s"] for line in timed]
    if "zero for none" in slips:
        speeds = [line.get("tokens_per_s", 0) for line in lines]
    speed = mean(speeds) if "mean" in slips else median(speeds)
    if slips & {"upper middle", "lower middle"}:
        speed = median_high(speeds) if "upper middle" in slips else median_low(speeds)
    if "newest" in slips:
        speed = speeds[-1]
    if "unsorted" in slips:
        speed = speeds[len(speeds) // 2]
    if "unsorted pair" in slips:
        speed = (speeds[len(speeds) // 2] + speeds[(len(speeds) - 1) // 2]) / 2
    done = len(lines) if "count lines" in slips else lines[-1]["step"]
    if "count speeds" in slips:
        done = len(speeds)
    left = steps if "whole run" in slips else done if "so far" in slips else steps - done
    return left * (1 if "steps for tokens" in slips else tokens_per_step) / speed


seconds_left = Exercise(
    title="the time that is left",
    reference=_seconds_left,
    cases=_logs,
    flawed=_flawed_left,
    mistakes={
        "every line": "You look for a speed in every line. The line for step 0 has none, since "
        "nothing had been trained: skip the lines without one.",
        "zero for none": "You count a line with no speed as a speed of 0, which pulls the median "
        "down. Skip those lines.",
        "mean": "You take the mean of the speeds, which one slow step drags down. Take the median.",
        "newest": "You trust the newest speed alone, so one busy moment swings the forecast. Take "
        "the median of them all.",
        "unsorted": "You take the middle of the speeds in the order that they came. The median is "
        "the middle once they are sorted.",
        "unsorted pair": "You take the middle one or two of the speeds without sorting them. Sort "
        "them first, or use `statistics.median`.",
        "upper middle": "Of an even number of speeds you take the upper of the middle two. The "
        "median is their mean, which `statistics.median` gives.",
        "lower middle": "Of an even number of speeds you take the lower of the middle two, as "
        "`torch.median` does. The median is their mean, which `statistics.median` gives.",
        "count lines": "You count the lines as the steps done. Only some steps are logged: read "
        "`step` in the last line.",
        "count speeds": "You count the speeds as the steps done. Each covers several steps: read "
        "`step` in the last line.",
        "whole run": "That is the time for the whole run. Take away the steps that are done.",
        "so far": "That is the time spent so far. Count the steps that are still to come.",
        "steps for tokens": "You divide steps by a speed that is in tokens. Multiply by "
        "`tokens_per_step` first.",
    },
)


run_chain = Exercise(
    title="a chain that can be restarted",
    reference=chains.run_chain,
    cases=chains.histories,
    observe=chains.start_repeatedly,
    flawed=chains.flawed,
    mistakes=chains.MISTAKES,
    errors={
        chains.NOT_A_COMMAND: "Give `run` the stage's command, the list `stages[name]`, as it is.",
        r"data must be str, not list|must be str, not list": "A file holds text, and a command is "
        "a list. `json.dumps` turns it into text.",
        r"FileNotFoundError.*\n.*(read_|load|open\([^,]*\))": "You read a file that is not there. "
        "At the first start `folder` is empty, so ask `.exists()` first.",
    },
    properties=[chains.keeps_a_file],
)
