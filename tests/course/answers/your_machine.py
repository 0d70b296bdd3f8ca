import math

from tests.course.marks import right, wrong


@right("rows_that_fit")
def by_adding_rows(memory, parameters, per_row):
    rows = 0
    while 4 * 4 * parameters + (rows + 1) * per_row <= memory:
        rows += 1
    return rows


@right("rows_that_fit")
def with_an_early_return(memory, parameters, per_row):
    left = memory - parameters * 16
    if left < 0:
        return 0
    return math.floor(left / per_row)


@wrong("rows_that_fit", "negative")
def never_checks(memory, parameters, per_row):
    return (memory - 16 * parameters) // per_row


@wrong("rows_that_fit", "only the weight")
def size_of_the_file(memory, parameters, per_row):
    return max(0, (memory - 4 * parameters) // per_row)


@wrong("rows_that_fit", "once for each row")
def divides_by_everything(memory, parameters, per_row):
    return memory // (16 * parameters + per_row)


@wrong("rows_that_fit", "part of a row", "negative")
def plain_division(memory, parameters, per_row):
    return (memory - 16 * parameters) / per_row


@wrong("rows_that_fit", "fits exactly")
def strictly_less(memory, parameters, per_row):
    rows = 0
    while 16 * parameters + (rows + 1) * per_row < memory:
        rows += 1
    return rows


@right("hours")
def pass_by_pass(parameters, tokens, speed):
    forward = 2 * parameters * tokens
    return (forward + 2 * forward) / (speed * 60 * 60)


@right("hours")
def by_tokens_a_second(parameters, tokens, speed):
    tokens_a_second = speed / (6 * parameters)
    return tokens / tokens_a_second / 3600


@wrong("hours", "return seconds")
def no_conversion(parameters, tokens, speed):
    return 6 * parameters * tokens / speed


@wrong("hours", "forward pass alone")
def no_backward(parameters, tokens, speed):
    return 2 * parameters * tokens / speed / 3600


@wrong("hours", "Mind the brackets")
def no_brackets(parameters, tokens, speed):
    return 6 * parameters * tokens / speed * 3600


@wrong("hours", "whole hours")
def floors(parameters, tokens, speed):
    return 6 * parameters * tokens // (speed * 3600)


@wrong("rows_that_fit", "brackets round the subtraction")
def rows_that_fit_no_brackets(memory, parameters, per_row):
    return max(0, memory - 16 * parameters // per_row)


@wrong("rows_that_fit", "Use `max`")
def rows_that_fit_min_for_max(memory, parameters, per_row):
    return min(0, (memory - 16 * parameters) // per_row)
