"""RoPE: the angles, the turn, and moving a matrix from one pairing to the other."""

import math
from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.properties import independent
from companion.model.llama import apply_rope, rope_angles

# The angles


def _angle_cases() -> Iterator[Case]:
    for about, positions, head_dim, theta in [
        ("positions that start at 0", torch.arange(5), 12, 10_000.0),
        ("positions that start later", torch.arange(17, 24), 8, 500.0),
        ("positions with gaps", torch.tensor([3, 40, 41, 900]), 10, 100_000.0),
        ("a single token", torch.tensor([9]), 6, 10_000.0),
    ]:
        args = {"positions": positions, "head_dim": head_dim, "theta": theta}
        yield Case(about, args, Axes(T=len(positions), d=head_dim))


ANGLE_MISTAKES = {
    "half exponent": "Your exponent is i / d, and it should be 2i / d. There are only d / 2 "
    "pairs, so yours stops halfway and the last pairs turn too fast.",
    "double exponent": "Your exponent is twice too large. `arange(0, d, 2)` is already 2i: do not "
    "double it again, and divide it by d, not by d / 2.",
    "positive exponent": "Your speeds grow from pair to pair, and they should shrink. The exponent "
    "is negative: use `theta ** -x` or `1 / theta ** x`, and multiply the position by that.",
    "every number": "You make d angles for each position. Two numbers share one angle, so there "
    "are only d / 2 pairs.",
    "own positions": "You count the positions from 0 yourself. Use the values in `positions`, "
    "which need not start at 0.",
    "fixed theta": "You use 10,000 whatever `theta` is. Models differ, so use the argument.",
    "pairs from 1": "You count the pairs from 1. Count from 0, so that the first has speed 1.",
    "positions from 1": "You add 1 to each position. Position 0 does not turn at all.",
    "transposed": "You have a row for each pair. Each row belongs to one position: (T, d/2).",
    "undivided": "Your exponent is never divided by `head_dim`, so all but the first pair barely "
    "move. It should be −2i / d.",
    "divided late": "You divide by `head_dim` after taking the power, because `**` binds tighter "
    "than `/`. Put the whole exponent in brackets.",
    "no brackets": "You raise `theta` to −2 alone, and multiply by i / d afterwards, because `**` "
    "binds tighter than `*`. Put the whole exponent in brackets.",
    "halved exponent": "Your exponent is i / 2d, and it should be 2i / d. Python reads "
    "`i / d / 2` as `(i / d) / 2`: write `2 * i / d`.",
    "floor": "You divide the exponent with `//`, which rounds it to a whole number. Use `/`.",
    "floor of a negative": "You divide the negative exponent with `//`, which rounds it down to "
    "−1. Use `/`.",
    "quarter": "You have only half of the pairs. Either count to d in steps of 2, or to d / 2 in "
    "steps of 1.",
    "one short": "You leave out the last pair. `arange` stops before its end, so give it d / 2.",
    "times for power": "You multiply `theta` by the exponent. A power is `**`.",
    "position in the power": "You raise the position to the power too. Only `theta` is raised: "
    "multiply by the position afterwards.",
    "to the end": "Your exponents run all the way to 1, as `linspace` does. The last pair is "
    "i = d/2 − 1, so they stop one step short.",
    "slow first": "Your pairs are in reverse order. Pair 0 is the fastest.",
    "repeated": "You return each angle twice. Some libraries do, but ours keeps one for each pair.",
    "repeated in place": "You return each angle twice in a row. Keep one for each pair.",
    "speeds alone": "You return the speeds. An angle is a speed times a position.",
    "cosine": "You return the cosines. Return the angles themselves.",
    "cos and sin": "You return the cosines and the sines. Return the angles themselves.",
    "degrees": "You convert to degrees. `cos` and `sin` take radians, as the formula gives them.",
    "from degrees": "You convert from degrees, but the formula already gives radians.",
    "whole turns": "You multiply by 2π. The speeds are already in radians for each token.",
    "wrapped": "You wrap the angles at 2π. They would turn a pair alike, but leave them unwrapped.",
}


def _flawed_exponents(slips: Slips, d: int) -> Tensor:
    count = d if "every number" in slips else len(range(0, d // 2, 1 + ("quarter" in slips)))
    count -= "one short" in slips
    i = torch.arange(count).float() + ("pairs from 1" in slips)
    doubled = 2 * i * (0.5 if "half exponent" in slips else 1)
    doubled = doubled * (2 if "double exponent" in slips else 1) * (1 + ("quarter" in slips))
    doubled = doubled / 4 if "halved exponent" in slips else doubled
    if "to the end" in slips:
        return torch.linspace(0, 1, count)
    if "floor" in slips:
        return doubled // d
    if "floor of a negative" in slips:
        return -(-doubled // d)
    return doubled if slips & {"undivided", "divided late"} else doubled / d


def _flawed_angles(slips: Slips, positions: Tensor, d: int, theta: float) -> object:
    theta = 10_000.0 if "fixed theta" in slips else theta
    sign = 1 if "positive exponent" in slips else -1
    exponents = sign * _flawed_exponents(slips, d)
    if "position in the power" in slips:
        return (positions[:, None] * theta) ** exponents
    speeds = theta * exponents if "times for power" in slips else theta**exponents
    speeds = theta ** (2 * sign) * exponents.abs() / 2 if "no brackets" in slips else speeds
    speeds = speeds / d if "divided late" in slips else speeds
    speeds = speeds.flip(0) if "slow first" in slips else speeds
    if "speeds alone" in slips:
        return speeds

    positions = torch.arange(len(positions)) if "own positions" in slips else positions
    found = (positions[:, None] + ("positions from 1" in slips)) * speeds
    units = {"degrees": 180 / math.pi, "from degrees": math.pi / 180, "whole turns": math.tau}
    found = found * next((units[slip] for slip in units if slip in slips), 1)
    found = found % math.tau if "wrapped" in slips else found
    found = found.repeat(1, 2) if "repeated" in slips else found
    found = found.repeat_interleave(2, dim=1) if "repeated in place" in slips else found
    found = found.T if "transposed" in slips else found
    if "cos and sin" in slips:
        return found.cos(), found.sin()
    return found.cos() if "cosine" in slips else found


angles = Exercise(
    title="RoPE's angles",
    reference=rope_angles,
    cases=_angle_cases,
    flawed=_flawed_angles,
    mistakes=ANGLE_MISTAKES,
    errors={
        r"must match the size of tensor|inconsistent tensor size|dot : expected": "You combine "
        "positions and speeds one by one, but every position needs every speed. Make the positions "
        "a column, with `positions[:, None]`, and multiply with `*`.",
        r"same dtype.*\n.*(@|matmul)|expected scalar type.*\n.*(@|matmul)": "A matrix product "
        "will not mix integers and floats. Use `positions.float()`, or multiply with `*`.",
        r"Integers to negative integer powers": "Your exponents are still integers. Divide them by "
        "`head_dim`, with `/`, inside the brackets of the power.",
        r"TypeError.*\n.*\^": "In Python `^` is not a power. Write `**`.",
        r"bitwise_xor": "In Python `^` is not a power. Write `**`.",
    },
)

# The turn

PER_ROW = (
    "Your code is right when `cos` and `sin` are (T, d/2), and fails when they are "
    "(B, 1, T, d/2), as in the model. Both broadcast against half of `x` as they are, so add no "
    "axes, and count any axis from the end."
)


def _rotate_cases() -> Iterator[Case]:
    def random(axes: Axes, *front: int) -> dict[str, Tensor]:
        turn = 3 * torch.randn(*front, axes["T"], axes["d"] // 2)
        return {"x": axes.randn("B H T d"), "cos": turn.cos(), "sin": turn.sin()}

    usual = Axes(B=2, H=3, T=5, d=12)
    for axes in (usual, Axes(B=3, H=2, T=7, d=8)):
        yield Case("random vectors and angles", random(axes), axes)
    single = Axes(B=2, H=4, T=1, d=6)
    yield Case("a single token", random(single), single)
    yield Case("angles for each row of the batch", random(usual, 2, 1), usual, diagnosis=PER_ROW)


ROTATE_MISTAKES = {
    "neighbours": "You pair neighbours: 0 with 1, 2 with 3. That is a RoPE, but not the one that "
    "our models are trained with. Pair number i with number i + d/2.",
    "backwards": "You turn clockwise: the minus is on the wrong sine. The pair (a, b) becomes "
    "(a·cos − b·sin, a·sin + b·cos).",
    "no minus": "Both of your sines are added, which stretches the pair and is no turn. The first "
    "number is a·cos − b·sin.",
    "two minuses": "Both of your sines are subtracted. The second number is a·sin + b·cos.",
    "overwritten": "You compute the second half from the first half's new value. Both need the "
    "old one, so give the results new names, or write them into a new tensor.",
    "joined as neighbours": "You cut `x` into halves but join the results alternately, as `stack` "
    "and `flatten` do. Put each number back where it came from, with `torch.cat`.",
    "cut as neighbours": "You take the even and the odd numbers as your two halves. Cut `x` in the "
    "middle: number i pairs with number i + d/2.",
    "halves exchanged": "You join the halves in the wrong order. a·cos − b·sin comes first.",
    "cos for sin": "`cos` and `sin` have changed places. At angle 0, where cos is 1 and sin is 0, "
    "`x` should come back as it was.",
    "second crossed": "Your second half is a·cos + b·sin, and it should be a·sin + b·cos. Each "
    "number keeps its own cosine, and takes its partner's sine.",
    "second negated": "Your second half is a·sin − b·cos, which mirrors the pair. It should be "
    "a·sin + b·cos.",
    "no partner": "Each number is multiplied by its own sine. The sine must multiply its partner, "
    "from the other half, or nothing turns.",
    "no partner, no minus": "You compute x·cos + x·sin, which only scales each number. The sine "
    "must multiply its partner: −b for the first half, and a for the second.",
    "no sine": "You use only the cosine, which shrinks the pair and does not turn it.",
    "cos again": "You take the cosine and the sine again. `cos` and `sin` already hold them.",
    "angles as neighbours": "You widen `cos` and `sin` with `repeat_interleave`, so the two "
    "numbers of a pair get different angles. For halves, lay two copies end to end.",
    "angles as halves": "You pair neighbours but lay two copies of the angles end to end, so the "
    "two numbers of a pair get different angles. Pair number i with number i + d/2.",
    "mirrored": "You pair number i with the i-th from the end. Its partner is number i + d/2.",
    "joined on batch": "You join the halves along the batch, which is what `cat` does unless it is "
    "told otherwise. Give it `dim=-1`.",
    "joined on heads": "You join the halves along the heads. They came from the last axis: "
    "`dim=-1`.",
    "joined on tokens": "You join the halves along the tokens. They came from the last axis: "
    "`dim=-1`.",
    "stacked": "You stack the halves on a new axis. Lay them end to end, with `torch.cat`.",
    "not joined": "You return the two halves. Join them again, with `torch.cat`.",
    "unchanged": "You return `x` as it came. Return the turned halves, joined together.",
}


def _flawed_turn(slips: Slips, a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """`cos` and `sin` are d wide here: the first half is for `a`, and the second for `b`."""
    (cos_a, cos_b), (sin_a, sin_b) = cos.chunk(2, -1), sin.chunk(2, -1)
    sin_a = sin_a if slips & {"backwards", "no minus", "no partner, no minus"} else -sin_a
    sin_b = -sin_b if slips & {"backwards", "two minuses"} else sin_b
    cos_b = -cos_b if "second negated" in slips else cos_b
    if "second crossed" in slips:
        cos_b, sin_b = sin_b, cos_b
    if slips & {"no partner", "no partner, no minus"}:
        return [a * cos_a + a * sin_a, b * cos_b + b * sin_b]
    first = a * cos_a + b * sin_a
    return [first, b * cos_b + (first if "overwritten" in slips else a) * sin_b]


def _flawed_rotate(slips: Slips, x: Tensor, cos: Tensor, sin: Tensor) -> object:
    def widen(half: Tensor) -> Tensor:
        if "angles as neighbours" in slips:
            return half.repeat_interleave(2, dim=-1)
        whole = torch.cat([half, half], dim=-1)
        if "angles as halves" in slips:
            return torch.cat([whole[..., 0::2], whole[..., 1::2]], dim=-1)
        return whole

    if "unchanged" in slips:
        return x
    cos, sin = (cos.cos(), sin.sin()) if "cos again" in slips else (cos, sin)
    cos, sin = (sin, cos) if "cos for sin" in slips else (cos, sin)
    sin = 0 * sin if "no sine" in slips else sin
    neighbours = bool(slips & {"neighbours", "angles as halves"})

    a, b = x.chunk(2, dim=-1)
    if neighbours or "cut as neighbours" in slips:
        a, b = x[..., 0::2], x[..., 1::2]
    b = b.flip(-1) if "mirrored" in slips else b
    halves = _flawed_turn(slips, a, b, widen(cos), widen(sin))
    halves[1] = halves[1].flip(-1) if "mirrored" in slips else halves[1]
    halves = halves[::-1] if "halves exchanged" in slips else halves

    if "not joined" in slips:
        return halves
    if "stacked" in slips:
        return torch.stack(halves, dim=-1)
    if neighbours or "joined as neighbours" in slips:
        return torch.stack(halves, dim=-1).flatten(-2)
    axes = {"joined on batch": 0, "joined on heads": 1, "joined on tokens": 2}
    return torch.cat(halves, dim=next((axes[slip] for slip in axes if slip in slips), -1))


rotate = Exercise(
    title="RoPE's turn",
    reference=apply_rope,
    cases=_rotate_cases,
    flawed=_flawed_rotate,
    mistakes=ROTATE_MISTAKES,
    errors={
        r"tensor a \((12|6)\) must match the size of tensor b \((6|12)\)": "You multiply something "
        "d wide by `cos` or `sin`, which are d/2 wide: one angle for each pair. First cut `x` in "
        "two along its last axis, as `x.chunk(2, dim=-1)` does. Without `dim`, it cuts the batch.",
        r"slice indices must be integers": "An index must be a whole number, and `/` always gives "
        "a float. Use `d // 2`.",
        r"too many values to unpack.*\n.*split\(2": "`split(2)` makes pieces of size 2. For two "
        "pieces, use `chunk(2, dim=-1)`.",
    },
    properties=[independent(-2, "tokens")],
)

# From one pairing to the other


def reorder_rows(weight: Float[Tensor, "H*d D"], head_dim: int) -> Float[Tensor, "H*d D"]:
    """Within each head, bring row i + d/2 next to row i."""
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).reshape(weight.shape)


def _reorder_cases() -> Iterator[Case]:
    def case(about: str, diagnosis: str = "", **sizes: int) -> Case:
        weight = torch.randn(sizes["H"] * sizes["d"], sizes["D"])
        return Case(about, {"weight": weight, "head_dim": sizes["d"]}, sizes, diagnosis=diagnosis)

    # Square ones come first, so that reordering the columns gives a result, which can be named.
    yield case("a square matrix", H=4, d=6, D=24)
    yield case("wider heads", H=2, d=8, D=16)
    not_square = (
        "Your code is right only for a square matrix, and `k_proj` often has fewer rows than "
        "columns. Count the heads from the rows, `len(weight) // head_dim`."
    )
    yield case("a matrix that is not square", not_square, H=3, d=10, D=50)


REORDER_MISTAKES = {
    "other way": "You convert the other way, from neighbours to halves: with d = 6 your rows come "
    "out as 0, 2, 4, 1, 3, 5. They should be 0, 3, 1, 4, 2, 5.",
    "one head": "You treat the whole matrix as one head, so rows move from head to head. Reorder "
    "each run of `head_dim` rows by itself.",
    "columns": "You reorder the columns, which read the input. Each number of a query is made by "
    "one row, so reorder the rows.",
    "unchanged": "Your rows come back in their old order. A reshape alone moves nothing: transpose "
    "the two halves against the d/2 pairs before you flatten again.",
    "second first": "Your pairs are back to front. Row i comes first, and then row i + d/2.",
    "count for width": "You use `head_dim` as the number of heads. It is one head's width: there "
    "are `len(weight) // head_dim` heads.",
    "first head only": "Only your first head is reordered. Do the same for every head.",
    "no offset": "Every head gets the first head's rows. Add each head's starting row, "
    "`h * head_dim`, to its indices.",
    "small offset": "You add the head's number, `h`, to its rows. Head h starts at row "
    "`h * head_dim`.",
    "one head returned": "You return only the first head's rows. Do the same for every head.",
    "halves exchanged": "You exchange each head's two halves. They should alternate, row by row.",
    "halves gathered": "You gather all the heads' first halves, and then all the second ones. The "
    "heads stay where they are: swap the axis of 2 with the axis of d/2.",
    "heads inside": "You cut the rows as (d, H), so a head gets every H-th row. A head owns d rows "
    "in a run: cut them as (H, d).",
    "stacked last": "You stack the halves on the last axis, which mixes the numbers within rows. "
    "Rows must stay whole: put the new axis just before D.",
    "not flattened": "The order is right, but the heads are still apart. Reshape to (H·d, D).",
}


def _flawed_order(slips: Slips, count: int, d: int) -> Tensor:
    d = count if "one head" in slips else count // d if "count for width" in slips else d
    old = torch.arange(count)
    heads = old.view(d, -1).T if "heads inside" in slips else old.view(-1, d)
    halves = heads.reshape(len(heads), *((-1, 2) if "other way" in slips else (2, -1)))
    if "unchanged" in slips:
        return old
    if "halves exchanged" in slips:
        return halves.flip(1).flatten()
    if "halves gathered" in slips:
        return halves.transpose(0, 1).flatten()
    order = (halves.flip(1) if "second first" in slips else halves).transpose(1, 2).flatten()
    if "first head only" in slips:
        return torch.cat([order[:d], old[d:]])
    if "one head returned" in slips:
        return order[:d]
    if "small offset" in slips:
        return order % d + order // d
    return order % d if "no offset" in slips else order


def _flawed_reorder(slips: Slips, weight: Tensor, d: int) -> Tensor:
    if "stacked last" in slips:
        halves = weight.unflatten(0, (-1, d)).chunk(2, dim=1)
        return torch.stack(halves, dim=-1).reshape(weight.shape)
    if "columns" in slips:
        return weight[:, _flawed_order(slips, weight.shape[1], d)]
    found = weight[_flawed_order(slips, len(weight), d)]
    return found.unflatten(0, (-1, d)) if "not flattened" in slips else found


reorder = Exercise(
    title="from halves to neighbours",
    reference=reorder_rows,
    cases=_reorder_cases,
    flawed=_flawed_reorder,
    mistakes=REORDER_MISTAKES,
    errors={
        r"TypeError: (view|reshape|unflatten)\(\).*float|'float' object cannot be": "A size must "
        "be a whole number, and `/` always gives a float. Use `//`.",
    },
    gradients=False,  # converting a saved matrix needs none
)
