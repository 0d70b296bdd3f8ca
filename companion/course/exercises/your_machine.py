"""The exercises of "Your machine"."""

import math
from collections.abc import Iterator

from companion.course.exercise import Case, Exercise, Slips


def _machines() -> Iterator[Case]:
    def case(about: str, memory: int, parameters: int, per_row: int) -> Case:
        return Case(about, {"memory": memory, "parameters": parameters, "per_row": per_row})

    yield case("a GPU of 8 GB", 8_000_000_000, 83_000_000, 140_000_000)
    yield case("a GPU of 24 GB", 24_000_000_000, 215_000_000, 470_000_000)
    yield case("a little room to spare", 4_000_000_000, 50_000_000, 310_000_000)
    yield case("rows that fill the memory exactly", 2_000_000_000, 100_000_000, 80_000_000)
    yield case("room for the model, and not for a row", 2_000_000_000, 120_000_000, 90_000_000)
    yield case("a model that is too large", 8_000_000_000, 700_000_000, 900_000_000)


def _flawed_rows(slips: Slips, memory: int, parameters: int, per_row: int) -> float:
    each = 4 if "weights only" in slips else 16
    each -= 4 * ("one average" in slips) + 8 * ("no optimizer" in slips)
    each = 6 if "six" in slips else each
    lasting = 0 if "no model" in slips else parameters * (1 if "one byte" in slips else each)
    share = (memory - lasting) / per_row
    if "model for each row" in slips:
        share = memory / (lasting + per_row)
    if "no brackets" in slips:
        share = memory - lasting // per_row
    if "added" in slips:
        share = (memory + lasting) / per_row
    if "backwards" in slips:
        share = -share
    rows: float = math.floor(share)
    if "fraction" in slips:
        rows = share
    elif "nearest" in slips:
        rows = round(share)
    elif "one more" in slips:
        rows += 1
    elif "strict" in slips:
        rows = math.ceil(share) - 1
    elif "one fewer" in slips:
        rows -= 1
    elif "up" in slips:
        rows = math.ceil(share)
    elif "remainder" in slips:
        rows = (memory - lasting) % per_row
    if "min" in slips:
        return min(0, rows)
    if "at least one" in slips:
        return max(1, rows)
    if "abs" in slips:
        return abs(rows)
    return rows if "negative" in slips else max(0, rows)


rows_that_fit = Exercise(
    title="the rows that fit",
    reference=lambda memory, parameters, per_row: max(0, (memory - 16 * parameters) // per_row),
    cases=_machines,
    flawed=_flawed_rows,
    mistakes={
        "negative": "When the model alone is too large, you return a negative number of rows. "
        "Return 0: `max` will do it.",
        "fraction": "You return part of a row. Round down, with `//`.",
        "weights only": "You allow 4 bytes for a parameter, which holds only the weight. Its "
        "gradient and the optimizer's two averages take 12 more.",
        "one average": "You allow 12 bytes for a parameter. There are four numbers, of 4 bytes "
        "each: the weight, its gradient and two averages.",
        "no optimizer": "You allow 8 bytes for a parameter, the weight and its gradient. The "
        "optimizer's two averages take 8 more.",
        "one byte": "You take a count of parameters away from a count of bytes. Each parameter "
        "takes 16 bytes.",
        "no model": "You give all the memory to the rows. Take the model's share away first.",
        "model for each row": "You pay for the model once for each row. All the rows pass through "
        "the same weights, so take those away once, and divide what is left.",
        "nearest": "You round to the nearest row, and a row that nearly fits does not. Round down.",
        "one more": "You count the first row that does not fit. Return one fewer.",
        "strict": "You leave out a row that fits exactly. Compare with `<=`.",
        "no brackets": "You divide only the model's bytes by `per_row`, since division comes "
        "before subtraction. Put brackets round the subtraction.",
        "min": "You take the smaller of your result and 0, so no row ever fits. Use `max`.",
        "up": "You round up, and a row that partly fits does not fit. Round down, with `//`.",
        "six": "You allow 6 bytes for a parameter. That is its FLOPs: its bytes are 16.",
        "added": "You add the model's bytes to the memory. Take them away.",
        "backwards": "You take the memory away from the model's bytes. It is the other way round.",
        "one fewer": "You return one row too few. `//` has already rounded down.",
        "remainder": "`%` gives the bytes that are left over. The number of rows is given by `//`.",
        "at least one": "You return 1 even when no row fits. Return 0 then.",
        "abs": "`abs` turns a shortage of memory into rows. Use `max(0, ...)`.",
    },
)


def _runs() -> Iterator[Case]:
    yield Case("a laptop", {"parameters": 83_000_000, "tokens": 500_000_000, "speed": 1.3e11})
    yield Case("a GPU", {"parameters": 215_000_000, "tokens": 4_300_000_000, "speed": 4.7e13})
    yield Case("a short run", {"parameters": 600_000, "tokens": 1_200_000, "speed": 7e10})


def _flawed_hours(slips: Slips, parameters: int, tokens: int, speed: float) -> float:
    passes = 1 if "forward only" in slips else 2 if "backward only" in slips else 3
    each = 16 if "bytes" in slips else passes * (1 if "no additions" in slips else 2)
    each = 1 if "no six" in slips else each
    work = each * parameters * (1 if "one token" in slips else tokens)
    seconds = work * speed if "times speed" in slips else work / speed
    if "upside down" in slips:
        seconds = speed / work
    if "no speed" in slips:
        seconds = work
    if "rounded" in slips:
        return round(seconds / 3600)
    if "360" in slips:
        return seconds / 360
    if "days" in slips:
        return seconds / 3600 / 24
    if "times 3600" in slips:
        return seconds * 3600
    unit = 1 if "seconds" in slips else 60 if "minutes" in slips else 3600
    return seconds // unit if "whole" in slips else seconds / unit


hours = Exercise(
    title="the hours",
    reference=lambda parameters, tokens, speed: 6 * parameters * tokens / speed / 3600,
    cases=_runs,
    flawed=_flawed_hours,
    mistakes={
        "seconds": "You return seconds. An hour has 3,600 of them. (`/ 60 * 60` divides and then "
        "multiplies, which changes nothing.)",
        "minutes": "You return minutes. Divide by 60 once more.",
        "forward only": "You count 2 operations for a parameter, which is the forward pass alone. "
        "The backward pass takes 4 more.",
        "backward only": "You count 4 operations for a parameter. The forward pass takes 2, and "
        "the backward pass takes 4 on top of that.",
        "no additions": "You count the multiplications, and not the additions that go with them. "
        "The speed counts both.",
        "bytes": "You count 16 for a parameter, which is its bytes. Its operations are 6.",
        "one token": "That is the time for one token. Every token goes through every parameter.",
        "times speed": "You multiply by the speed, so a faster machine would take longer. Divide.",
        "times 3600": "You multiply by 3,600 where you should divide. Mind the brackets: "
        "`a / b * c` is `(a / b) * c`.",
        "whole": "You round down to whole hours, so a short run takes none. Divide with `/`.",
        "no six": "You count one operation for each parameter and token. Training takes 6.",
        "upside down": "You divide the speed by the work. Time is work divided by speed.",
        "no speed": "You never use `speed`. Divide the work by it, to get seconds.",
        "rounded": "You round to whole hours, so a short run takes none. Return the fraction too.",
        "360": "You divide by 360. An hour has 3,600 seconds.",
        "days": "You return days. Divide the seconds by 3,600 and no more.",
    },
)
