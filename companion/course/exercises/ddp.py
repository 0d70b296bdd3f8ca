"""The exercises of "DDP from all-reduce up"."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._ranks import HANG, Collective, from_the_left, summed, together

_NO_RANK = (
    "Every rank starts by sending the chunk with the same number, as if `rank` did not matter. "
    "Each must start with a different one, such as chunk `rank`, so that each sum goes round once."
)
_DIRECTION = (
    "You step the wrong way round the ring: your next chunk is the one that rank + 1 has just "
    "sent. What arrives comes from rank − 1, so go on with the chunk that it sent. If you start "
    "at chunk `rank`, the numbers go down."
)
_SECOND_DIRECTION = (
    "Your second lap steps the wrong way round the ring. Chunks still arrive from rank − 1, so "
    "their numbers go down, as in the first lap."
)


def _ring(chunks: list[Tensor], rank: int, swap: Collective) -> list[Tensor]:
    N, chunks = len(chunks), list(chunks)
    for turn in range(2 * (N - 1)):
        arrived, place = swap(chunks[(rank - turn) % N]), (rank - turn - 1) % N
        chunks[place] = chunks[place] + arrived if turn < N - 1 else arrived
    return chunks


def _rings() -> Iterator[Case]:
    for N, about in [(4, "four ranks"), (3, "three ranks"), (2, "two ranks"), (1, "a lone rank")]:
        axes = Axes(N=N, C=5)
        yield Case(f"{about}, with chunks of C numbers", {"held": axes.randn("N N C")}, axes)


def _run_ring(answer: Any, held: Tensor) -> tuple[Any, list[list[Tensor]]]:
    def program(rank: int, swap: Collective) -> Any:
        return answer([chunk.clone() for chunk in held[rank]], rank, swap)

    return together(program, len(held), from_the_left)


def _observe_ring(answer: Any, held: Tensor) -> Tensor | None:
    """What each rank ends with, by rank and by chunk.

    A ring may start at any chunk. We renumber the chunks so that rank 0 starts at chunk 0, and
    then a slip gives the same result wherever the ring starts.
    """
    _, turns = _run_ring(answer, held)
    first = [c for c, chunk in enumerate(held[0]) if turns and torch.equal(chunk, turns[0][0])]
    shift = first[0] if first else 0
    results, _ = _run_ring(answer, held.roll(shift, 1))
    return results and torch.stack([torch.stack(list(c)) for c in results]).roll(-shift, 1)


def _follows_the_ring(answer: Any, case: Case) -> str | None:
    """Name a wrong ring by its first messages, whatever it does after them."""
    N = case.axes["N"]
    held = torch.eye(N * N).view(N, N, -1)  # so a message shows whose chunks were added into it
    results, turns = _run_ring(answer, held)
    if N < 3 or not results or not turns or any(x.shape != (N * N,) for t in turns for x in t):
        return None
    if all(torch.equal(torch.stack(list(chunks)), held.sum(dim=0)) for chunks in results):
        return None

    def own_chunks(turn: int) -> list[int]:
        """For each rank, the number of the one chunk of its own in its message, or -1."""
        found = [x.view(N, N)[rank].nonzero() for rank, x in enumerate(turns[turn])]
        return [int(chunks) if len(chunks) == 1 else -1 for chunks in found]

    first = own_chunks(0)
    if len(set(first)) == 1 and first[0] >= 0:
        return _NO_RANK
    if len(turns) > 1 and min(first) >= 0 and own_chunks(1) == first[1:] + first[:1]:
        return _DIRECTION
    finished = held.sum(dim=0).tolist()
    if len(turns) >= N and all(x.tolist() in finished for x in turns[N - 1]):
        return (
            "Your first lap is right, and the second starts with the finished chunk. After that "
            "it goes wrong. Step the same way as in the first lap: what arrives has the number of "
            "the chunk that your neighbour sent. Store it there, and send it on."
        )
    return None


def _sends_no_more_than_it_must(answer: Any, case: Case) -> str | None:
    _, turns = _run_ring(answer, case.args["held"])
    sent, needed = sum(turn[0].numel() for turn in turns) / case.axes["C"], 2 * (case.axes["N"] - 1)
    if sent <= needed:
        return None
    return (
        f"Each rank sends {sent:g} chunks where {needed} would do. Send "
        "one chunk at each turn, and take N − 1 turns in each lap."
    )


def _flawed_ring(slips: Slips, chunks: list[Tensor], rank: int, swap: Collective) -> list[Tensor]:
    N, chunks = len(chunks), list(chunks)
    rank, own = 0 if "no rank" in slips else rank, list(chunks)

    def lap(start: int, turns: int, add: bool, way: int, arrives: int = -1) -> None:
        for turn in range(turns):
            sent = start if "same chunk" in slips else start + way * turn
            misplaced = slips & {"wrong place", "first place" if add else "second place"}
            place = sent if misplaced else sent + arrives
            if "place above" in slips:
                place = sent + 1
            arrived = swap((own if add and "sends its own" in slips else chunks)[sent % N])
            chunks[place % N] = chunks[place % N] + arrived if add else arrived

    turns = N if "long laps" in slips else N - 2 if "short laps" in slips else N - 1
    lap(rank, turns, add=True, way=1 if "direction" in slips else -1)
    if "one lap" not in slips:
        start = rank if "second start" in slips else rank + 1
        way = 1 if slips & {"direction", "second mirrored"} else -1
        lap(start, turns, "adds twice" in slips, way, 1 if "second mirrored" in slips else -1)
    return [chunk / N for chunk in chunks] if "mean" in slips else chunks


ring = Exercise(
    title="ring all-reduce",
    reference=_ring,
    cases=_rings,
    observe=_observe_ring,
    flawed=_flawed_ring,
    mistakes={
        "one lap": "You stop after the first lap, when each rank has only one finished chunk. A "
        "second lap must pass the finished chunks round.",
        "adds twice": "Your second lap adds. What arrives then is already the whole sum, with "
        "this rank's part in it, so it should replace the chunk.",
        "second start": "Each chunk ends as one rank's own, with nothing added. Either your first "
        "lap replaces where it should add, or your second starts with the same chunk as the first "
        "and overwrites the sums. The finished chunk is the last that arrived: if you began with "
        "chunk `rank`, it is `(rank + 1) % N`.",
        "wrong place": "You put what arrives in the place of the chunk that you sent. Your "
        "neighbour's number is one lower, and so is the number of the chunk that it sent.",
        "first place": "In the first lap you add what arrives to the chunk that you sent. Your "
        "neighbour sent the chunk whose number is one lower, so add it to that.",
        "second place": "In the second lap you store what arrives over the chunk that you sent. "
        "Your neighbour sent the chunk whose number is one lower, so store it there.",
        "place above": "You put what arrives one place above the chunk that you sent. It comes "
        "from rank − 1, so its number is one lower.",
        "sends its own": "In the first lap you send your own chunks as they were at the start. "
        "Send on the sum that you have just made.",
        "same chunk": "You send the same chunk at every turn. Send on the one that has just "
        "arrived, so that the sum keeps growing.",
        "no rank": _NO_RANK,
        "direction": _DIRECTION,
        "second mirrored": _SECOND_DIRECTION,
        "long laps": "Your laps have N turns, so a chunk comes home and is counted again. It "
        "needs N − 1 to visit the other ranks.",
        "short laps": "Your laps have N − 2 turns, so each chunk misses a rank. It needs N − 1.",
        "mean": "You divide by N. This all-reduce should return the plain sum.",
    },
    errors={
        HANG: "Your ranks call `swap` different numbers of times, so real ones would hang. Every "
        "rank must call it at every turn.",
        r"list (assignment )?index out of range": "A chunk's number has left the ring. Wrap it "
        "round with `% N`, where N is `len(chunks)`.",
        r"send only a tensor": "Give `swap` one chunk, such as `chunks[i]`: not its number, and "
        "not the list.",
    },
    properties=[_follows_the_ring, _sends_no_more_than_it_must],
    gradients=False,
)


def _average(gradient: Tensor, count: Tensor, all_reduce: Collective) -> Tensor:
    return all_reduce(gradient) / all_reduce(count)


def _shares() -> Iterator[Case]:
    for about, counts in [
        ("ranks with 2, 16 and 5 targets", [2.0, 16.0, 5.0]),
        ("ranks with 7 targets each", [7.0, 7.0]),
        ("ranks with 4, 0 and 9 targets", [4.0, 0.0, 9.0]),
    ]:
        axes, count = Axes(N=len(counts), P=6), torch.tensor(counts)
        gradients = axes.randn("N P") * count[:, None].sqrt()
        yield Case(about, {"gradients": gradients, "counts": count}, axes)


def _observe_average(answer: Any, gradients: Tensor, counts: Tensor) -> Tensor | None:
    def program(rank: int, all_reduce: Collective) -> Any:
        return answer(gradients[rank].clone(), counts[rank].clone(), all_reduce)

    results, _ = together(program, len(counts), summed)
    return results and torch.stack(results)


def _flawed_average(
    slips: Slips, gradient: Tensor, count: Tensor, all_reduce: Collective
) -> Tensor:
    if "leaves early" in slips and count == 0:
        return gradient
    ranks = all_reduce(torch.ones(()))
    total = all_reduce(count.clamp(min=1) if "guarded count" in slips else count)
    if "mean of means" in slips:
        gradient, total = gradient / count, ranks
    if "guarded means" in slips:
        gradient, total = gradient / count.clamp(min=1), ranks
    if "sum of means" in slips:
        gradient, total = gradient / count, torch.ones(())
    if "through its mean" in slips:
        gradient = gradient / count * count
    if "weighted" in slips:
        gradient = gradient * count
    if "guarded own count" in slips:
        total = count.clamp(min=1)
    if "mean count" in slips:
        total = total / ranks
    if "own count" in slips:
        total = count
    if "by ranks" in slips:
        total = ranks
    if "ranks as well" in slips:
        total = total * ranks
    gradient = gradient if "own gradient" in slips else all_reduce(gradient)
    return gradient if "no division" in slips else gradient / total


_MEANS = (
    "You take each rank's own mean and then average those, so a target on a rank with few counts "
    "for more. Add up the gradients, add up the counts, and divide once."
)
_LEAVES = (
    "A rank with no targets skips `all_reduce`, and real ranks would wait for it for ever. Every "
    "rank must make every call, even with nothing to add."
)

average = Exercise(
    title="averaging the gradient",
    reference=_average,
    cases=_shares,
    observe=_observe_average,
    flawed=_flawed_average,
    mistakes={
        "mean of means": f"{_MEANS} That also saves a rank with no targets from 0 / 0.",
        "guarded means": _MEANS,
        "sum of means": "You divide by this rank's own count and then add up the ranks' means. "
        "Divide by the count over all ranks.",
        "own count": "You divide by this rank's own count. The counts need an `all_reduce` too.",
        "own gradient": "Each rank keeps its own gradient, so the copies would drift apart. Pass "
        "it through `all_reduce`, and use what that returns.",
        "by ranks": "You divide by the number of ranks. The gradient is of a summed loss, so "
        "divide by the number of targets on all ranks.",
        "no division": "You return the sum, which grows with the batch. Divide by the number of "
        "targets on all ranks.",
        "weighted": "You weight each gradient by its count. It is of a summed loss, so it has "
        "that weight already.",
        "ranks as well": "You divide by the number of ranks as well as by the total count. The "
        "total already covers every rank.",
        "through its mean": "You divide by this rank's count and multiply by it again, which is "
        "0 / 0 on a rank with no targets. Divide only by the total.",
        "guarded count": "You count a rank with no targets as having one, so the total is too "
        "large. Add up the counts as they are: only the total is divided by.",
        "guarded own count": "You divide by this rank's own count, or by 1 if it has none. Divide "
        "by `all_reduce(count)`, which needs no guard.",
        "mean count": "You multiply by the number of ranks, or divide by the ranks' mean count. "
        "This `all_reduce` is a plain sum, so divide by the total count alone.",
        "leaves early": _LEAVES,
    },
    errors={
        HANG: _LEAVES,
        r"send only a tensor": "`all_reduce` takes one tensor. `count` is one already, so pass it "
        "as it is.",
    },
    gradients=False,
)
