import math

import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


def after(model, ids):
    return model(torch.tensor(ids).unsqueeze(0))[0][-1]


@right("write")
def write_with_a_growing_tensor(model, prompt, choose, limit, stop_ids):
    tokens = torch.tensor([prompt])
    while tokens.shape[1] < len(prompt) + limit:
        with torch.no_grad():
            token = choose(model(tokens)[:, -1, :].squeeze(0))
        tokens = torch.cat([tokens, torch.tensor([[token]])], dim=1)
        if token in stop_ids:
            break
    return tokens[0, len(prompt) :].tolist()


@right("write")
def write_by_recursion(model, prompt, choose, limit, stop_ids):
    if limit == 0:
        return []
    token = choose(after(model, prompt))
    left = 0 if token in stop_ids else limit - 1
    return [token, *write_by_recursion(model, [*prompt, token], choose, left, stop_ids)]


@wrong("write", "return the prompt")
def write_everything(model, prompt, *rest):
    return prompt + write_by_recursion(model, prompt, *rest)


@wrong("write", "leave the stop token out")
def write_without_the_stop(model, prompt, choose, limit, stop_ids):
    new = []
    while len(new) < limit and (token := choose(after(model, prompt + new))) not in stop_ids:
        new.append(token)
    return new


@wrong("write", "write on past", "always take the likeliest")
def write_greedily_to_the_limit(model, prompt, choose, limit, stop_ids):
    ids = prompt[:]
    for _ in range(limit):
        ids.append(after(model, ids).argmax().item())
    return ids[len(prompt) :]


@wrong("write", "same list")
def write_into_the_prompt(model, prompt, choose, limit, stop_ids):
    ids = prompt
    ids += write_by_recursion(model, prompt, choose, limit, stop_ids)
    return ids[len(prompt) :]


@wrong("write", "stop token in the prompt")
def write_unless_stopped_already(model, prompt, choose, limit, stop_ids):
    ids = list(prompt)
    while ids[-1] not in stop_ids and len(ids) - len(prompt) < limit:
        ids.append(choose(after(model, ids)))
    return ids[len(prompt) :]


@wrong("write", "once for each token")
def write_choosing_twice(model, prompt, choose, limit, stop_ids):
    new = []
    for _ in range(limit):
        logits = after(model, prompt + new)
        new.append(choose(logits))
        if choose(logits) in stop_ids:
            break
    return new


@wrong("write", "counts the prompt")
def write_to_a_total_length(model, prompt, choose, limit, stop_ids):
    return write_by_recursion(model, prompt, choose, max(0, limit - len(prompt)), stop_ids)


@wrong("write", "never look at `limit`")
def write_until_stopped(model, prompt, choose, limit, stop_ids):
    return write_by_recursion(model, prompt, choose, -1, stop_ids)


@wrong("write", "a batch of one text")
def write_without_a_batch(model, prompt, choose, limit, stop_ids):
    return [choose(model(torch.tensor(prompt))[-1])]


@wrong("write", "V logits of one position")
def write_from_every_position(model, prompt, choose, limit, stop_ids):
    return [choose(model(torch.tensor([prompt]))[-1])]


@right("top_p")
def top_p_token_by_token(logits, p):
    out = torch.full_like(logits, float("-inf"))
    for b, row in enumerate(logits):
        total, probabilities = 0, row.softmax(0)
        for token in row.argsort(descending=True):
            out[b, token] = row[token]
            total += probabilities[token]
            if total >= p:
                break
    return out


@right("top_p")
def top_p_by_threshold(logits, p):
    ranked = logits.sort(descending=True).values
    last = (ranked.softmax(-1).cumsum(-1) < p).sum(-1, keepdim=True)
    return torch.where(logits >= ranked.gather(1, last), logits, -torch.inf)


@right("top_p")
def top_p_from_the_bottom(logits, p):
    ranked, order = logits.sort()
    ranked[ranked.softmax(-1).cumsum(-1) <= 1 - p] = -math.inf
    return ranked.gather(1, order.argsort())


def shifted(logits, p, descending=True):
    ranked, order = logits.sort(descending=descending)
    drop = F.pad(ranked.softmax(-1).cumsum(-1) > p, (1, -1))
    return ranked, order, drop


@wrong("top_p", "may be nothing at all")
def top_p_unshifted(logits, p):
    ranked, order = logits.sort(descending=True)
    ranked[ranked.softmax(-1).cumsum(-1) > p] = -math.inf
    return ranked.scatter(1, order, ranked)


@wrong("top_p", "in sorted order, so")
def top_p_left_sorted(logits, p):
    ranked, _, drop = shifted(logits, p)
    return ranked.masked_fill(drop, -math.inf)


@wrong("top_p", "opposite is `scatter`")
def top_p_gathered(logits, p):
    return top_p_left_sorted(logits, p).gather(1, logits.argsort(descending=True))


@wrong("top_p", "descending=True")
def top_p_ascending(logits, p):
    _, order, drop = shifted(logits, p, descending=False)
    return logits.masked_fill(drop.scatter(1, order, drop), -math.inf)


@wrong("top_p", "its own mask")
def top_p_for_all_rows_at_once(logits, p):
    _, order, drop = shifted(logits, p)
    out = logits.clone()
    out[:, order[drop]] = -math.inf
    return out


@wrong("top_p", "exp(0)")
def top_p_with_zeros(logits, p):
    return top_p_by_threshold(logits, p).nan_to_num(neginf=0)


@wrong("top_p", "new probabilities")
def top_p_as_probabilities(logits, p):
    return top_p_by_threshold(logits, p).softmax(-1)


@wrong("top_p", "modifies its input")
def top_p_in_place(logits, p):
    _, order, drop = shifted(logits, p)
    logits[drop.scatter(1, order, drop)] = -math.inf
    return logits


def best_of(table, width):
    best = table.reshape(-1).sort(descending=True)
    return *torch.unravel_index(best.indices[:width], table.shape), best.values[:width]


@right("beam_step")
def beams_by_sorting(scores, logits, width):
    return best_of(logits - logits.logsumexp(1, keepdim=True) + scores.unsqueeze(1), width)


@right("beam_step")
def beams_in_plain_python(scores, logits, width):
    candidates = [
        (float(score + step), row, token)
        for row, score in enumerate(scores)
        for token, step in enumerate(F.log_softmax(logits[row], dim=0))
    ]
    totals, rows, tokens = zip(*sorted(candidates, reverse=True)[:width], strict=True)
    return torch.tensor(rows), torch.tensor(tokens), torch.tensor(totals)


@wrong("beam_step", "raw logits")
def beams_by_logits(scores, logits, width):
    return best_of(scores[:, None] + logits, width)


@wrong("beam_step", "new token alone")
def beams_with_no_past(scores, logits, width):
    return best_of(logits.log_softmax(-1), width)


@wrong("beam_step", "use probabilities", "multiply")
def beams_by_product(scores, logits, width):
    return best_of(scores[:, None] * logits.softmax(-1), width)


@wrong("beam_step", "greedy decoding several times")
def beams_side_by_side(scores, logits, width):
    best, tokens = logits.log_softmax(-1).max(-1)
    return torch.arange(len(scores)), tokens, scores + best


@wrong("beam_step", "apart with `width`")
def beams_split_by_width(scores, logits, width):
    best, index = (scores[:, None] + logits.log_softmax(-1)).view(-1).topk(width)
    return index // width, index % width, best


@wrong("beam_step", "Make it a column")
def beams_unaligned(scores, logits, width):
    return best_of(scores + logits.log_softmax(-1), width)


def extended(q, k, v, old_k, old_v, rope, start=None):
    start = old_k.size(-2) if start is None else start
    where = torch.arange(start, start + q.size(-2))
    return rope(q, where), torch.cat((old_k, rope(k, where)), -2), torch.cat((old_v, v), -2)


def fused(q, k, v):
    T, S = q.shape[2], k.shape[2]
    seen = torch.arange(S) <= torch.arange(S - T, S)[:, None]
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


@right("cached_attend")
def cached_by_the_fused_kernel(*args):
    q, k, v = extended(*args)
    return fused(q, k, v), k, v


@right("cached_attend")
def cached_token_by_token(q, k, v, old_k, old_v, rope):
    heads = []
    shared = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    for t in range(q.shape[2]):
        where = [old_k.shape[2]]
        old_k = torch.cat([old_k, rope(k[:, :, t : t + 1], where)], 2)
        old_v = torch.cat([old_v, v[:, :, t : t + 1]], 2)
        scores = rope(q[:, :, t : t + 1], where) @ old_k[:, shared].mT / q.shape[3] ** 0.5
        heads.append(scores.softmax(-1) @ old_v[:, shared])
    return torch.cat(heads, 2), old_k, old_v


@wrong("cached_attend", "as if they began the text")
def cached_from_position_zero(*args):
    q, k, v = extended(*args, start=0)
    return fused(q, k, v), k, v


@wrong("cached_attend", "is_causal=True")
def cached_with_is_causal(*args):
    q, k, v = extended(*args)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), k, v


@wrong("cached_attend", "no mask", "as if they began the text")
def cached_with_two_mistakes(*args):
    q, k, v = extended(*args, start=0)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True), k, v


@wrong("cached_attend", "rotate the old keys again")
def cached_joined_and_then_turned(q, k, v, old_k, old_v, rope):
    k, v = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
    where = torch.arange(k.shape[2])
    q, k = rope(q, where[old_k.shape[2] :]), rope(k, where)
    return fused(q, k, v), k, v


@wrong("cached_attend", "Store G heads")
def cached_for_every_head(*args):
    q, k, v = extended(*args)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return fused(q, k, v), k, v


@wrong("cached_attend", "only G key/value heads")
def cached_without_sharing(*args):
    q, k, v = extended(*args)
    return (q @ k.mT).softmax(-1) @ v, k, v


@wrong("cached_attend", "not square")
def cached_with_a_square_mask(*args):
    q, k, v = extended(*args)
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    return scores.masked_fill(torch.ones(q.shape[2], q.shape[2]).triu(1).bool(), -math.inf), k, v


@wrong("cached_attend", "wrong axis")
def cached_along_the_heads(q, k, v, old_k, old_v, rope):
    return q, torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)


@wrong("top_p", "`roll`")
def top_p_rolls_the_mask(logits, p):
    ranked, order = logits.sort(descending=True)
    drop = (ranked.softmax(-1).cumsum(-1) >= p).roll(1, -1)
    return logits.masked_fill(drop.scatter(1, order, drop), -math.inf)


@wrong("beam_step", "round to 0")
def beam_step_by_probabilities(scores, logits, width):
    best, index = (scores.exp()[:, None] * logits.softmax(-1)).flatten().topk(width)
    return index // logits.shape[1], index % logits.shape[1], best.log()


@wrong("beam_step", "Use `log_softmax`", "far apart")
def beam_step_by_the_log_of_a_softmax(scores, logits, width):
    return best_of(logits.softmax(1).log() + scores.unsqueeze(1), width)


@wrong("write", "the id 0")
def write_until_a_true_stop(model, prompt, choose, limit, stop_ids):
    new = []
    while len(new) < limit and not any(token for token in new if token in stop_ids):
        new.append(choose(after(model, prompt + new)))
    return new


@wrong("top_p", "divided by its sum")
def top_p_by_a_bare_exp(logits, p):
    rows = []
    for row in logits:
        probs, out, total = row.exp(), torch.full_like(row, -math.inf), 0.0
        for i in probs.argsort(descending=True):
            out[i] = row[i]
            total += probs[i].item()
            if total >= p:
                break
        rows.append(out)
    return torch.stack(rows)


@wrong("cached_attend", "new values before")
def cached_with_new_values_first(q, k, v, old_k, old_v, rope):
    n, T = old_k.shape[2], q.shape[2]
    at = torch.arange(n, n + T)
    keys, values = torch.cat([old_k, rope(k, at)], 2), torch.cat([v, old_v], 2)
    group = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    s = torch.einsum("bhtd,bhsd->bhts", rope(q, at), keys[:, group]) / q.shape[-1] ** 0.5
    s = s.masked_fill(torch.arange(n + T) > at[:, None], -math.inf)
    return s.softmax(-1) @ values[:, group], keys, values
