"""Runs that stay calm and still go wrong: they learn nothing, learn by heart, or wait.

What goes wrong in a run that learns from preference pairs, or from rewards.
"""

import math
from itertools import pairwise, takewhile
from statistics import mean, median

from companion.workflows.health.history import FEWEST, Curve, History
from companion.workflows.health.report import Finding
from companion.workflows.health.stability import SOLVED, TINY_NORM, decay_cure

NO_STRUCTURE = 0.05  # of the frequency loss: text gains several times this from the token before
LONG_WAIT = 0.3  # of the time that a step takes
OVERHEAD = 0.005  # seconds: putting a batch together may take this long on the fastest disk
HICCUP = 1.0  # seconds: a busy machine may lose this much in all, and then recover


def ended_badly(state: str, error: str) -> Finding:
    if state == "killed":
        evidence = "The trainer is gone, and left no error."
        cure = (
            "The same command resumes. If nobody ended it, the machine may have run out of "
            "memory: lower micro_batch_size."
        )
        return Finding("killed", "The run was killed", evidence, cure)
    cure = "Mend that, and give the same command again. It goes on from the last checkpoint."
    return Finding("failed", "The run failed", error or "It left no message.", cure)


def zero_lr(run: History) -> Finding | None:
    zeros = list(takewhile(lambda point: point.value == 0, reversed(run.lr)))
    if run.recipe.lr == 0:
        evidence = "lr is 0, so no weight has changed."
        cure = "Set lr=0.001 for a small new model, or lr=5e-5 to fine-tune a pretrained one."
    elif len(zeros) >= 3:  # a schedule may well touch zero at its very end
        evidence = f"The rate has been 0 since step {zeros[-1].step:,}, so nothing has changed."
        cure = "The schedule ends before the run does. Leave decay_steps out, or set min_lr."
    else:
        return None
    return Finding("zero_lr", "The learning rate is zero", evidence, cure)


def nothing_to_learn(run: History) -> Finding | None:
    if not run.has_had_time:
        return None
    now, baseline = run.loss.recent(), run.data.frequency_loss if run.data else None
    patternless = run.data and baseline and run.data.pair_gain < NO_STRUCTURE * baseline
    unsolved = [level.step for level in run.loss.levels() if level.value > SOLVED]
    solved_early = max(unsolved, default=0) < run.step / 2
    if solved_early and (not run.val or run.val[-1].value < 10 * SOLVED):
        evidence = f"The loss has been under {SOLVED} for more than half of the run."
        cure = (
            "The data is too easy, or repeats itself, or is already known. Look at it with "
            "`companion data inspect`, and add more varied data or take fewer steps."
        )
    elif baseline and patternless and now > 0.9 * baseline:
        evidence = (
            f"The loss is {now:.3g}, and merely counting the tokens gives {baseline:.3g}. In this "
            "data a token says next to nothing about the one after it."
        )
        cure = (
            "No setting will help. Look at the data with `companion data inspect`: it may be "
            "shuffled or encoded, or be the wrong column."
        )
    else:
        return None
    return Finding("nothing_to_learn", "There is nothing to learn from the data", evidence, cure)


def stuck(run: History) -> Finding | None:
    """A new model that has had its chance, and has got no further than counting would."""
    if not run.has_had_time:
        return None
    if run.recipe.init_from:
        return _unmoved(run)
    first, now, lr = run.loss[0].value, run.loss.recent(), run.recipe.lr
    if now > 0.98 * first:
        evidence = f"The loss began at {first:.3g}, and is {now:.3g} after {run.step:,} steps."
    elif (data := run.data) and data.frequency_loss:
        if now < data.frequency_loss - 0.2 * data.pair_gain:
            return None
        evidence = (
            f"The loss is {now:.3g} after {run.step:,} steps. Counting tokens gives "
            f"{data.frequency_loss:.3g}, and counting pairs of them about "
            f"{data.frequency_loss - data.pair_gain:.3g}."
        )
    else:
        return None

    usual = run.usual_lr
    if lr > 8 * usual:
        evidence += f" lr={lr:g} is very high for a model of this width."
        cure = f"Start a new run with lr={usual:.1g}."
        return Finding("high_lr", "The learning rate is too high", evidence, cure)
    cure = decay_cure(run)
    if not cure and lr < usual / 10:
        cure = f"lr={lr:g} is very low for a new model of this width. Try lr={usual:.1g}."
    if not cure and (now > 0.98 * first or run.step >= 1000):  # else it may only need time
        cure = "Try lr three times higher and three times lower, and lower any model.dropout."
    return Finding("stalled", "The model is hardly learning", evidence, cure) if cure else None


def _unmoved(run: History) -> Finding | None:
    """A trained model may have little left to gain, so only a loss that stands still counts."""
    val = run.val.values()
    if len(val) < 2 or max(val) - min(val) > 0.001 * val[0] or run.recipe.lr >= 1e-6:
        return None
    evidence = f"val_loss is still {val[-1]:.3g} after {run.step:,} steps."
    cure = f"lr={run.recipe.lr:g} is very low, even for fine-tuning. Try lr=5e-5."
    return Finding("stalled", "The model is hardly learning", evidence, cure)


def overfitting(run: History) -> Finding | None:
    if len(run.val) < 3:
        return None
    best, last = min(run.val, key=lambda point: point.value), run.val[-1]
    turn = next(point for point in run.val if point.value <= 1.03 * best.value)
    then, now = run.loss.near(turn.step), run.loss.near(last.step)
    worse = last.value - best.value > max(0.05, 0.03 * best.value)
    apart = min(then, last.value) - now > 0.5
    if then - now < max(0.05, 2 * run.loss.noise()) or not (worse or apart):
        return None
    evidence = (
        f"Since step {turn.step:,} the training loss has fallen from {then:.3g} to {now:.3g}, "
        f"while val_loss has gone from {turn.value:.3g} to {last.value:.3g}."
    )
    cure = f"Add data, or stop near step {best.step:,}, or set model.dropout=0.1."
    if best.step == 0:
        cure = "Add data, or lower lr: the model was at its best before it was trained."
    if run.data:
        epochs = last.step * run.recipe.batch_size / max(1, run.data.rows)
        evidence += f" The run has read its data {epochs:,.1f} times."
        if epochs <= 1:
            cure = "No row was seen twice, so check that data.val is the same kind as data.train."
    saved = [point for point in run.val if point.step in run.folder.checkpoint_steps()]
    if saved and (kept := min(saved, key=lambda point: point.value)).value < last.value:
        cure += f" The best checkpoint is {run.folder.checkpoint(kept.step).name}."
    return Finding("overfitting", "The model is overfitting", evidence, cure)


def starved(run: History) -> Finding | None:
    """The loop logs `data_wait` only where it is notable. The first step always starts cold."""
    lines = [line for line in run.records if "tokens_per_s" in line][1:]
    if len(lines := lines[-max(5, len(lines) // 2) :]) < 5:
        return None
    wait = median(line.get("data_wait", 0.0) for line in lines)
    speed = max(1, median(line["tokens_per_s"] for line in lines))
    lost = wait * run.recipe.batch_size * run.recipe.seq_len / speed  # seconds in each step
    steps = lines[-1]["step"] - lines[0]["step"]
    if wait < LONG_WAIT or lost < OVERHEAD or lost * steps < HICCUP:
        return None
    evidence = f"{wait:.0%} of each step goes on waiting for its batch."
    cure = (
        "Put the cache on a fast local disk, by setting COMPANION_CACHE, and resume. If it is on "
        "one already, look for other programs that keep the disk or the CPU busy."
    )
    return Finding("starved", "The device is starved of data", evidence, cure)


ALIKE = 0.9  # the share of groups with equal rewards at which a step is mostly wasted
FAR_BELOW = -5.0  # at beta=0.1, a chosen reply has then lost 50 nats


def equal_halves(run: History) -> Finding | None:
    margins = run.curve("margin").values()
    if len(margins) < FEWEST or max(map(abs, margins + run.grad.values())) > TINY_NORM:
        return None
    evidence = "In every logged batch, the chosen and the rejected reply had the same score."
    cure = (
        "Look at the pairs with `companion data inspect`. If the two replies differ only after "
        f"seq_len={run.recipe.seq_len} tokens, raise it."
    )
    return Finding("nothing_to_learn", "There is nothing to learn from the data", evidence, cure)


def guessing(run: History) -> Finding | None:
    """A ranking may sit at chance and then jump, so most of the run must be over."""
    steps = run.folder.read_status().get("steps", run.step)
    if not run.has_had_time or run.step < 0.75 * steps:
        return None
    accuracy = run.curve("accuracy").values()
    accuracy = accuracy[-max(2 * FEWEST, len(accuracy) // 4) :]
    held_out = run.curve("val_accuracy").values()[-1:]
    if not accuracy or max([mean(accuracy), *held_out]) > 0.6:
        return None
    if min([run.loss.recent(), *run.val.values()[-1:]]) < 0.98 * math.log(2):
        return None
    evidence = (
        f"After {run.step:,} steps it ranks {mean(accuracy):.0%} of the pairs correctly, and its "
        f"loss is {run.loss.recent():.3g}. Tossing a coin gives 50% and 0.693."
    )
    cure = (
        "Start from a model that has been through SFT, and try lr three times higher and three "
        "times lower. If you cannot tell the chosen replies from the rejected, neither can it."
    )
    return Finding("stalled", "The model is hardly learning", evidence, cure)


def drifted(run: History) -> Finding | None:
    """DPO asks only that the rejected reply falls further than the chosen one."""
    chosen, beta = run.curve("chosen_reward"), run.recipe.dpo.beta
    if len(chosen) < FEWEST or chosen.recent() > FAR_BELOW:
        return None
    evidence = (
        f"chosen_reward is {chosen.recent():.3g}: the log-probability of a chosen reply has fallen "
        f"by {-chosen.recent() / beta:,.0f}. The model has moved to replies that are in no pair."
    )
    cure = f"Read samples.jsonl. If they are worse, lower lr, or use dpo.beta={3 * beta:.2g}."
    return Finding("drifted", "The chosen replies have become unlikely", evidence, cure)


def no_signal(run: History) -> Finding | None:
    """A model that has learned its task also gives equal replies, and that is no illness."""
    alike, reward = run.curve("no_signal").values(), run.curve("reward")
    if len(alike) < FEWEST or (share := mean(alike[-2 * FEWEST :])) < ALIKE:
        return None
    if reward.recent() - min(reward.values()[:FEWEST]) > 3 * _noise(reward):
        return None
    evidence = (
        f"In {share:.0%} of the groups every reply gets the same reward, so none is pushed up or "
        f"down. The mean reward is {reward.recent():.3g}."
    )
    cure = (
        "If the replies are all wrong, do some SFT first, use easier prompts, or give partial "
        "credit. If they are all right, use harder prompts. If they are all the same, raise "
        "grpo.temperature or grpo.group_size."
    )
    return Finding("no_signal", "The rewards do not tell the replies apart", evidence, cure)


def reward_fell(run: History) -> Finding | None:
    """By more than chance explains, and by more than half of what had been gained."""
    reward = run.curve("reward")
    if len(reward) < 2 * FEWEST:
        return None
    levels, now = reward.levels(), reward.recent()
    best = max(levels, key=lambda level: level.value)
    if best.value - now <= max(4 * _noise(reward), (best.value - levels[0].value) / 2):
        return None
    evidence = f"It was {best.value:.3g} near step {best.step:,}, and is now about {now:.3g}."
    cure = f"Start a new run with lr={run.recipe.lr / 3:.1g}, or with a higher grpo.kl."
    return Finding("reward_fell", "The reward has fallen", evidence, cure)


def rambling(run: History) -> Finding | None:
    length, limit = run.curve("length"), run.recipe.grpo.max_new_tokens
    if len(length) < FEWEST or length[0].value > 0.75 * limit or length.recent() < 0.95 * limit:
        return None
    evidence = (
        f"A reply had {length[0].value:.3g} tokens at first, and now has {length.recent():.3g}, "
        f"where grpo.max_new_tokens={limit} cuts it off."
    )
    cure = (
        "Read samples.jsonl. If the reward pays for length, mend that or raise grpo.kl. If the "
        "replies need the room, raise grpo.max_new_tokens."
    )
    return Finding("rambling", "The replies no longer end", evidence, cure)


def _noise(curve: Curve) -> float:
    """A mean, since rewards of 0 and 1 leave most neighbours equal."""
    return mean(abs(a - b) for a, b in pairwise(curve.values()))
