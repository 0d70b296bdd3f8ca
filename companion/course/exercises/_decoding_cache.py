"""What goes wrong in attending with a KV cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from companion.course.exercise import Slips

Rope = Callable[[Tensor, Tensor], Tensor]

CACHE_MISTAKES = {
    "from zero": "You rotate the new tokens as if they began the text. They follow the cached "
    "ones, so their positions start at `old_k.shape[2]`.",
    "corner mask": "Your mask takes the queries for the first T tokens, as a plain `tril()` or "
    "`is_causal=True` does. They are the last T: each sees every cached key, and the new ones up "
    "to itself.",
    "no mask": "You have no mask. That is right for a single new token, but a prompt brings "
    "several at once, and they must not see their future.",
    "turned again": "You rotate the old keys again. They were rotated before they went into the "
    "cache: rotate only the new ones, and then join them.",
    "stored unturned": "You return the new keys unrotated. The next call will take them as rotated "
    "already, so store them after `rope`.",
    "only new stored": "You return only the new keys and values, so the cache forgets the rest. "
    "Return the old and the new, joined.",
    "only old stored": "You return the old keys and values, so the cache never grows. Return the "
    "old and the new, joined.",
    "stored repeated": "You store the keys and values after repeating them for all H heads. That "
    "throws away what grouped queries save. Store G heads, and repeat only to attend.",
    "new first": "You put the new keys and values before the old ones. The mask counts on the "
    "order of the text: old, then new.",
    "new values first": "You put the new values before the old ones, so they no longer line "
    "up with their keys. Join both as old, then new.",
    "one late": "Your positions are one too high. They count from 0, so after n cached tokens the "
    "next position is n.",
    "one early": "Your positions are one too low. The last cached token is at n − 1, so the first "
    "new one is at n.",
    "keys unturned": "You never rotate the new keys. `rope` applies to both `q` and `k`.",
    "queries unturned": "You never rotate the queries. `rope` applies to both `q` and `k`.",
    "values turned": "You rotate the values too. Only queries and keys carry position.",
    "tiled": "You repeat the key/value heads as 0, 1, 0, 1. Neighbouring query heads share one, "
    "so it should be 0, 0, 1, 1: use `repeat_interleave`.",
    "unscaled": "Your scores are not divided by √d.",
    "cache unread": "Your queries attend only to the new tokens. Join the cached keys and values "
    "to the new ones before you attend.",
    "hides self": "Your mask hides each token from itself. Query t may see keys 0 to n + t "
    "inclusive, where n is the number cached.",
    "sees next": "Your mask lets each token see one token ahead. Query t may see keys 0 to n + t, "
    "where n is the number cached.",
    "inverted": "Your mask is inverted: it hides the past and shows the future.",
    "same position": "You give every new token the same position. There may be several: they "
    "take n, n + 1 and so on, where n is the number cached.",
    "counts heads": "You read the number of cached tokens from axis 1, which counts heads. The "
    "tokens are on axis 2.",
    "counts new": "Your positions start at T, the number of new tokens. They should start at the "
    "number cached, `old_k.shape[2]`.",
    "queries from zero": "Your keys have the right positions, but your queries start at 0. A "
    "token's query and key share one position.",
    "keys from zero": "Your queries have the right positions, but your new keys start at 0. A "
    "token's query and key share one position.",
    "after joining": "Your positions start after the new tokens. Count the cached tokens before "
    "you join the new ones to them.",
    "query axis": "Your softmax runs over the queries. It should run over the keys, the last axis.",
}
CACHE_ERRORS = {
    r"Sizes of tensors must match except in dimension [013]": "You join along the wrong axis. The "
    "cache grows by tokens, which are on axis 2.",
    r"Sizes of tensors must match except in dimension 2": "The cache has G heads, and what you "
    "join to it does not. Join `k` and `v` first, and repeat their heads afterwards.",
    r"must match the size of tensor b \(\d+\) at non-singleton dimension 1": "There are H query "
    "heads and only G key/value heads. Repeat each of those H // G times before you attend.",
    r"must match the size of tensor b \(\d+\) at non-singleton dimension [23]": "Your mask does "
    "not fit the scores. With a cache they are not square: there are T queries and S keys, so the "
    "mask is (T, S).",
    r"`rope` takes one position": "`rope` needs one position for each token in `x`. Rotate only "
    "the T new tokens, with T positions that start at the number cached.",
}


def _positions(slips: Slips, old_k: Tensor, T: int) -> Tensor:
    start = 0 if "from zero" in slips else old_k.shape[1 if "counts heads" in slips else 2]
    start = T if "counts new" in slips else start
    start += ("one late" in slips) - ("one early" in slips) + T * ("after joining" in slips)
    return start + torch.arange(T) * ("same position" not in slips)


def _attend(slips: Slips, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    T, S, d = q.shape[2], k.shape[2], q.shape[3]
    diagonal = 0 if "corner mask" in slips else S - T
    diagonal += ("sees next" in slips) - ("hides self" in slips) + S * ("no mask" in slips)
    seen = torch.ones(T, S, dtype=torch.bool).tril(diagonal)
    scores = q @ k.transpose(-2, -1) / (1 if "unscaled" in slips else math.sqrt(d))
    scores = scores.masked_fill(seen if "inverted" in slips else ~seen, -math.inf)
    return scores.softmax(-2 if "query axis" in slips else -1) @ v


def flawed_cached(
    slips: Slips, q: Tensor, k: Tensor, v: Tensor, old_k: Tensor, old_v: Tensor, rope: Rope
) -> tuple[Tensor, Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]

    def join(old: Tensor, new: Tensor) -> Tensor:
        return torch.cat([new, old] if "new first" in slips else [old, new], dim=2)

    def repeat(x: Tensor) -> Tensor:
        return x.repeat(1, group, 1, 1) if "tiled" in slips else x.repeat_interleave(group, dim=1)

    positions = _positions(slips, old_k, q.shape[2])
    q_at = torch.arange(q.shape[2]) if "queries from zero" in slips else positions
    k_at = torch.arange(k.shape[2]) if "keys from zero" in slips else positions
    q = q if "queries unturned" in slips else rope(q, q_at)
    turned = k if "keys unturned" in slips else rope(k, k_at)
    v = rope(v, positions) if "values turned" in slips else v
    old_k = rope(old_k, torch.arange(old_k.shape[2])) if "turned again" in slips else old_k

    keys, values = join(old_k, turned), join(old_v, v)
    values = torch.cat([v, old_v], dim=2) if "new values first" in slips else values
    read = (turned, v) if "cache unread" in slips else (keys, values)
    heads = _attend(slips, q, *map(repeat, read))

    keys = join(old_k, k) if "stored unturned" in slips else keys
    keys, values = (turned, v) if "only new stored" in slips else (keys, values)
    keys, values = (old_k, old_v) if "only old stored" in slips else (keys, values)
    keys, values = (repeat(keys), repeat(values)) if "stored repeated" in slips else (keys, values)
    return heads, keys, values
