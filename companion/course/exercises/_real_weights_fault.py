"""Ways to miss the first block that disagrees."""

from torch import Tensor

from companion.course.exercise import Slips

FAULT_MISTAKES = {
    "absolute": "You compare the error itself with the tolerance. The stream grows with depth, and "
    "its rounding grows with it: divide by the length of the right vector.",
    "whole block": "You take one length over all the tokens, so one huge vector drowns the rest. "
    "Measure each token alone, with `dim=-1`.",
    "mean": "You average over the tokens, which dilutes an error that only one has. Any one token "
    "over the tolerance is enough.",
    "every token": "You wait until every token is wrong. Any one is enough.",
    "zero for none": "You return 0 when every block agrees, as `argmax` does, and so accuse block "
    "0. Return None.",
    "worst": "You return the block with the largest error. That is usually a late one, which only "
    "passes the damage on: return the first.",
    "last": "You return the last block that disagrees. Return the first.",
    "by found": "You divide by the length of `found`, which is the one in doubt. Divide by that of "
    "`right`.",
    "lengths": "You subtract the two lengths, which misses a vector that points the wrong way. "
    "Take the length of the difference.",
    "each number": "You divide number by number, so any number near zero looks badly wrong. Divide "
    "the length of the difference by the length of the right vector.",
    "token axis": "You take lengths along the tokens. A token's vector lies along the last axis.",
    "squared": "You compare squared lengths with the tolerance. Take the root, or use `norm`.",
    "from one": "You count the blocks from 1. The first is block 0.",
    "minus one for none": "You return −1 when every block agrees. Return None.",
    "gives up": "You look only at block 0. Is your `return None` inside the loop?",
    "zero is false": "You lose block 0, because Python takes 0 for false. Test for None, or for an "
    "empty list, explicitly.",
    "inverted": "Your comparison is the wrong way round. A block disagrees when an error is above "
    "the tolerance.",
    "fixed tolerance": "You use a tolerance of your own. Use the argument.",
    "last token": "You look only at the last token. Look at them all.",
    "sum": "You add up the tokens' errors. Compare each one with the tolerance.",
    "position": "You return a token's position. Return the block's index, on the first axis.",
    "first token": "You look only at the first token. Look at them all.",
    "stops a block early": "You never look at the last block. `range(L)` already stops at L − 1.",
    "stops a token early": "You never look at the last token. `range(T)` already stops at T − 1.",
    "divided first": "You divide number by number, and then take a length. Take the two lengths "
    "first, and then divide.",
    "one size": "You divide by one length for the whole block, which its longest vector decides. "
    "Give the divisor `dim=-1` too.",
    "any first": "You compare the result of `.any()` with the tolerance, so every error but zero "
    "counts. Compare first: `(errors > tolerance).any()`.",
    "flat index": "You return an index into all the (block, token) pairs. Return the block's.",
    "over the blocks": "Your `any` runs over the blocks, so you find the first token that is ever "
    "wrong. Run it over the tokens, `dim=1`, which leaves one answer for each block.",
    "skips block 0": "You never look at block 0. Start the search there.",
    "all of them": "You return every block that disagrees. Return only the first.",
}


def _flawed_errors(slips: Slips, found: Tensor, right: Tensor) -> Tensor:
    if "whole block" in slips:
        found, right = found.flatten(1)[:, None], right.flatten(1)[:, None]
    axis = 1 if "token axis" in slips else -1
    gaps = (found - right).norm(dim=axis)
    gaps = (found.norm(dim=axis) - right.norm(dim=axis)).abs() if "lengths" in slips else gaps
    sizes = (found if "by found" in slips else right).norm(dim=axis)
    sizes = right.flatten(1).norm(dim=1, keepdim=True) if "one size" in slips else sizes
    errors = gaps if "absolute" in slips else gaps / sizes
    errors = ((found - right) / right).abs().amax(-1) if "each number" in slips else errors
    errors = ((found - right) / right).norm(dim=-1) if "divided first" in slips else errors
    errors = errors.bool().float() if "any first" in slips else errors
    errors = errors[:-1] if "stops a block early" in slips else errors
    errors = errors[:, :-1] if "stops a token early" in slips else errors
    errors = errors[:, :1] if "first token" in slips else errors
    errors = errors**2 if "squared" in slips else errors
    pooled = {"mean": errors.mean(1), "sum": errors.sum(1), "last token": errors[:, -1]}
    return next((pooled[slip][:, None] for slip in pooled if slip in slips), errors)


def flawed_fault(slips: Slips, found: Tensor, right: Tensor, tolerance: float) -> object:
    errors = _flawed_errors(slips, found, right)
    over = errors > (1e-4 if "fixed tolerance" in slips else tolerance)
    over = ~over if "inverted" in slips else over
    over = over.T if "over the blocks" in slips else over
    wrong = over.all(1) if "every token" in slips else over.any(1)
    blocks = wrong[: 1 if "gives up" in slips else None].nonzero().flatten().tolist()
    blocks = [i for i in blocks if i > 0] if "skips block 0" in slips else blocks
    if "all of them" in slips:
        return blocks
    if not blocks:
        return 0 if "zero for none" in slips else -1 if "minus one for none" in slips else None
    index = blocks[-1 if "last" in slips else 0]
    index = int(errors.amax(1).argmax()) if "worst" in slips else index
    if slips & {"position", "flat index"}:
        index = int(over[index].int().argmax()) + index * over.shape[1] * ("flat index" in slips)
    index += "from one" in slips
    return index or None if "zero is false" in slips else index
