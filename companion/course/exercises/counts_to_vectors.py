"""The exercises of "From counts to vectors"."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips

Table = dict[tuple[str, ...], dict[str, int]]

TEXT = ["the", "fox", "saw", "the", "hat", "and", "the", "fox", "saw", "mia"]


def _count(tokens: list[str], n: int) -> Table:
    table: Table = defaultdict(Counter)
    for i in range(n - 1, len(tokens)):
        table[tuple(tokens[i - n + 1 : i])][tokens[i]] += 1
    return dict(table)


def _texts() -> Iterator[Case]:
    yield Case("pairs of tokens", {"tokens": TEXT, "n": 2})
    yield Case("runs of three tokens", {"tokens": TEXT, "n": 3})
    yield Case("single tokens", {"tokens": TEXT, "n": 1})
    yield Case("an odd number of tokens", {"tokens": TEXT[:7], "n": 2})
    too_short = "A text of fewer than n tokens holds no n-gram: return `{}`."
    yield Case("a text that is too short", {"tokens": TEXT[:2], "n": 3}, diagnosis=too_short)
    yield Case("an empty text", {"tokens": [], "n": 2}, diagnosis=too_short)


def _flawed_count(slips: Slips, tokens: list[str], n: int) -> dict[Any, Any]:
    width = 1 if "always pairs" in slips else n if "long context" in slips else n - 1
    first = 0 if "early start" in slips else width + ("late start" in slips)
    stride = n if "no overlap" in slips else 1
    table: dict[Any, Any] = {}
    for i in range(first, len(tokens) - ("early end" in slips), stride):
        before = tokens[i - width : i]
        if "short context" in slips:
            before = before[:-1]
        if "flat" in slips:
            gram = (*before, tokens[i])
            table[gram] = table.get(gram, 0) + 1
            continue
        context = " ".join(before) if "string" in slips else tuple(before)
        word = tokens[i - 1] if "word in context" in slips else tokens[i]
        if "new row only" in slips and context in table:
            continue
        is_new = word not in table.get(context, {})
        if context not in table or "new row" in slips or ("row for a word" in slips and is_new):
            table[context] = {}
        so_far = 0 if "always one" in slips else table[context].get(word, 0)
        start = ("from 1" in slips) - ("from 0" in slips) if is_new else 0
        table[context][word] = so_far + start + 1
        if "early return" in slips:
            break
    return table


count = Exercise(
    title="the table of counts",
    reference=_count,
    cases=_texts,
    flawed=_flawed_count,
    mistakes={
        "long context": "Your contexts hold n tokens. An n-gram includes the token to guess, so "
        "its context holds n − 1.",
        "early end": "You miss the last n-gram, which ends on the last token. Go one step further.",
        "early start": "You count tokens that have no whole context before them. The first to "
        "count is `tokens[n - 1]`.",
        "late start": "You miss the first n-gram. The first token to count is `tokens[n - 1]`.",
        "always one": "Every count is 1. When a token follows a context again, add to its count.",
        "new row": "Each time that a context comes, you replace its row, and lose the earlier "
        "counts. Make a row only for a context that is new.",
        "flat": "You count whole n-grams in one dictionary. Use two levels: the context, and then "
        "the token that follows it.",
        "string": "Your contexts are strings. Make each a tuple of tokens, with `tuple(...)`.",
        "no overlap": "You jump n tokens at a time. The n-grams overlap: one ends at every token.",
        "always pairs": "Your context is one token, whatever n is. Take the n − 1 tokens before.",
        "from 1": "Every count is 1 too high. A new token starts at 0, before you add this "
        "sighting.",
        "from 0": "Every count is 1 too low. The first sighting of a token counts too.",
        "row for a word": "When a context meets a new token, you replace its row, and lose the "
        "other tokens. Make a row only for a context that is new.",
        "new row only": "You count only the first time that a context comes. Is the counting "
        "inside the `if` that makes its row?",
        "word in context": "You count the token just before the one that you should. The token to "
        "count comes after the context's n − 1.",
        "short context": "Your contexts lack their last token. A slice already stops before its "
        "end.",
        "early return": "You count only the first n-gram. Is `return` inside the loop?",
    },
    errors={
        r"unhashable type: 'list'": "A list cannot be a dictionary's key. Use `tuple(...)`.",
        r"^KeyError": "You add to an entry that does not exist yet. Make it first, or use "
        "`defaultdict(Counter)`.",
    },
)


def _chance(table: Table, context: tuple[str, ...], word: str, V: int, k: float) -> float:
    after = table.get(context, {})
    return (after.get(word, 0) + k) / (sum(after.values()) + k * V)


def _lookups() -> Iterator[Case]:
    table = {("red",): {"hat": 5, "cap": 2, "drum": 1}, ("a",): {"red": 4, "hat": 3}}
    for about, context, word, k in [
        ("a word that has followed this context", "red", "hat", 0.5),
        ("a smaller k", "a", "red", 0.01),
        ("a word that has never followed this context", "red", "fox", 0.5),
        ("a context that is not in the table", "blue", "hat", 0.5),
    ]:
        yield Case(about, {"table": table, "context": (context,), "word": word, "V": 11, "k": k})
    yield Case(
        "the empty context of n = 1",
        {"table": {(): {"hat": 5, "red": 2}}, "context": (), "word": "hat", "V": 11, "k": 0.5},
        diagnosis="When n is 1 the context is `()`, which Python counts as false. Look it up like "
        "any other.",
    )


def _flawed_chance(
    slips: Slips, table: Table, context: tuple[str, ...], word: str, V: int, k: float
) -> float:
    after = table.get(context, {})
    if ("new context" in slips and not after) or ("new word" in slips and word not in after):
        return 0.0
    if "even share" in slips and word not in after:
        return 1 / V
    if "bare k" in slips and word not in after:
        return k
    k = 1 if "add one" in slips else k
    total = len(after) if "kinds" in slips else sum(after.values())
    if "whole table" in slips:
        total = sum(sum(row.values()) for row in table.values())
    extra = k if "one k" in slips else V if "bare V" in slips else k * V
    extra = k + V if "k plus V" in slips else k * len(after) if "seen words" in slips else extra
    extra = 0 if "bottom" in slips else extra
    seen = after.get(word, k if "default k" in slips else int("default 1" in slips))
    added = 0 if "top" in slips else k * V if "kV on top" in slips else k
    if "no top brackets" in slips:
        return seen + added / (total + extra)
    if "no bottom brackets" in slips:
        return (seen + added) / total + extra
    return (seen + added) / (total + extra)


chance = Exercise(
    title="the smoothed probability",
    reference=_chance,
    cases=_lookups,
    flawed=_flawed_chance,
    mistakes={
        "one k": "You add k to the total once. Each of the V words got k more, so the total grows "
        "by k × V. Otherwise the chances sum to more than 1.",
        "bare V": "You add V to the total, which is right only when k is 1. Add k × V.",
        "kinds": "You divide by how many different words followed the context. Add up their "
        "counts, with `sum(row.values())`.",
        "whole table": "Your total covers the whole table. Count only what followed this context.",
        "add one": "You add 1 to every count, whatever k is. Use k.",
        "top": "You add to the total, and not to the word's own count, so a new word still gets 0.",
        "new context": "You return 0 for a context that is not in the table. Its counts are all 0, "
        "so the formula gives every word 1 / V.",
        "new word": "You return 0 for a word that never followed the context, which is just what "
        "smoothing should prevent. Take its count as 0, and use the formula.",
        "k plus V": "You add k + V to the total. Each of V words got k more, which makes k × V.",
        "seen words": "You add k only for the words that followed this context. All V words get "
        "it.",
        "bottom": "You add k to the word's count, and nothing to the total. Add k × V to that.",
        "default k": "A missing word gets k twice: as its count, and again in the formula. Its "
        "count is 0.",
        "default 1": "You give a missing word a count of 1. Its count is 0, and the formula adds "
        "k.",
        "kV on top": "You add k × V to the word's own count. One word gets only k.",
        "no top brackets": "You divide only k by the total. Put brackets round `count + k`.",
        "no bottom brackets": "You divide by the total, and then add k × V. Put brackets round "
        "their sum.",
        "even share": "You return 1 / V for any word that never followed the context. That is "
        "right only when the context itself is new. Take the word's count as 0, and keep the "
        "context's total.",
        "bare k": "You return k itself for a missing word. That is its smoothed count, which must "
        "still be divided by the total.",
    },
    errors={
        r"^KeyError": "You look up a word or a context that is not in the table. Use `.get`, with "
        "`{}` for a missing row and 0 for a missing count.",
    },
)


def _pair_loss(word: Tensor, neighbour: Tensor, impostors: Tensor) -> Tensor:
    real, fake = (word * neighbour).sum(dim=-1), (word[:, None] * impostors).sum(dim=-1)
    return -(F.logsigmoid(real) + F.logsigmoid(-fake).sum(dim=-1)).mean()


def _rounds() -> Iterator[Case]:
    def case(about: str, axes: Axes, size: float = 1, diagnosis: str = "") -> Case:
        shapes = {"word": "B D", "neighbour": "B D", "impostors": "B K D"}
        args = {name: size * axes.randn(shape) for name, shape in shapes.items()}
        return Case(about, args, axes, diagnosis=diagnosis)

    yield case("random vectors", Axes(B=4, K=3, D=6))
    yield case("more impostors", Axes(B=2, K=7, D=5))
    yield case(
        "long vectors",
        Axes(B=4, K=3, D=6),
        size=12,
        diagnosis="For a large score the sigmoid rounds to 0 or 1, and the logarithm is lost. "
        "`F.logsigmoid` does both steps at once, safely.",
    )


def _flawed_pair_loss(slips: Slips, word: Tensor, neighbour: Tensor, impostors: Tensor) -> Tensor:
    asker = neighbour if "wrong pair" in slips else word
    real, fake = (word * neighbour).sum(dim=-1), (asker[:, None] * impostors).sum(dim=-1)
    if "all pairs" in slips:
        real = word @ neighbour.T
    if "one dot" in slips:
        real = (word * neighbour).sum()
    if "mean for dot" in slips:
        real, fake = real / word.shape[-1], fake / word.shape[-1]
    if "real negated" in slips:
        real = -real
    if "sum first" in slips:
        fake = fake.sum(dim=-1, keepdim=True)
    log_chance = Tensor.sigmoid if "no logarithm" in slips else F.logsigmoid
    rejected = log_chance(fake if "attracts" in slips else -fake)
    if "minus outside" in slips:
        rejected = -log_chance(fake)
    if "one minus" in slips:
        rejected = 1 - log_chance(fake)
    total = rejected.mean(dim=-1) if "mean of impostors" in slips else rejected.sum(dim=-1)
    if "whole batch" in slips:
        total = total.sum()
    if "impostors' sign" in slips:
        total = -total
    if "real twice" in slips:
        total = total + (fake.shape[-1] - 1) * log_chance(real)
    losses = -(log_chance(real) + total * ("no impostors" not in slips))
    losses = -losses if "sign" in slips else losses
    return losses if "each row" in slips else losses.sum() if "sum" in slips else losses.mean()


pair_loss = Exercise(
    title="word2vec's loss",
    reference=_pair_loss,
    cases=_rounds,
    flawed=_flawed_pair_loss,
    mistakes={
        "attracts": "You reward a high score for the impostors too, so all the vectors would run "
        "together. Negate their scores, inside the sigmoid.",
        "mean of impostors": "You average over the K impostors. Each is a guess of its own, so add "
        "their surprises, and average only over B.",
        "sign": "You left out the minus sign, so training would make the guesses worse.",
        "sum": "You add up the examples of the batch. Take their mean.",
        "each row": "You return a loss for each example. Return one number, their mean.",
        "minus outside": "Your minus sign for the impostors is outside the logarithm, so the loss "
        "can fall without limit. It belongs on the score: `F.logsigmoid(-score)`.",
        "sum first": "You add the impostors' scores before the sigmoid, so a low one can hide a "
        "high one. Take each surprise first.",
        "no logarithm": "You add up chances. A surprise is minus the logarithm of a chance.",
        "wrong pair": "You score the impostors against the neighbour. Score them against the word.",
        "no impostors": "You leave out the impostors, so nothing pushes any two vectors apart.",
        "impostors' sign": "You take the impostors' surprises away from the neighbour's. Both "
        "terms of the formula have a minus sign: mind the brackets.",
        "all pairs": "`word @ neighbour.T` scores every word against every example's neighbour. "
        "Multiply place by place, and sum over the last axis.",
        "whole batch": "Each example gets the surprises of the whole batch's impostors. Sum over "
        "K alone, with `dim=-1`.",
        "real negated": "You negate the neighbour's score too. Only the impostors' scores are "
        "negated.",
        "mean for dot": "You average the products over D. A dot product adds them up.",
        "real twice": "The neighbour's surprise is counted once for each impostor. Sum over K "
        "first, and then add it.",
        "one minus": "You take the logarithm away from 1. It is the chance that is taken from 1, "
        "before the logarithm, and `F.logsigmoid(-score)` does both.",
        "one dot": "You add the whole batch's products of word and neighbour into one score. Each "
        "example has its own: give `sum` the argument `dim=-1`.",
    },
)
