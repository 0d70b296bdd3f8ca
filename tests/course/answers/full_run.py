import json
import math
import statistics

import numpy as np

from tests.course.marks import right, wrong


@right("split")
def model_first(flops, ratio):
    n = (flops / 6 / ratio) ** 0.5
    return n, n * ratio


@right("split")
def tokens_first_and_rounded(flops, ratio):
    tokens = math.sqrt(flops * ratio / 6)
    return [round(flops / (6 * tokens)), round(tokens)]


@wrong("split", "square root")
def linear(flops, ratio):
    n = flops / (6 * ratio)
    return n, ratio * n


@wrong("split", "Mind the brackets")
def without_brackets(flops, ratio):
    n = math.sqrt(flops / 6 * ratio)
    return n, ratio * n


@wrong("split", "Use the argument")
def chinchilla_only(flops, ratio):
    n = math.sqrt(flops / 120)
    return n, 20 * n


@wrong("split", "Training takes 6")
def one_flop_each(flops, ratio):
    return math.sqrt(flops / ratio), math.sqrt(flops * ratio)


@right("seconds_left")
def by_median_speed(lines, steps, tokens_per_step):
    speeds = [line["tokens_per_s"] for line in lines if line.get("tokens_per_s")]
    return tokens_per_step * (steps - max(line["step"] for line in lines)) / np.median(speeds)


@right("seconds_left")
def by_median_step(lines, steps, tokens_per_step):
    each = [tokens_per_step / line["tokens_per_s"] for line in lines if line["step"] > 0]
    return statistics.median(each) * (steps - lines[-1]["step"])


@wrong("seconds_left", "step 0 has none")
def from_every_line(lines, steps, tokens_per_step):
    speed = statistics.median([line["tokens_per_s"] for line in lines])
    return (steps - lines[-1]["step"]) * tokens_per_step / speed


@wrong("seconds_left", "mean of the speeds")
def by_average(lines, steps, tokens_per_step):
    speeds = [line["tokens_per_s"] for line in lines[1:]]
    return (steps - lines[-1]["step"]) * tokens_per_step * len(speeds) / sum(speeds)


@wrong("seconds_left", "newest speed alone")
def by_the_last_line(lines, steps, tokens_per_step):
    return (steps - lines[-1]["step"]) * tokens_per_step / lines[-1]["tokens_per_s"]


@wrong("seconds_left", "Only some steps are logged")
def a_line_for_each_step(lines, steps, tokens_per_step):
    speed = statistics.median(line["tokens_per_s"] for line in lines[1:])
    return (steps - len(lines)) * tokens_per_step / speed


@wrong("seconds_left", "upper of the middle two")
def by_the_middle_index(lines, steps, tokens_per_step):
    speeds = sorted(line["tokens_per_s"] for line in lines[1:])
    return (steps - lines[-1]["step"]) * tokens_per_step / speeds[len(speeds) // 2]


def _record(folder):
    file = folder / "record.json"
    return file, json.loads(file.read_text()) if file.exists() else {}


@right("run_chain")
def with_one_record(stages, folder, run):
    file, done = _record(folder)
    if any(stages[name] != command for name, command in done.items()):
        raise ValueError("The commands have changed.")
    for name in [name for name in stages if name not in done]:
        if run(stages[name]):
            return name
        done[name] = stages[name]
        file.write_text(json.dumps(done))


@right("run_chain")
def with_a_file_for_each_stage(stages, folder, run):
    for name, command in stages.items():
        try:
            if (folder / name).read_text() != " ".join(command):
                raise ValueError(name)
        except FileNotFoundError:
            if run(command) != 0:
                return name
            (folder / name).write_text(" ".join(command))


@wrong("run_chain", "does not outlive the process")
def with_no_record(stages, folder, run):
    return next((name for name, command in stages.items() if run(command)), None)


@wrong("run_chain", "its command has changed", "old files")
def with_empty_markers(stages, folder, run):
    for name, command in stages.items():
        if not (folder / name).exists():
            if run(command):
                return name
            (folder / name).touch()


@wrong("run_chain", "a power cut")
def saving_on_the_way_out(stages, folder, run):
    file, done = _record(folder)
    try:
        for name, command in stages.items():
            if done.get(name, command) != command:
                raise ValueError(name)
            if name not in done and run(command):
                return name
            done[name] = command
    finally:
        file.write_text(json.dumps(done))


@wrong("run_chain", "negative status")
def failing_above_zero(stages, folder, run):
    return with_one_record(stages, folder, lambda command: run(command) > 0)


@wrong("run_chain", "overwrite days of training")
def like_make(stages, folder, run):
    file, done = _record(folder)
    for name, command in stages.items():
        if done.get(name) != command:
            if run(command):
                return name
            done[name] = command
            file.write_text(json.dumps(done))


@wrong("run_chain", "the list `stages[name]`")
def running_the_name(stages, folder, run):
    return next((name for name in stages if run(name)), None)


@wrong("run_chain", "can never be mended")
def with_every_command_fixed(stages, folder, run):
    plan = folder / "plan.txt"
    if plan.exists() and plan.read_text() != str(stages):
        raise ValueError("The plan has changed.")
    plan.write_text(str(stages))
    return with_one_record(stages, folder, run)


@wrong("split", "after taking the root")
def ratio_outside(flops, ratio):
    n = math.sqrt(flops / 6) / ratio
    return n, ratio * n


@wrong("run_chain", "has not changed")
def text_against_list(stages, folder, run):
    for name, command in stages.items():
        note = folder / f"{name}.done"
        if note.exists():
            if note.read_text() != command:
                raise ValueError(name)
            continue
        if run(command) != 0:
            return name
        note.write_text(json.dumps(command))


@wrong("seconds_left", "speed of 0")
def missing_as_zero(lines, steps, tokens_per_step):
    return (
        (steps - lines[-1]["step"])
        * tokens_per_step
        / statistics.median(x.get("tokens_per_s", 0) for x in lines)
    )


@wrong("seconds_left", "without sorting")
def unsorted_middle(lines, steps, tokens_per_step):
    s = [x["tokens_per_s"] for x in lines if "tokens_per_s" in x]
    return (
        (steps - lines[-1]["step"])
        * tokens_per_step
        / ((s[len(s) // 2] + s[(len(s) - 1) // 2]) / 2)
    )


@wrong("run_chain", "finished last")
def run_chain_record_holds_last_stage_only(stages, folder, run):
    record = folder / "done.json"
    done = json.loads(record.read_text()) if record.exists() else {}
    if any(done.get(name, command) != command for name, command in stages.items()):
        raise ValueError("changed")
    for name, command in stages.items():
        if name not in done:
            if run(command):
                return name
            done[name] = command
            record.write_text(json.dumps({name: command}))
    return None
