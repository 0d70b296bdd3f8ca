"""One check for each way that a run goes wrong. Each returns a finding, or None.

The instabilities come first, then runs that stay calm and learn little, and last the troubles of
learning from preference pairs and from rewards.
"""

import math
from dataclasses import dataclass
from itertools import takewhile
from statistics import mean, median

from companion.workflows.health.history import FEWEST, History, Point

BLIND_LOSS = 12.5  # a blind guess among 270,000 tokens, which is as large as vocabularies come
WORSE_THAN_A_COIN = 1.5 * math.log(2)  # a loss on pairs. Tossing a coin gives ln 2
LARGE_NORM, TINY_NORM = 10.0, 1e-5
SOLVED = 0.01  # a loss so low that a small gradient is no surprise
NO_STRUCTURE = 0.05  # a pair gain, as a share of the frequency loss. Text has several times this
LONG_WAIT = 0.3  # as a share of the time that a step takes
OVERHEAD = 0.005  # seconds: putting a batch together may take this long on the fastest disk
HICCUP = 1.0  # seconds: a busy machine may lose this much in all, and then recover
ALIKE = 0.9  # the share of groups with equal rewards at which a step is mostly wasted
FAR_BELOW = -5.0  # at beta=0.1, a chosen reply's log-probability has then fallen by 50


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, with its evidence and its cure."""

    kind: str  # for programs, as in "overfitting"
    title: str
    evidence: str  # what was measured
    cure: str  # what to change


def diverged(run: History, not_finite: str) -> Finding | None:
    """`not_finite` is the run's error, if that says that a number became NaN or infinite."""
    now, setback = run.loss.recent(), _setback(run)
    if not_finite:
        evidence = f"{not_finite}."
    elif run.recipe.objective == "grpo":  # its loss is no measure of the model
        return None
    elif now > _ceiling(run):
        evidence = f"The loss began at {run.loss[0].value:.3g} and is now about {now:.3g}."
    elif setback and now - setback[0].value > max(1.0, 0.75 * _rise(setback)):
        low = setback[0]
        evidence = (
            f"The loss was {low.value:.3g} near step {low.step:,}, and is now about {now:.3g}."
        )
    else:
        return None
    cure = f"{_gentler_run(run, 10)} Resuming with the same settings would go the same way."
    if run.dtype == "float16":
        cure += " float16 overflows easily, so try dtype=float32 too, or bfloat16 if you have it."
    return Finding("diverged", "The run diverged", evidence, cure)


def bounced(run: History) -> Finding | None:
    """The loss went up by far more than its noise, and has not run away."""
    setback = _setback(run)
    if setback is None:
        return None
    low, high = setback
    evidence = (
        f"The loss rose from {low.value:.3g} near step {low.step:,} to {high.value:.3g} near step "
        f"{high.step:,}, far more than it varies between batches."
    )
    return Finding("high_lr", "The learning rate is too high", evidence, _gentler_run(run, 3))


def exploding_gradients(run: History) -> Finding | None:
    if len(run.grad) < 2:
        return None
    if run.on_pairs and run.loss.recent() < WORSE_THAN_A_COIN:
        return None  # on pairs, a healthy norm grows as the model becomes sure
    levels = [run.grad[0], *(run.grad.levels() or run.grad[-1:])]
    low, high = max(_lows_before(levels), key=lambda p: p[1].value / max(p[0].value, 0.5))
    now, learning = run.grad.recent(), run.loss.recent() < 0.95 * run.loss[0].value
    if high.value > max(LARGE_NORM, 20 * low.value):
        evidence = (
            f"The gradient's norm grew from {low.value:.3g} near step {low.step:,} to "
            f"{high.value:.3g} near step {high.step:,}."
        )
    elif now > 5 * LARGE_NORM and run.has_had_time and not learning:
        evidence = f"The gradient's norm stays near {now:.3g}, and the loss is not falling."
    else:
        return None
    cure = _gentler_run(run, 10)
    if not run.recipe.grad_clip or run.recipe.grad_clip > LARGE_NORM:
        cure += " Set grad_clip=1, so that one bad batch cannot swamp the rest."
    return Finding("exploding_gradients", "The gradients explode", evidence, cure)


def vanishing_gradients(run: History) -> Finding | None:
    if len(run.grad) < 3 or run.loss.recent() < 10 * SOLVED:
        return None
    norm, clip = run.grad.recent(), run.recipe.grad_clip
    if norm < TINY_NORM:
        evidence = f"The gradient's norm is {norm:.2g} while the loss is {run.loss.recent():.3g}."
        cure = (
            "Start from ordinary random weights, or from a sound model: weights that are all zero "
            "pass no gradient back. Check init_from, model.embedding_scale and weight_decay."
        )
    elif 0 < clip < TINY_NORM:
        evidence = f"Clipping shrinks the gradient's norm from {norm:.2g} to {clip:g}."
        cure = "Set grad_clip=1. To turn clipping off, set it to 0."
    else:
        return None
    return Finding("vanishing_gradients", "The gradients vanish", evidence, cure)


def _decay_cure(run: History) -> str:
    """The cure for too much decay, or "". A step scales each weight by 1 − lr × weight_decay."""
    decay = run.recipe.weight_decay
    if decay > 1 and run.recipe.lr * decay > 0.05:
        return f"Set weight_decay=0.1: at {decay:g} it wipes out the weights as they learn."
    return ""


def _gentler_run(run: History, factor: int) -> str:
    """The cure for an unstable run: mend an absurd setting, or else divide lr by `factor`."""
    lr, scale = run.recipe.lr, run.recipe.model.embedding_scale
    if not 0.1 <= scale <= 100:
        return f"Start a new run with model.embedding_scale=1 in place of {scale:g}."
    cure = f"Start a new run with lr={min(lr / factor, run.usual_lr):.1g} in place of {lr:g}"
    return _decay_cure(run) or cure + ("." if run.recipe.warmup else ", and warmup=0.05.")


def _ceiling(run: History) -> float:
    """A loss that is clearly worse than knowing nothing, which is where a new model starts."""
    if run.on_pairs:
        return max(2 * WORSE_THAN_A_COIN, 1.25 * run.loss[0].value)
    return 1.25 * max(run.loss[0].value, BLIND_LOSS if run.recipe.init_from else 0)


def _setback(run: History) -> tuple[Point, Point] | None:
    """The largest rise in the loss that chance cannot explain: where it began, and its top."""
    levels, first, noise = run.loss.levels(), run.loss[0], median(run.loss.jumps())
    rises = [
        (low, high)
        for low, high in _lows_before(levels)
        if high.value - low.value > max(0.3, 0.1 * low.value, 4 * noise)
    ]
    # The first loss is a single batch, so a rise from there has to be larger.
    limit = min(_ceiling(run), first.value + max(1.0, 6 * noise))
    rises += [(first, high) for high in levels if high.value > limit]
    if run.on_pairs:  # batches of a few pairs vary more and more as the model grows sure
        rises = [(low, high) for low, high in rises if high.value > WORSE_THAN_A_COIN]
    return max(rises, key=_rise, default=None)


def _lows_before(points: list[Point]) -> list[tuple[Point, Point]]:
    """For each point: the lowest one so far, and itself."""
    return [(min(points[: i + 1], key=lambda p: p.value), point) for i, point in enumerate(points)]


def _rise(pair: tuple[Point, Point]) -> float:
    return pair[1].value - pair[0].value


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
    now, baseline = run.loss.recent(), run.frequency_loss
    unsolved = [level.step for level in run.loss.levels() if level.value > SOLVED]
    solved_early = max(unsolved, default=0) < run.step / 2
    if solved_early and (not run.val or run.val[-1].value < 10 * SOLVED):
        evidence = f"The loss has been under {SOLVED} for more than half of the run."
        cure = (
            "The data is too easy, or repeats itself, or is already known. Look at it with "
            "`companion data inspect`, and add more varied data or take fewer steps."
        )
    elif baseline and run.pair_gain < NO_STRUCTURE * baseline and now > 0.9 * baseline:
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
    elif run.frequency_loss and now >= run.frequency_loss - 0.2 * run.pair_gain:
        evidence = (
            f"The loss is {now:.3g} after {run.step:,} steps. Counting tokens gives "
            f"{run.frequency_loss:.3g}, and counting pairs of them about "
            f"{run.frequency_loss - run.pair_gain:.3g}."
        )
    else:
        return None

    usual = run.usual_lr
    if lr > 8 * usual:
        evidence += f" lr={lr:g} is very high for a model of this width."
        cure = f"Start a new run with lr={usual:.1g}."
        return Finding("high_lr", "The learning rate is too high", evidence, cure)
    cure = _decay_cure(run)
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
    if then - now < max(0.05, 2 * median(run.loss.jumps())) or not (worse or apart):
        return None
    evidence = (
        f"Since step {turn.step:,} the training loss has fallen from {then:.3g} to {now:.3g}, "
        f"while val_loss has gone from {turn.value:.3g} to {last.value:.3g}."
    )
    cure = f"Add data, or stop near step {best.step:,}, or set model.dropout=0.1."
    if best.step == 0:
        cure = "Add data, or lower lr: the model was at its best before it was trained."
    if run.rows is not None:
        epochs = last.step * run.recipe.batch_size / max(1, run.rows)
        evidence += f" The run has read its data {epochs:,.1f} times."
        if epochs <= 1:
            cure = "No row was seen twice, so check that data.val is the same kind as data.train."
    saved = [point for point in run.val if point.step in run.folder.checkpoint_steps()]
    kept = min(saved, key=lambda point: point.value, default=last)
    if kept.value < last.value:
        cure += f" The best checkpoint is {run.folder.checkpoint(kept.step).name}."
    return Finding("overfitting", "The model is overfitting", evidence, cure)


def starved(run: History) -> Finding | None:
    """Steps wait for their data. The first line is passed over, since step 1 always waits."""
    lines = [line for line in run.records if "tokens_per_s" in line][1:]
    lines = lines[-max(FEWEST, len(lines) // 2) :]
    if len(lines) < FEWEST:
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


def equal_scores(run: History) -> Finding | None:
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
    """Pairs are ranked by chance. Accuracy may jump late, so most of the run must be over."""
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
    """Both replies became unlikely, which DPO allows if the rejected one falls further."""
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
    """The replies in a group all get the same reward, and not because the task is learned."""
    alike, reward = run.curve("no_signal").values()[-2 * FEWEST :], run.curve("reward")
    if len(alike) < FEWEST or mean(alike) < ALIKE:
        return None
    noise = mean(reward.jumps())  # with rewards of 0 and 1, the median would be 0
    if reward.recent() - min(reward.values()[:FEWEST]) > 3 * noise:
        return None
    evidence = (
        f"In {mean(alike):.0%} of the groups every reply gets the same reward, so none is pushed "
        f"up or down. The mean reward is {reward.recent():.3g}."
    )
    cure = (
        "If the replies are all wrong, do some SFT first, use easier prompts, or give partial "
        "credit. If they are all right, use harder prompts. If they are all the same, raise "
        "grpo.temperature or grpo.group_size."
    )
    return Finding("no_signal", "The rewards do not tell the replies apart", evidence, cure)


def reward_fell(run: History) -> Finding | None:
    """The reward fell by more than chance explains, and lost over half of its gain."""
    reward = run.curve("reward")
    if len(reward) < 2 * FEWEST:
        return None
    levels, now = reward.levels(), reward.recent()
    best = max(levels, key=lambda level: level.value)
    if best.value - now <= max(4 * mean(reward.jumps()), (best.value - levels[0].value) / 2):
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
