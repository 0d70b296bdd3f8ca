"""Beam search: follow several likely continuations at once, and keep the best."""

import torch

from companion.errors import CompanionError
from companion.inference.decoder import Decoder
from companion.inference.sampling import NAN_SCORES, penalized


def beam_search(
    decoder: Decoder, prompt: list[int], beams: int, limit: int, stop_ids: list[int], penalty: float
) -> list[int]:
    """The continuation of one prompt with the best log-probability per token."""
    alive: list[list[int]] = [[]]
    scores = torch.zeros(1)  # each live beam's log-probability
    finished: list[tuple[float, list[int]]] = []

    for length in range(1, limit + 1):
        seen = [prompt + beam for beam in alive]
        totals = scores[:, None] + penalized(
            decoder.logits.log_softmax(dim=-1).cpu(), seen, penalty
        )
        if totals.isnan().any():
            raise CompanionError(NAN_SCORES)
        # Enough candidates to fill the beams even if every one of them offers every stop token.
        best = totals.flatten().topk(min(beams * (1 + len(stop_ids)), totals.numel()))
        rows: list[int] = []
        tokens: list[int] = []
        for rank, index in enumerate(best.indices.tolist()):
            row, token = divmod(index, totals.shape[1])
            if token in stop_ids or length == limit:
                if rank < beams:
                    finished.append((totals[row, token].item() / length, [*alive[row], token]))
            elif len(rows) < beams:
                rows.append(row)
                tokens.append(token)

        finished = sorted(finished, reverse=True)[:beams]
        scores = totals[rows, tokens]
        if not rows or (len(finished) == beams and finished[-1][0] >= scores[0] / length):
            break
        alive = [[*alive[row], token] for row, token in zip(rows, tokens, strict=True)]
        decoder.select(torch.tensor(rows))
        decoder.append(torch.tensor(tokens))
    return finished[0][1] if finished else []
