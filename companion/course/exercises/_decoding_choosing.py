"""What goes wrong in choosing tokens: the loop, top-p, and a step of beam search."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from companion.course.exercise import Slips

# The loop

WRITE_MISTAKES = {
    "with prompt": "You return the prompt as well. Return only the tokens that you added.",
    "first position": "You read the logits at the first position, which has seen one token and "
    "never changes. The guess at what follows the whole text is at the last: `[0, -1]`.",
    "stop dropped": "You leave the stop token out. Add it first and then stop, so that the caller "
    "can tell a finished text from one that was cut short.",
    "never stops": "You write on past a stop token. Leave the loop when `token in stop_ids`. It "
    "is a list, so `==` is never true.",
    "not fed back": "Every step reads the logits that follow the prompt. Add each new token to the "
    "model's input, and read the last position of that longer text.",
    "last token only": "You give the model only the newest token. It remembers nothing between "
    "calls, so it needs the whole text every time.",
    "last token after prompt": "After the first step you give the model only the newest token. "
    "That needs a cache, and this model has none: give it the whole text every time.",
    "prompt forgotten": "After the first step the model sees only the new tokens. Give it the "
    "prompt followed by the new tokens.",
    "argmax": "You always take the likeliest token. Let `choose` pick, so that one loop serves "
    "every way of choosing.",
    "probabilities": "You give `choose` probabilities. It wants logits, and a `choose` that "
    "samples would apply a second softmax.",
    "limit counts prompt": "Your `limit` counts the prompt too. It is the number of new tokens.",
    "one too many": "You write `limit + 1` tokens. Look for a `<=` that should be `<`.",
    "one too few": "You write only `limit - 1` tokens. Check where your count starts.",
    "no limit": "You never look at `limit`. A model may never choose a stop token, so the loop "
    "needs both ways out.",
    "first stop only": "You stop only for `stop_ids[0]`. Any token in the list ends the text.",
    "stop in prompt": "You stop because of a stop token in the prompt, where it only marks the "
    "end of an earlier text. Test just the token that was chosen.",
    "one step": "You return after one token. Is your `return` or `break` indented too far, or "
    "not far enough?",
    "prompt grows": "You add to `prompt` itself, so `len(prompt)` grows too and your slice is "
    "empty. `ids = prompt` is the same list: copy it with `list(prompt)`.",
}
WRITE_ERRORS = {
    "The model takes a tensor": "The model needs a tensor of shape (1, T), a batch of one text. "
    "Make it from your list with `torch.tensor([ids])`.",
    "The model takes whole numbers": "Your token ids have become floats. `torch.tensor` keeps "
    "whole numbers, where `torch.Tensor` does not.",
    "`choose` takes one row": "`choose` wants the V logits of one position. The model returns "
    "(1, T, V), so take the first text and its last position: `[0, -1]`.",
    r"'int' object has no attribute|list \(not \"int\"\)|'int' object is not iterable"
    r"|expected Tensor as element": "`choose` returns a plain int. Add it to a list with "
    "`append`, or to a tensor as `torch.tensor([[token]])`.",
}


def _shown(slips: Slips, prompt: list[int], new: list[int]) -> list[int]:
    if "not fed back" in slips:
        return prompt
    if "last token only" in slips or (new and "last token after prompt" in slips):
        return (prompt + new)[-1:]
    return new if new and "prompt forgotten" in slips else prompt + new


def flawed_write(
    slips: Slips,
    model: Callable[[Tensor], Tensor],
    prompt: list[int],
    choose: Callable[[Tensor], int],
    limit: int,
    stop_ids: list[int],
) -> list[int]:
    limit += ("one too many" in slips) - ("one too few" in slips)
    limit -= len(prompt) if "limit counts prompt" in slips else 0
    limit = 40 if "no limit" in slips else limit
    limit = min(limit, 1) if "one step" in slips else limit
    stop_ids = stop_ids[:1] if "first stop only" in slips else stop_ids
    if "stop in prompt" in slips and prompt[-1] in stop_ids:
        limit = 0
    position = 0 if "first position" in slips else -1

    new: list[int] = []
    for _ in range(limit):
        logits = model(torch.tensor([_shown(slips, prompt, new)]))[0, position]
        logits = logits.softmax(-1) if "probabilities" in slips else logits
        token = int(logits.argmax()) if "argmax" in slips else choose(logits)
        stops = token in stop_ids and "never stops" not in slips
        if not (stops and "stop dropped" in slips):
            new.append(token)
        if stops:
            break
    if "prompt grows" in slips:
        return []
    return prompt + new if "with prompt" in slips else new


# Top-p

TOP_P_MISTAKES = {
    "one short": "You drop the token that carries the total past p, so what is left falls short "
    "of p, and may be nothing at all. Drop a token only if those *before* it already reach p.",
    "one short but first": "You protect the likeliest token, but otherwise drop the one that "
    "carries the total past p. Drop a token only if those *before* it already reach p.",
    "left sorted": "You return the logits in sorted order, so they no longer line up with their "
    "tokens. Use the indices from `sort` to put them back.",
    "mask sorted": "Your mask is in sorted order, and you apply it to the unsorted logits. Use "
    "the indices from `sort` to `scatter` it back first.",
    "gather mask": "You unsort the mask with `gather`, which applies the same shuffle a second "
    "time. Its opposite is `scatter`.",
    "gather logits": "You unsort the logits with `gather`, which applies the same shuffle a "
    "second time. Its opposite is `scatter`.",
    "ascending": "You add up from the least likely token: `sort` is ascending unless you pass "
    "`descending=True`.",
    "unsorted": "You add up the tokens in the order of their ids. Sort them first, likeliest "
    "to least likely.",
    "no softmax": "You add up logits. It is the probabilities that must reach p, so apply "
    "`softmax` first.",
    "bare exp": "You add up `exp(logits)`, which is not yet divided by its sum. Use `softmax`.",
    "zero fill": "You set the other tokens to 0. A logit of 0 still has a chance, since exp(0) "
    "is 1. Use −inf.",
    "probabilities": "You return probabilities. Use them only to decide who stays, and return "
    "the logits.",
    "renormalized": "You return the kept tokens' new probabilities. Return logits, with −inf for "
    "the rest: the next softmax will make them sum to 1.",
    "logs": "You return log-probabilities. They would sample alike, but the task is to leave the "
    "kept logits as they were.",
    "finite fill": "You use a large negative number for the other tokens. Use a true −inf, "
    "`-math.inf`, which no later temperature can bring back.",
    "inverted": "Your mask is inverted: you rule out the likely tokens and keep the tail.",
    "each alone": "You compare each token's own probability with p. It is the running total, "
    "from `cumsum`, that must reach p.",
    "no cumsum": "You rule nothing out. Compare p with a running total of the sorted "
    "probabilities, and keep what `masked_fill` returns: it does not work in place.",
    "one extra": "You keep one token more than you need. The token that reaches p is the last.",
    "rolled": "You shift the mask with `roll`, which carries its last entry round to the front "
    "and drops the likeliest token. Set the first column to False afterwards.",
    "complement": "You keep a share of 1 − p. It is the kept tokens that add up to p.",
    "softmax over batch": "Your softmax runs over the batch. The tokens are on the last axis.",
    "cumsum over batch": "Your running total goes down the batch. It should run along the last "
    "axis, over the tokens.",
    "rows mixed": "A token that one row rules out is ruled out in every row. Each row needs its "
    "own mask: use `scatter`, and not `logits[:, indices]`.",
    "first row's count": "You keep as many tokens in every row as the first row needs. Each row "
    "has its own number.",
}


def _tail(slips: Slips, ranked: Tensor, p: float) -> Tensor:
    """Which tokens to drop, in sorted order."""
    total = ranked if "no cumsum" in slips else ranked.cumsum(-1)
    total = ranked.cumsum(0) if "cumsum over batch" in slips else total
    drop = total > p if slips & {"one short", "one short but first"} else total - ranked >= p
    if "each alone" in slips:
        drop = ranked < p
    if "rolled" in slips:
        drop[:, 0] = True
    if "one extra" in slips:
        drop = drop.roll(1, -1)
    if slips & {"one short but first", "one extra"}:
        drop[:, 0] = False
    drop = drop[:1].expand_as(drop) if "first row's count" in slips else drop
    return ~drop if "inverted" in slips else drop


def flawed_top_p(slips: Slips, logits: Tensor, p: float) -> Tensor:
    probabilities = logits.softmax(0 if "softmax over batch" in slips else -1)
    sizes = logits if "no softmax" in slips else probabilities
    sizes = logits.exp() if "bare exp" in slips else sizes
    ranked, order = sizes.sort(descending="ascending" not in slips)
    if "unsorted" in slips:
        ranked, order = sizes, torch.arange(sizes.shape[-1]).expand_as(sizes)
    drop = _tail(slips, ranked, 1 - p if "complement" in slips else p)

    values = probabilities if "probabilities" in slips else logits
    values = logits.log_softmax(-1) if "logs" in slips else values
    if "left sorted" in slips:
        values = values.gather(-1, order)
    elif "gather logits" in slips:
        values, drop = values.gather(-1, order).gather(-1, order), drop.gather(-1, order)
    elif "gather mask" in slips:
        drop = drop.gather(-1, order)
    elif "mask sorted" not in slips:
        drop = drop.scatter(-1, order, drop)
    drop = drop.any(0) if "rows mixed" in slips else drop
    fill = 0 if "zero fill" in slips else -1e9 if "finite fill" in slips else -math.inf
    kept = values.masked_fill(drop, fill)
    return kept.softmax(-1) if "renormalized" in slips else kept


# A step of beam search

BEAM_MISTAKES = {
    "raw logits": "You add raw logits. Each row of logits has an arbitrary offset, so beams cannot "
    "be compared by them. Apply `log_softmax` first.",
    "probabilities": "You use probabilities, and the scores are logarithms. Use `log_softmax`.",
    "no history": "You rank by the new token alone. A candidate's score is its beam's score plus "
    "the token's log-probability.",
    "multiplied": "You multiply by the beam's score. Probabilities multiply, so their logarithms "
    "add.",
    "one each": "You give each beam its own best token, which is greedy decoding several times "
    "over. Rank all B × V candidates together: one beam may supply several.",
    "swapped": "Your rows and tokens have changed places. For an index into the flattened table, "
    "the row is `index // V` and the token is `index % V`.",
    "split by B": "You take the flat index apart with the number of beams. Each row of the table "
    "has V entries, so use `// V` and `% V`.",
    "split by width": "You take the flat index apart with `width`. Each row of the table has V "
    "entries, so use `// V` and `% V`.",
    "flat tokens": "Your tokens are indices into the flattened table, and run past the "
    "vocabulary. The token is `index % V`.",
    "true division": "Your rows are fractions. Divide with `//`.",
    "step scores": "You rank correctly, but return only the new token's log-probability. The new "
    "score is the total, with the beam's old score in it.",
    "old scores": "You return the beams' old scores. Add the new token's log-probability.",
    "smallest": "You keep the least likely candidates. Log-probabilities are negative, and the "
    "best is the largest, nearest to 0.",
    "worst first": "You keep the right candidates, but the best should come first.",
    "beam axis": "Your `log_softmax` runs over the beams. The tokens are on the last axis.",
    "keeps B": "You keep as many beams as you were given. Keep `width`: a search starts from a "
    "single beam.",
    "best beam only": "You extend only the best beam. Another beam with a very likely next token "
    "may overtake it, so rank all B × V candidates.",
    "subtracted": "You subtract the log-probability. It is negative already, so add it.",
    "exponentiated": "You return probabilities as the scores. Keep them as logarithms, which is "
    "what the next step expects.",
    "scores first": "You return the scores first. The order is rows, tokens, scores.",
    "per row": "`topk` works along the last axis, so you get the best of each beam apart. Flatten "
    "the table first, to rank all B × V candidates together.",
}
BEAM_ERRORS = {
    r"must match the size of tensor b \(\d+\) at non-singleton dimension 1": "`scores` is (B,) "
    "and lines up with the last axis, the tokens. Make it a column first: `scores[:, None]`.",
}


def _candidates(slips: Slips, scores: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's own score, and the total for each candidate."""
    axis = 0 if "beam axis" in slips else -1
    step = logits.softmax(axis) if "probabilities" in slips else logits.log_softmax(axis)
    step = logits if "raw logits" in slips else step
    step = -step if "subtracted" in slips else step
    if "no history" in slips:
        return step, step
    return step, scores[:, None] * step if "multiplied" in slips else scores[:, None] + step


def flawed_beam_step(
    slips: Slips, scores: Tensor, logits: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    B, V = logits.shape
    step, totals = _candidates(slips, scores, logits)
    pool = totals if "per row" in slips else totals.flatten()
    pool = totals[0] if "best beam only" in slips else pool
    best, index = pool.topk(B if "keeps B" in slips else width, largest="smallest" not in slips)
    if "one each" in slips:
        best, tokens = totals.max(-1)
        index = torch.arange(B) * V + tokens
    if "worst first" in slips:
        best, index = best.flip(0), index.flip(0)
    best = step.flatten()[index] if "step scores" in slips else best
    best = scores[index // V] if "old scores" in slips else best
    best = best.exp() if "exponentiated" in slips else best

    size = B if "split by B" in slips else width if "split by width" in slips else V
    rows = index / size if "true division" in slips else index // size
    tokens = index if "flat tokens" in slips else index % size
    rows, tokens = (tokens, rows) if "swapped" in slips else (rows, tokens)
    return (best, rows, tokens) if "scores first" in slips else (rows, tokens, best)
